"""`train` on one node: check the job, claim the run folder, run torchrun, and report how it ended."""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from oellm import console
from oellm.config.job import Job
from oellm.errors import NodeError, RunError, UserError
from oellm.files import is_full, read_record
from oellm.launch.torchrun import torchrun
from oellm.launch.worker import HANDOVER, no_room
from oellm.locks import locked
from oellm.planning.epochs import check_epochs
from oellm.planning.plan import Plan, make_plan
from oellm.processes import children
from oellm.run.checkpoint_folder import step_folders
from oellm.run.device import ranks_on_node
from oellm.run.gpu_use import watch_gpus
from oellm.run.heartbeat import watch_heartbeat
from oellm.run.layout import Layout, read_layout
from oellm.run.node_faults import report_fault, this_node
from oellm.training.stopping import ask_to_stop, on_stop_signal

# One Ctrl-C reaches us from the terminal and again through Apptainer. A person takes longer to insist.
SECOND_INTERRUPT_SECONDS = 1.0
# A live run keeps this much room, and gives it up to record a failure: a full disk may be its very cause.
RESERVE, RESERVE_BYTES = ".reserve", 16 << 10


def train(job: Job, processes: int | None) -> None:
    layout = read_layout(os.environ)
    try:
        processes = ranks_on_node(job, processes)
    except NodeError as error:
        report_fault(layout.allocation, str(error))
        raise NodeError(f"On {this_node()}: {error}") from None
    on_gpus = job["training.device"] == "cuda"
    plan = make_plan(job, layout.nodes * processes)
    if plan.run.read_status().get("state") == "finished" and plan.is_finished:
        if layout.node_rank == 0:
            for warning in job.warnings:
                console.warn(warning)
            console.note(f"{plan.run.path} is finished: nothing is left to train.")
        return
    check_epochs(plan)
    with contextlib.ExitStack() as stack:
        if layout.node_rank == 0:
            stack.enter_context(_claim(plan, layout))
            _announce(plan)
        private = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="oellm-launch-")))
        (private / HANDOVER).write_bytes(pickle.dumps((plan, layout, os.getpid())))
        _relay_signals(plan, layout)
        _watch(plan, layout, private)
        try:
            patience = job["comm.init_timeout_seconds"]
            torchrun("oellm.launch.worker", private, plan.run.path, layout, processes, on_gpus, patience)
        except BaseException as error:
            _report_gpu_fault(layout, private)
            raise _record_failure(plan, layout, _first_cause(error, private)) from None


@contextlib.contextmanager
def _claim(plan: Plan, layout: Layout) -> Iterator[None]:
    run = plan.run
    saved = step_folders(run.checkpoints)
    with contextlib.ExitStack() as stack:
        try:
            run.path.mkdir(parents=True, exist_ok=True)
            busy = f"Another job is training in {run.path}. Stop it, or give another job.dump_folder."
            stack.enter_context(locked(run.lock, busy))
            if step_folders(run.checkpoints) != saved:
                raise RunError(f"Another job has only just left {run.path}. Start this one again.")
            stop = run.read_stop()
            if stop and stop["allocation"] != layout.allocation:
                run.stop.unlink()
            for left_by_a_kill in run.path.glob(".meeting-*.json"):
                left_by_a_kill.unlink()
            stack.callback((run.path / RESERVE).unlink, missing_ok=True)
            (run.path / RESERVE).write_bytes(os.urandom(RESERVE_BYTES))  # Zeros would be compressed away.
            step = plan.start.cursor.step
            run.write_status("running", step, steps=plan.job["training.steps"], allocation=layout.allocation)
        except OSError as error:
            if is_full(error):
                raise RunError(no_room(error, run.path)) from None
            raise
        stack.callback(run.stop.unlink, missing_ok=True)  # An interactive allocation may start the run again.
        yield


def _announce(plan: Plan) -> None:
    job = plan.job
    for warning in job.warnings:
        console.warn(warning)
    if job["job.print_config"]:
        console.note(job.to_toml())
    device = "GPU" if job["training.device"] == "cuda" else "CPU"
    console.note(
        f"Training {plan.model_title} ({plan.parameters:,} parameters) on "
        f"{plan.ranks} {device} rank(s) in {job['training.mixed_precision_param']}"
        f"{', compiled' if job['compile.enable'] else ''}."
    )


def _relay_signals(plan: Plan, layout: Layout) -> None:
    """torchrun would kill the ranks 30 s after a signal, in the middle of a large save. STOP has no deadline."""
    first_asked: list[float] = []

    def relay(reason: str, is_interrupt: bool) -> None:
        if not first_asked:
            first_asked.append(time.monotonic())
            ask_to_stop(plan.run, layout.allocation, reason)
            os.write(2, b"Stopping after this step. Ctrl-C again leaves at once, without saving.\n")
        elif is_interrupt and time.monotonic() - first_asked[0] > SECOND_INTERRUPT_SECONDS:
            plan.run.write_status("stopped", plan.run.read_status().get("step", 0), reason="user")
            plan.run.stop.unlink(missing_ok=True)
            os._exit(128 + signal.SIGINT)  # The ranks end with their parent.

    on_stop_signal(lambda reason: relay(reason, False))
    signal.signal(signal.SIGINT, lambda *_: relay("user", True))


def _watch(plan: Plan, layout: Layout, private: Path) -> None:
    def give_up(seconds: float) -> None:
        message = f"The ranks hung: no step ended in {seconds:.0f} s, twice comm.train_timeout_seconds."
        console.note(f"error: {_record_failure(plan, layout, {'message': message})}")
        for pid in children():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        os._exit(RunError.exit_code)

    starting, stepping = (plan.job[f"comm.{phase}_timeout_seconds"] for phase in ("init", "train"))
    watch_heartbeat(private / "heartbeat", 4 * starting + 2 * stepping, 2 * stepping, give_up)
    if plan.job["training.device"] == "cuda":
        watch_gpus(plan.run, layout.node_rank)


def _report_gpu_fault(layout: Layout, private: Path) -> None:
    for report in map(read_record, private.glob("failure-*.json")):
        if report["by_node"]:
            report_fault(layout.allocation, report["message"].split("\n")[0])


def _first_cause(error: BaseException, private: Path) -> dict[str, Any]:
    """One rank's failure makes the others fail. A rank that was killed came first, and left no word."""
    reports = [read_record(path) for path in private.glob("failure-*.json")]
    for rank, failure in getattr(error, "failures", {}).items():
        if failure.exitcode < 0:
            name = signal.Signals(-failure.exitcode).name
            hint = ", perhaps for lack of memory" if name == "SIGKILL" else ""
            return {"rank": rank, "message": f"Rank {rank} was killed by {name}{hint}."}
    unreported = {"message": str(error) if isinstance(error, RunError) else f"torchrun failed: {error!r}"}
    return min(reports, key=lambda report: report["time"], default=unreported)


def _record_failure(plan: Plan, layout: Layout, cause: dict[str, Any]) -> Exception:
    host, by_user = this_node(), cause.get("by_user", False)
    with contextlib.suppress(OSError):
        (plan.run.path / RESERVE).unlink(missing_ok=True)
        status = plan.run.read_status()
        if (status.get("state"), status.get("allocation")) != ("failed", layout.allocation):
            error = {"message": cause["message"], "rank": cause.get("rank"), "host": host, "by_user": by_user}
            details = {"steps": plan.job["training.steps"], "allocation": layout.allocation, "error": error}
            plan.run.write_status("failed", status.get("step", 0), **details)
    return (UserError if by_user else RunError)(cause["message"])
