"""A run's lock that outlives its job. Slurm gives up on a process that a dead GPU or disk keeps from dying."""

from __future__ import annotations

import time

from oellm import locks
from oellm.cluster.submitting.submission import Submission
from oellm.errors import UserError
from oellm.locks import locked, owner_file
from oellm.run.folder import RunFolder
from oellm.run.node_faults import Fault, this_node, write_fault


def clear_stale_lock(submission: Submission, allocation: str) -> None:
    """Free a lock that an earlier allocation has left. Call it before `allocation` is recorded as a try.

    Where the lock stays, the refusal of `train` counts as a node's fault.
    """
    run = RunFolder(submission.parent)
    if not submission.tries() or not _is_held(run):
        return
    owner = locks.read_owner(owner_file(run.lock))
    holder = owner.allocation if owner else run.read_status().get("allocation")
    earlier = {entry["allocation"]: entry for entry in submission.tries()}.get(holder)
    if earlier is None:  # Somebody has started the run a second time, which `train` refuses.
        return
    node = earlier.get("node") or this_node()
    problem = f"A process of allocation {holder} still holds the run's lock."
    if owner and _has_fallen_silent(run, owner):
        # It was killed, and runs no more code. `flock` holds on to the file, and not to its name.
        run.lock.unlink(missing_ok=True)
        run.lock.touch()
        owner_file(run.lock).unlink(missing_ok=True)
        write_fault(submission.faults, Fault(earlier["allocation"], node, problem))
    else:
        write_fault(submission.faults, Fault(allocation, node, problem))


def _is_held(run: RunFolder) -> bool:
    try:
        with locked(run.lock, busy="The lock is held."):
            return False
    except UserError:
        return True


def _has_fallen_silent(run: RunFolder, owner: locks.Owner) -> bool:
    silence = time.time() - owner.heartbeat
    time.sleep(max(0.0, locks.DEAD_AFTER_SECONDS - max(0.0, silence)))
    return locks.read_owner(owner_file(run.lock)) == owner
