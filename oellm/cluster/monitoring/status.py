"""How a run is doing, from its folder and from Slurm. Either is enough for the part that it knows."""

from __future__ import annotations

import itertools
import time
from dataclasses import asdict
from typing import Any

from oellm.cluster.monitoring.targets import Target, is_training
from oellm.cluster.slurm.commands import QueuedJob
from oellm.cluster.slurm.durations import in_words
from oellm.cluster.submitting.submission import job_of
from oellm.config.toml_file import read_toml
from oellm.locks import owner_file
from oellm.run.folder import RunFolder
from oellm.run.gpu_use import read_gpu_use
from oellm.run.node_faults import Fault, read_faults

_LATEST_LINES = 2000
_RECENT_SECONDS = 120
_RATES_FOR_MEDIAN = 9
_ENDED_AS_ASKED = ("finished", "stopped", "cancelled")
_KILLED = "It was killed without a word. The same command resumes it."


def describe(target: Target, queue: list[QueuedJob] | None) -> dict[str, Any]:
    """`queue` holds the jobs of the target's users, and is None where Slurm could not be asked."""
    jobs = [job for job in queue or [] if job.id in target.jobs]
    status = target.run.read_status() if target.run else {}
    latest, record = (target.submissions[-1], target.records[-1]) if target.submissions else (None, {})
    state, message = _state(target, status, jobs, is_queue_known=queue is not None or not target.jobs)
    if state == "finished" and target.run and (loss := _lost_checkpoint(target.run, status)):
        state, message = "damaged", f"It finished, but {loss}. Restore it, or train again from an earlier checkpoint."
    facts = {
        "path": str(target.path),
        "command": record.get("command", "train"),
        "state": state,
        "message": message,
        "jobs": [{**asdict(job), "why_waiting": job.why_waiting if job.is_waiting else None} for job in jobs],
        "allocations": len(latest.tries()) if latest else None,
        "node_faults": [asdict(fault) for fault in read_faults(latest.faults)] if latest else [],
    }
    if target.run:
        facts |= _progress(target.run, status)
        facts["gpus"] = read_gpu_use(target.run) if state == "running" else None
    return facts


def _state(
    target: Target, status: dict[str, Any], jobs: list[QueuedJob], is_queue_known: bool
) -> tuple[str, str | None]:
    run, outcome = target.run, _outcome(target, status)
    state, message = status.get("state", "ended"), status.get("error", {}).get("message")
    if any(job.is_running for job in jobs):
        return "running", None
    if any(job.is_waiting for job in jobs):
        return "waiting", None
    if state == "running" and run and is_training(run):
        return "running", None
    if outcome and outcome["outcome"] in _ENDED_AS_ASKED:
        return outcome["outcome"], None
    if outcome:
        return "failed", " ".join(filter(None, (outcome["message"], message)))
    if state == "running" and run and not _may_train_unseen(target, run, status, is_queue_known):
        return "interrupted", _KILLED
    if state == "stopped" and status.get("reason") != "user":
        return state, f"Stopped ({status.get('reason')}), and no job is queued. Submit it again to continue."
    return (state if status or is_queue_known else "unknown"), message


def _outcome(target: Target, status: dict[str, Any]) -> dict[str, Any] | None:
    """Of the latest submission, unless another job has trained here since."""
    if not target.submissions:
        return None
    latest = target.submissions[-1]
    is_newer = status.get("updated", "") > target.records[-1]["created"]
    return None if is_newer and job_of(status.get("allocation", "")) not in latest.jobs() else latest.outcome()


def _may_train_unseen(target: Target, run: RunFolder, status: dict[str, Any], is_queue_known: bool) -> bool:
    """A job in an older image has no owner file, and its `flock` may show on its own node only."""
    if owner_file(run.lock).exists():
        return False
    if not target.is_by_hand(status):
        return not is_queue_known
    return not status["allocation"].startswith("local") and time.time() - run.status.stat().st_mtime < _RECENT_SECONDS


