"""What a login node can tell of whether a first job will run. Nothing is queued, and no network is used."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

from oellm.cluster.allocation import placement
from oellm.cluster.allocation.node_size import refusal_of
from oellm.cluster.allocation.resources import Request, resolve_resources
from oellm.cluster.container.credentials import redact
from oellm.cluster.container.launch_setup import set_up
from oellm.cluster.image.ability import build_ability
from oellm.cluster.image.apptainer import require_program, working_options
from oellm.cluster.image.sif import Image, image_path
from oellm.cluster.offline.gather import check_copy
from oellm.cluster.sites.first_steps import in_plain_text, what_is_missing
from oellm.cluster.sites.profile import LOCAL, Profile, is_on_site
from oellm.cluster.sites.storage import require_reachable, require_shared, storage_warnings
from oellm.cluster.slurm import commands as slurm
from oellm.cluster.slurm.durations import in_words
from oellm.cluster.submitting.launched_job import load_launched_job
from oellm.cluster.submitting.preflight import plan_as_far_as_seen
from oellm.cluster.submitting.script import Container, container_lines
from oellm.config.cluster_paths import ClusterPaths
from oellm.config.job_paths import paths_of
from oellm.diagnostics.finding import FAILED, NOTE, OK, Finding
from oellm.errors import RunError, UserError
from oellm.hub import gathered
from oellm.run.folder import RunFolder

_START_SECONDS = 120


def examine(profile: Profile, paths: ClusterPaths) -> Iterator[Finding]:
    """The findings, in the order in which a newcomer meets their subjects."""
    yield from first_steps(profile)
    yield storage(profile, paths)
    has_image = image_path(profile).exists()
    yield building(profile, paths, has_image)
    finding, found = image(profile, paths)
    yield finding
    if found:
        yield container(profile, found)
    yield from queues(profile, paths)
    if not profile.login_network:
        yield gathered_files()
    elif not profile.job_network:
        yield Finding("internet", NOTE, "jobs have none, so submit from a login node, which downloads for them")


def gathered_files() -> Finding:
    try:
        folder = gathered.find_folder()
        if not folder:
            return Finding("internet", NOTE, "no node has any. `oellm gather` collects a job's files elsewhere")
        check_copy(folder)
    except UserError as error:
        return Finding("internet", FAILED, str(error))
    return Finding("internet", OK, f"no node has any, and {folder} is whole")


def _missing(profile: Profile) -> str:
    """The verdict on a missing Slurm or image, which a workstation can do without."""
    return NOTE if profile.name == LOCAL else FAILED


def first_steps(profile: Profile) -> Iterator[Finding]:
    for step in profile.first_steps:
        if problem := what_is_missing(step):
            yield Finding("site", FAILED, f"{problem}. {in_plain_text(step)}")
        elif step.group:
            yield Finding("site", OK, f"you are in the group {step.group}")
        elif step.folder:
            yield Finding("site", OK, f"{step.folder} exists")


def storage(profile: Profile, paths: ClusterPaths) -> Finding:
    try:
        require_reachable(profile, [Path.cwd()])
        paths.job_variables()
        output = paths.path("cluster", "output_dir")
        if not output:
            return Finding("storage", NOTE, "runs go to the current folder. `oellm init` gives them a place")
        require_reachable(profile, [output])
        require_shared(profile, output, dry_run=False)
    except UserError as error:
        return Finding("storage", FAILED, str(error))
    if obstacle := RunFolder(output).obstacle():
        return Finding("storage", FAILED, f"runs cannot go to {output}: {obstacle}. Change output_dir in {paths.file}")
    warnings = storage_warnings(profile, output, [])
    if warnings:
        return Finding("storage", NOTE, " ".join(warnings))
    return Finding("storage", OK, f"runs go to {output}")


def building(profile: Profile, paths: ClusterPaths, has_image: bool) -> Finding:
    if not profile.login_network:
        return Finding("build", NOTE, f"a build downloads. Run `oellm build --cluster {profile.name}` elsewhere")
    if not profile.container_on_login and "SLURM_JOB_ID" not in os.environ:
        return Finding("build", NOTE, "containers run on compute nodes only. Build there, as docs/sites.md shows")
    try:
        paths.export()
    except (UserError, OSError) as error:
        return Finding("build", FAILED, f"Apptainer's folders are not ready: {error}")
    ability = build_ability(profile)
    detail = " ".join([ability.summary, *ability.remedies])
    if ability.can_build and not ability.remedies:
        return Finding("build", OK, detail)
    if ability.can_build or has_image:
        return Finding("build", NOTE, detail)
    return Finding("build", _missing(profile), detail)


def image(profile: Profile, paths: ClusterPaths) -> tuple[Finding, Image | None]:
    try:
        found = set_up(profile, paths, None, dev=False, dry_run=False).image
        require_reachable(profile, [found.path])
    except UserError as error:
        verdict = FAILED if image_path(profile).exists() else _missing(profile)
        return Finding("image", verdict, str(error)), None
    if found.labels["stack"] == "cpu" and profile.partition().gpus_per_node:
        remedy = f"Run `oellm build --stack {profile.stack}`"
        return Finding("image", FAILED, f"{found.path} has torch for CPUs only. {remedy}"), found
    return Finding("image", OK, f"{found.path}, with the stack {found.labels['stack']}"), found


def container(profile: Profile, found: Image) -> Finding:
    """Whether the image starts with the very lines of a batch script."""
    if not profile.container_on_login:
        return Finding("container", NOTE, "it starts on compute nodes only, where `oellm submit doctor` tries it")
    lines = [*container_lines(Container(profile, str(found.path))), '"${container[@]}" "$image" --version']
    try:
        result = subprocess.run(
            ["bash", "-c", "\n".join(lines)], capture_output=True, text=True, errors="replace", timeout=_START_SECONDS
        )
    except subprocess.TimeoutExpired:
        return Finding("container", FAILED, f"it did not start in {_START_SECONDS} s. Move the image to faster storage")
    if result.returncode == 0:
        return Finding("container", OK, f"{profile.container_command} starts the image")
    complaint = redact(" ".join(result.stderr.split()))[-300:].rstrip(".")
    return Finding("container", _missing(profile), f"a job could not start it: {complaint}. {_remedy(profile, found)}")


def _remedy(profile: Profile, found: Image) -> str:
    try:
        program = require_program(profile)
        options = working_options(program, found.path)
    except UserError as error:
        return str(error)
    except RunError:
        return "Ask the site whether you may run containers, or install an Apptainer of your own (docs/image.md)"
    listed = ", ".join(f'"{option}"' for option in options)
    settings = f'container_command = "{program}", container_options = [{listed}] and modules = []'
    return f"It starts with {settings}: put those into a profile of your own (docs/clusters.md)"


def queues(profile: Profile, paths: ClusterPaths) -> Iterator[Finding]:
    try:
        account = os.environ.get("SBATCH_ACCOUNT") or paths.text("cluster", "account")
        if profile.needs_account and not account:
            yield Finding("slurm", FAILED, f"{profile.name} needs an account. Set `account` in {paths.file}")
            return
        if not slurm.seems_set_up() and not is_on_site(profile):  # Slurm's commands would search the network.
            yield Finding("slurm", NOTE, "it is not set up here. `oellm train` and `oellm submit --local` do without")
            return
        yield _queue(profile, Request(account=account), FAILED)
        if for_cpus := profile.cpu_partition():
            yield _queue(profile, Request(account=account, partition=for_cpus.name), NOTE)
    except (UserError, slurm.SlurmUnavailableError) as error:
        yield Finding("slurm", _missing(profile), str(error))


def _queue(profile: Profile, request: Request, if_refused: str) -> Finding:
    request = placement.choose_place(profile, request, needs_gpus=True, dry_run=False, more={})
    resources = placement.within_slurms_limits(resolve_resources(profile, request), dry_run=False)
    place = resources.partition.name or "the default partition"
    if refusal := refusal_of(profile, resources.options):
        remedy = f"Check `account` against `sacctmgr show assoc user=$USER`, and the profile against `sinfo -p {place}`"
        if if_refused == NOTE:
            remedy = "Work without GPUs therefore goes to the GPU nodes. Ask the site for a budget there"
        return Finding("slurm", if_refused, f"{place} takes no job. {refusal.rstrip('.')}. {remedy}")
    detail = f"{place} takes your jobs"
    if resources.seconds:
        detail += f" of up to {in_words(resources.seconds)}"
    if request.qos:
        detail += f", with QOS {request.qos}"
    return Finding("slurm", OK, detail)


def job(arguments: Sequence[str], profile: Profile, paths: ClusterPaths) -> Finding:
    warnings: list[str] = []
    try:
        loaded = load_launched_job(arguments, paths)
        require_reachable(profile, paths_of(loaded))
        plan = plan_as_far_as_seen(loaded, None, warnings, sees_all=True)
    except UserError as error:
        return Finding("job", FAILED, str(error))
    if not plan:
        return Finding("job", NOTE, f"{warnings[-1]} `oellm submit` downloads it")
    return Finding("job", OK, f"the settings, the tokenizer and the data of {loaded.path} agree")
