"""`train` on one node: check the job, claim the run folder, run torchrun, and report how it ended."""

from __future__ import annotations

import contextlib
import logging
import os
import pickle
import platform
import signal
import socket
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from oellm import console
from oellm.config.job import Job
from oellm.errors import RunError, UserError
from oellm.files import locked, read_record
from oellm.processes import usable_cores
from oellm.training.device import settle_device, usable_gpus
from oellm.training.layout import Layout, read_layout
from oellm.training.plan import Plan, make_plan
from oellm.training.stopping import on_stop_signal
from oellm.training.worker import HANDOVER

# One Ctrl-C reaches us from the terminal and again through Apptainer. A person takes longer to insist.
SECOND_INTERRUPT_SECONDS = 1.0


def train(job: Job, processes: int | None) -> None:
    layout = read_layout(os.environ)
    gpus = usable_gpus(job)
    if gpus and processes and processes > gpus:
        raise UserError(f"--nproc is {processes}, but this node shows {gpus} GPU(s).")
    processes = processes or gpus or 1
    settle_device(job, on_gpus=gpus > 0)
    plan = make_plan(job, layout.nodes * processes)
    with contextlib.ExitStack() as stack:
        if layout.node_rank == 0:
            stack.enter_context(_claim(plan, layout))
            _announce(plan)
        private = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="oellm-launch-")))
        (private / HANDOVER).write_bytes(pickle.dumps((plan, layout, os.getpid())))
        _relay_signals(plan, layout)
        try:
            _torchrun(plan, layout, processes, private)
        except BaseException as error:
            raise _record_failure(plan, layout, _first_cause(error, private)) from None


@contextlib.contextmanager
def _claim(plan: Plan, layout: Layout) -> Iterator[None]:
    run = plan.run
    run.path.mkdir(parents=True, exist_ok=True)
    with locked(run.lock, busy=f"Another job is training in {run.path}. Stop it, or give another job.dump_folder."):
        stop = run.read_stop()
        if stop and stop["allocation"] != layout.allocation:
            run.stop.unlink()
        step = plan.resumes.cursor.step if plan.resumes else 0
        run.write_status("running", step, steps=plan.job["training.steps"], allocation=layout.allocation)
        try:
            yield
        finally:
            run.stop.unlink(missing_ok=True)  # An interactive allocation may start the run again.


def _announce(plan: Plan) -> None:
    job = plan.job
    for warning in job.warnings:
        console.warn(warning)
    if job["job.print_config"]:
        console.note(job.to_toml())
    device = "GPU" if job["training.device"] == "cuda" else "CPU"
    console.note(
        f"Training {job['model.name']} {job['model.flavor']} ({plan.shape.parameters:,} parameters) on "
        f"{plan.ranks} {device} rank(s) in {job['training.mixed_precision_param']}"
        f"{', compiled' if job['compile.enable'] else ''}."
    )


def _relay_signals(plan: Plan, layout: Layout) -> None:
    """torchrun would kill the ranks 30 s after a signal, in the middle of a large save. STOP has no deadline."""
    first_asked: list[float] = []

    def ask_to_stop(reason: str, is_interrupt: bool) -> None:
        if not first_asked:
            first_asked.append(time.monotonic())
            plan.run.request_stop(layout.allocation, reason)
            os.write(2, b"Stopping after this step. Ctrl-C again leaves at once, without saving.\n")
        elif is_interrupt and time.monotonic() - first_asked[0] > SECOND_INTERRUPT_SECONDS:
            plan.run.write_status("stopped", plan.run.read_status().get("step", 0), reason="user")
            plan.run.stop.unlink(missing_ok=True)
            os._exit(128 + signal.SIGINT)  # The ranks end with their parent.

    on_stop_signal(lambda reason: ask_to_stop(reason, False))
    signal.signal(signal.SIGINT, lambda *_: ask_to_stop("user", True))


def _torchrun(plan: Plan, layout: Layout, processes: int, private: Path) -> None:
    from torch.distributed import TCPStore, run

    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, usable_cores() // processes)))
    if plan.job["training.device"] == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    port = layout.port
    if layout.nodes == 1:
        os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = socket.if_indextoname(1)
        # torchrun's store would listen on every address. It joins this one instead, which is on loopback.
        listener = socket.create_server((layout.address, 0))
        port = listener.getsockname()[1]
        _store = TCPStore(layout.address, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())
    logging.getLogger("torch.distributed.elastic.multiprocessing.api").setLevel(logging.CRITICAL)
    options = {
        "nnodes": layout.nodes,
        "node-rank": layout.node_rank,
        "nproc-per-node": processes,
        # Static: node 0 simply hosts, even where its InfiniBand name is not its host name.
        "rdzv-backend": "static",
        "master-addr": layout.address,
        "master-port": port,
        "max-restarts": 0,
        "log-dir": private,
        "signals-to-handle": "SIGHUP,SIGQUIT",
    }
    flags = [f"--{name}={value}" for name, value in options.items()]
    run.run(run.parse_args([*flags, "-m", "oellm.training.worker", str(private)]))


def _first_cause(error: BaseException, private: Path) -> dict[str, Any]:
    """One rank's failure makes the others fail. A rank that was killed came first, and left no word."""
    reports = [read_record(path) for path in private.glob("failure-*.json")]
    for rank, failure in getattr(error, "failures", {}).items():
        if failure.exitcode < 0:
            name = signal.Signals(-failure.exitcode).name
            hint = ", perhaps for lack of memory" if name == "SIGKILL" else ""
            return {"rank": rank, "message": f"Rank {rank} was killed by {name}{hint}."}
    unreported = {"message": f"torchrun failed: {type(error).__name__}: {error}"}
    return min(reports, key=lambda report: report["time"], default=unreported)


def _record_failure(plan: Plan, layout: Layout, cause: dict[str, Any]) -> Exception:
    with contextlib.suppress(OSError):  # A full disk may be the very cause.
        status = plan.run.read_status()
        if (status.get("state"), status.get("allocation")) != ("failed", layout.allocation):
            error = {"message": cause["message"], "rank": cause.get("rank"), "host": platform.node()}
            details = {"steps": plan.job["training.steps"], "allocation": layout.allocation, "error": error}
            plan.run.write_status("failed", status.get("step", 0), **details)
    return (UserError if cause.get("by_user") else RunError)(cause["message"])