def _lost_checkpoint(run: RunFolder, status: dict[str, Any]) -> str | None:
    """What a purge or a cut copy has done to the finished model. Checksums would take too long here."""
    if "step" not in status or not run.config.exists():
        return None
    if not read_toml(run.config).get("checkpoint", {}).get("enable", True):
        return None
    from oellm.run.checkpoint_folder import read_saved  # It brings numpy, which would slow every `status` down.

    path = run.checkpoints / f"step-{status['step']}"
    try:
        if not (saved := read_saved(path)):
            return f"its last checkpoint, {path}, is missing or damaged"
        if problem := saved.missing_file():
            return f"in {path}, {problem}"
    except PermissionError:  # A colleague may be allowed to see the status and not the weights.
        pass
    return None


def _progress(run: RunFolder, status: dict[str, Any]) -> dict[str, Any]:
    lines = [line for line in itertools.islice(run.read_latest_metrics(), _LATEST_LINES) if "loss" in line][::-1]
    last = lines[-1] if lines else {}
    rates = [line["tokens_per_second"] for line in lines if "tokens_per_second" in line][-_RATES_FOR_MEDIAN:]
    step, steps = last.get("step", status.get("step", 0)), status.get("steps")
    rate, seconds_left = sorted(rates)[len(rates) // 2] if rates else None, None
    if rate and steps:
        tokens_in_step = last["tokens"] - lines[-2]["tokens"] if len(lines) > 1 else last["tokens"] / step
        seconds_left = max(steps - step, 0) * tokens_in_step / rate
    return {
        "step": step,
        "steps": steps,
        "loss": last.get("loss"),
        "tokens_per_second": rate,
        "seconds_left": seconds_left,
        "memory_gib": next((line["memory_gib"] for line in reversed(lines) if "memory_gib" in line), None),
    }


def in_lines(facts: dict[str, Any]) -> list[str]:
    name = facts["path"] if facts["command"] == "train" else f"{facts['command']} ({facts['path']})"
    lines = [f"{name}: {facts['state']}"]
    if facts.get("steps"):
        parts = [f"step {facts['step']:,} of {facts['steps']:,}"]
        if facts["loss"] is not None:
            parts.append(f"loss {facts['loss']:.4f}")
        if facts["tokens_per_second"]:
            parts.append(f"{facts['tokens_per_second']:,.0f} tokens/s")
        if facts["seconds_left"]:
            parts.append(f"{in_words(facts['seconds_left'])} of training left")
        lines.append(f"  {', '.join(parts)}")
    if gpus := facts.get("gpus"):
        lines.append(
            f"  {gpus['count']} GPU(s): {gpus['utilisation']:.0f}% busy (the least {gpus['least_utilisation']:.0f}%), "
            f"up to {gpus['memory_gib']:.1f} of {gpus['total_memory_gib']:.0f} GiB"
        )
    elif facts["state"] == "running" and facts.get("memory_gib"):
        lines.append(f"  {facts['memory_gib']:.1f} GiB at the peak on the fullest rank; no figures from nvidia-smi")
    shown = [job for job in facts["jobs"] if job["why_waiting"] is None] or facts["jobs"][:1]
    for job in shown:
        if job["why_waiting"]:
            start = f"; Slurm expects it to start at {job['start']}" if job["start"] else ""
            lines.append(f"  job {job['id']} waits: {job['why_waiting']}{start}")
        else:
            left = "" if job["seconds_left"] is None else f", {in_words(job['seconds_left'])} to its time limit"
            lines.append(f"  job {job['id']} is {job['state'].lower()} on {job['nodes']} node(s){left}")
    if behind := len(facts["jobs"]) - len(shown):
        lines.append(f"  {behind} more job(s) queued")
    faults = dict.fromkeys(str(Fault(**fault)) for fault in facts["node_faults"])
    lines += [f"  {fault}" for fault in faults if fault not in (facts["message"] or "")]
    return lines + ([f"  {facts['message']}"] if facts["message"] else [])
