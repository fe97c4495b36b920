"""What a job asks of Slurm: the user's wishes over the profile's defaults, within the site's rules."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field, replace

from oellm.cluster.sites.profile import Limits, Partition, Profile
from oellm.cluster.slurm import sbatch_options
from oellm.cluster.slurm.durations import FORMS, for_slurm, in_words, parse_duration
from oellm.cluster.slurm.sbatch_options import Options
from oellm.errors import UserError

WARNING_SECONDS = 300
_ONE_TASK = "oellm runs one task on each node, which starts a process for each GPU"
# Options of sbatch that a user may not pass on, each with the reason or the remedy.
_OURS = {
    "--ntasks": _ONE_TASK,
    "--ntasks-per-node": _ONE_TASK,
    "--gpus": "use --gpus-per-node",
    "--gpus-per-task": "use --gpus-per-node",
    "--array": "use --shards with tokenize, or `oellm sweep`",
    "--wrap": "oellm writes the script",
    "--chdir": "the job runs in the current folder",
    "--requeue": "use --continue-by=requeue",
    "--no-requeue": "use --continue-by=chain or none",
    "--test-only": "use --dry-run",
    "--wait": "use `oellm logs -f`",
}


@dataclass(frozen=True)
class Request:
    """What the user asks for. None leaves the choice to the profile."""

    nodes: int = 1
    gpus_per_node: int | None = None
    partition: str | None = None
    qos: str | None = None
    time: str | None = None
    account: str | None = None
    passed_on: Options = field(default_factory=dict)


@dataclass(frozen=True)
class Resources:
    """What a job gets: a request as the profile settles it, with the options for sbatch."""

    profile: Profile
    partition: Partition
    nodes: int
    gpus_per_node: int
    seconds: int | None
    max_jobs: int | None
    options: Options
    is_time_given: bool = False  # Otherwise `seconds` is the most that a job should ask for.
    queued_jobs: int = 0  # The user's others, which count towards `max_jobs`.

    def lasting(self, seconds: int) -> Resources:
        return replace(self, seconds=seconds, options={**self.options, "--time": for_slurm(seconds)})

    @property
    def room(self) -> int | None:
        """How many further jobs the queue takes. It is at least one, since sbatch tells if there is no room."""
        if not self.max_jobs:
            return None
        return max(1, self.max_jobs - self.queued_jobs)

    @property
    def warning_seconds(self) -> int:
        """How long before its time limit a job of ordinary length stops training."""
        own = (self.options.get("--signal") or "").partition("@")[2]
        return int(own) if own.isdigit() else WARNING_SECONDS

    @property
    def gpu_hours(self) -> float | None:
        return self.gpu_hours_of(self.seconds) if self.seconds else None

    def gpu_hours_of(self, seconds: int) -> float:
        """Where nodes are not shared, all their GPUs are charged."""
        gpus = self.gpus_per_node
        if not self.partition.shared and self.partition.gpus_per_node:
            gpus = self.partition.gpus_per_node
        return self.nodes * gpus * seconds / 3600

    def summary(self, jobs: int | None = 1) -> str:
        """Describe the jobs in a sentence. `jobs` is None where one job is requeued as often as it takes."""
        place = ", ".join(filter(None, (self.profile.name, self.partition.name)))
        line = f"{place}: {self.nodes} node(s)"
        if self.gpus_per_node:
            line += f" x {self.gpus_per_node} {self.partition.gpu or 'GPU(s)'}"
        time = in_words(self.seconds) if self.seconds else "the partition's default time"
        line += f" for {time}"
        if self.gpu_hours:
            line += f" = {in_hours(self.gpu_hours)} GPU hours"
        if jobs == 1:
            return f"{line}."
        if jobs is None:
            return f"{line} an allocation, requeued until the run ends."
        line += f" a job, in up to {jobs} jobs"
        if self.gpu_hours:
            line += f" ({in_hours(self.gpu_hours * jobs)} GPU hours at most)"
        return f"{line}."

    def continuation_options(self, continue_by: str) -> Options:
        """Slurm's warning goes to the batch shell alone: a signal to a step can end the image's mount."""
        lead = min(WARNING_SECONDS, self.seconds // 4) if self.seconds else WARNING_SECONDS
        if continue_by == "requeue" and "--requeue" in self.profile.refused_options:
            raise UserError(f"{self.profile.name} refuses requeueing. Use --continue-by=chain.")
        if not re.fullmatch(r"(B|BR|RB):(SIG)?USR1(@[0-9]+)?", self.options.get("--signal", "B:USR1") or ""):
            raise UserError("--signal must have the form B:USR1@SECONDS, with the time that a step and a save take.")
        options: Options = {"--signal": self.options.get("--signal") or f"B:USR1@{lead}"}
        if continue_by == "requeue":
            options["--requeue"] = None
        return {**options, "--open-mode": "append"}


def in_hours(hours: float) -> str:
    return f"{hours:,.0f}" if hours >= 100 else f"{hours:.3g}"


def resolve_resources(profile: Profile, request: Request) -> Resources:
    """Check a request against the profile's rules, and fill in what it leaves open. Slurm is not asked."""
    partition = profile.partition(request.partition)
    passed_on, asked_gpus = _sort_out(profile, request)
    qos = request.qos
    if not qos and partition.default_qos:
        qos = partition.default_qos[0]
    limits, place = _limits(profile, partition, qos)
    _check_nodes(request.nodes, limits, place, profile)
    gpus = _gpus(asked_gpus, partition, place)
    seconds = _seconds(request.time, limits, place, profile)

    named = {"--partition": partition.name, "--qos": qos, "--account": request.account}
    options: Options = {name: value for name, value in named.items() if value}
    options |= {"--nodes": str(request.nodes), "--ntasks-per-node": "1"}
    if gpus and profile.asks_for_gpus:
        options["--gres"] = f"gpu:{gpus}"
    if partition.cpus_per_node:
        options["--cpus-per-task"] = str(max(1, _share(partition.cpus_per_node, gpus, partition)))
    if partition.memory_mb and not passed_on.keys() & {"--mem-per-cpu", "--mem-per-gpu"}:
        options["--mem"] = f"{_share(partition.memory_mb, gpus, partition)}M"
    if seconds:
        options["--time"] = for_slurm(seconds)
    options |= sbatch_options.from_list([*profile.options, *partition.options]) | passed_on
    return Resources(profile, partition, request.nodes, gpus, seconds, limits.max_jobs, options, bool(request.time))


