"""One rank, as torchrun starts it. Its argument is the launcher's private folder."""

from __future__ import annotations

import contextlib
import logging
import os
import pickle
import sys
import time
from pathlib import Path

from oellm.errors import DivergenceError, RunError, UserError
from oellm.files import is_full, write_record
from oellm.planning.plan import Plan
from oellm.processes import end_with_parent
from oellm.run.device import compiler_hazard
from oellm.run.layout import Layout
from oellm.run.node_faults import is_gpu_fault, is_out_of_memory
from oellm.run.numa import bind_rank
from oellm.run.shared_gpus import take_shared_gpu
from oellm.training.stopping import StopWatch

HANDOVER = "plan.pickle"
log = logging.getLogger("oellm.training.worker")


def no_room(error: OSError, folder: Path) -> str:
    reason = os.strerror(error.errno or 0)
    return f"Cannot write to {folder}: {reason}. Make room, and the same command goes on from the last checkpoint."


def memory_advice(plan: Plan) -> str:
    """Remedies that leave the experiment as it is. An unset global batch would shrink with the local one."""
    job = plan.job
    remedies = []
    if job["training.local_batch_size"] > 1:
        remedies.append("lower training.local_batch_size")
    if job["activation_checkpoint.mode"] != "full":
        remedies.append('set activation_checkpoint.mode = "full"')
    remedies += ["use more GPUs", "ask `oellm tune`"]
    advice = ", or ".join(remedies)
    size = job["training.global_batch_size"]
    return f"{advice[0].upper()}{advice[1:]}. Set training.global_batch_size = {size} too, so that the batch stays."


def explain(error: BaseException, plan: Plan, rank: int) -> str:
    """The message that the user gets for a rank's failure."""
    if isinstance(error, DivergenceError):
        return _explain_divergence(error, plan)
    if isinstance(error, (UserError, RunError)):
        return str(error)
    if type(error).__name__ == "OutOfMemoryError":
        first_sentences = ". ".join(str(error).split(". ")[:3])
        return f"{first_sentences}. {memory_advice(plan)}"
    if isinstance(error, OSError) and is_full(error):
        return no_room(error, Path(error.filename).parent if error.filename else plan.run.path)
    return f"{type(error).__name__}: {str(error).strip()} (the traceback is in {plan.run.logs}/rank-{rank}.log)"


def _explain_divergence(error: DivergenceError, plan: Plan) -> str:
    import torch

    if plan.job["training.device"] == "cuda" and plan.job["compile.enable"]:
        hazard = compiler_hazard(torch.__version__, torch.cuda.get_device_name())
        if hazard:
            return f"{error}\n{hazard}"  # The message may end with a command.
    return str(error)


def _belongs_on_screen(record: logging.LogRecord) -> bool:
    """Our own messages and other libraries' logged warnings do. The launcher reports a failure by itself."""
    if record.name in (log.name, "py.warnings"):
        return False
    return record.name.startswith("oellm") or record.levelno >= logging.WARNING


def _start_logging(plan: Plan, rank: int) -> None:
    """Rank 0 logs everything to its file, and the others their warnings."""
    plan.run.logs.mkdir(parents=True, exist_ok=True)
    file = logging.FileHandler(plan.run.logs / f"rank-{rank}.log", encoding="utf-8", delay=True)
    file.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    if rank == 0:
        screen = logging.StreamHandler(sys.stdout)
        screen.addFilter(_belongs_on_screen)
        logging.basicConfig(level=logging.INFO, handlers=[file, screen], format="%(message)s")
    else:
        logging.basicConfig(level=logging.WARNING, handlers=[file])
    logging.captureWarnings(True)
    logging.raiseExceptions = False  # A log that cannot be written would print a traceback for each line.


def _train(plan: Plan, layout: Layout, stop_watch: StopWatch) -> None:
    # These take seconds to import, and by now a signal is noted and a failure reported.
    from oellm.parallel.titan.log_filter import concerns_user
    from oellm.parallel.titan.unused_datasets import leave_loader_out

    leave_loader_out()
    from oellm.training import loop

    logging.getLogger().addFilter(concerns_user)
    logging.getLogger("py.warnings").addFilter(concerns_user)
    loop.train(plan, layout, stop_watch)


def main(private: Path) -> int:
    bind_rank()
    take_shared_gpu()
    plan, layout, launcher_pid = pickle.loads((private / HANDOVER).read_bytes())
    end_with_parent(launcher_pid)
    rank = int(os.environ["RANK"])
    try:
        stop_watch = StopWatch(plan.run, layout.allocation, reads_file=rank == 0)
        _start_logging(plan, rank)
        _train(plan, layout, stop_watch)
    except BaseException as error:  # DCP's errors are no `Exception`.
        message = explain(error, plan, rank)
        failure = {"time": time.time(), "rank": rank, "message": message, "by_user": isinstance(error, UserError)}
        failure |= {"by_node": is_gpu_fault(error), "out_of_memory": is_out_of_memory(error)}
        failure["divergence"] = error.record if isinstance(error, DivergenceError) else None
        write_record(private / f"failure-{rank}.json", failure)
        log.exception("Rank %d failed.", rank)
        return 1
    return 0


if __name__ == "__main__":
    exit_code = main(Path(sys.argv[1]))
    with contextlib.suppress(OSError):
        logging.shutdown()
        sys.stdout.flush()
    os._exit(exit_code)  # After a failure, an orderly exit can wait forever for a collective.