def _limits(profile: Profile, partition: Partition, qos: str | None) -> tuple[Limits, str]:
    """Give the limits that hold for a job, and the words by which a message names their origin."""
    if not qos and profile.qos and partition.gpus_per_node != 0:
        qos = next(iter(profile.qos))  # Slurm applies the first by itself. A profile describes it for the GPUs.
    place = f"{profile.name}'s partition {partition.name}"
    if qos:
        place += f" with QOS {qos}"
    # A QOS may lift a partition's limit as well as lower it.
    of_qos = vars(profile.qos.get(qos or "", Limits()))
    return Limits(**{name: value or getattr(partition, name) for name, value in of_qos.items()}), place


def _check_nodes(nodes: int, limits: Limits, place: str, profile: Profile) -> None:
    fewest = limits.min_nodes or 1
    if fewest <= nodes <= (limits.max_nodes or nodes):
        return
    span = f"{fewest} to {limits.max_nodes}" if limits.max_nodes else f"at least {fewest}"
    raise UserError(f"--nodes is {nodes}, and {place} takes {span}.{_alternatives(profile)}")


def _gpus(asked: int | None, partition: Partition, place: str) -> int:
    most = partition.gpus_per_node
    if asked is None:
        return most or 0
    if most is None:
        return asked
    fewest = min(1, most)
    if not fewest <= asked <= most:
        raise UserError(f"--gpus-per-node is {asked}, and {place} takes {fewest} to {most}.")
    return asked


def _share(amount: int, gpus: int, partition: Partition) -> int:
    """On a shared node, a job gets cores and memory in proportion to its GPUs."""
    if partition.shared and partition.gpus_per_node:
        return amount * gpus // partition.gpus_per_node
    return amount


def _sort_out(profile: Profile, request: Request) -> tuple[Options, int | None]:
    """Check the options that go to sbatch. Return them, and the GPUs, which a `--gres` among them may state."""
    options = dict(request.passed_on)
    gpus = request.gpus_per_node
    if options.get("--ntasks-per-node") == "1":
        del options["--ntasks-per-node"]
    gres = re.fullmatch(r"gpu(:[\w.-]+)?:([0-9]{1,4})", options.get("--gres") or "")
    if "--gres" in options and "--gres" not in profile.refused_options:
        if not gres or gpus not in (None, int(gres[2])):
            raise UserError("--gres may only name the GPUs, and must agree with --gpus-per-node, which is enough.")
        gpus = int(gres[2])
    for name in options:
        if name in profile.refused_options:
            raise UserError(f"{profile.name} refuses jobs with {name}. Leave it out.")
        if name in _OURS:
            raise UserError(f"{name} cannot be passed to sbatch: {_OURS[name]}.")
    return options, gpus


def _seconds(time: str | None, limits: Limits, place: str, profile: Profile) -> int | None:
    most = parse_duration(limits.max_time or "")
    if time is None:
        return min(filter(None, (parse_duration(limits.default_time or ""), most)), default=None)
    seconds = parse_duration(time)
    if not seconds:
        raise UserError(f'--time must be {FORMS}, above zero, not "{time}".')
    if most and seconds > most:
        raise UserError(
            f"--time is {time}, and {place} allows {limits.max_time}. "
            f"A longer run continues in further jobs by itself.{_alternatives(profile)}"
        )
    return math.ceil(seconds / 60) * 60  # Slurm rounds up to minutes.


def _alternatives(profile: Profile) -> str:
    if profile.qos:
        return f" --qos may be {', '.join(profile.qos)}."
    if len(profile.partitions) > 1:
        return f" --partition may be {', '.join(profile.partitions)}."
    return ""
