"""How a run is doing, from its folder and from Slurm. Either is enough for the part that it knows."""

from __future__ import annotations

import contextlib
import json
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from oellm.cluster.durations import in_words
from oellm.cluster.slurm import QueuedJob
from oellm.cluster.submission import job_of
from oellm.cluster.targets import Target, is_training_here
from oellm.run.folder import RunFolder
from oellm.run.gpu_use import read_gpu_use

_TAIL_BYTES = 1 << 16
_RATES_FOR_MEDIAN = 9
_ENDED_AS_ASKED = ("finished", "stopped", "cancelled")


def describe(target: Target, queue: list[QueuedJob] | None) -> dict[str, Any]:
    """`queue` holds the user's jobs, and is None where Slurm could not be asked."""
    jobs = [job for job in queue or [] if job.id in target.jobs]
    status = target.run.read_status() if target.run else {}
    latest, record = (target.submissions[-1], target.records[-1]) if target.submissions else (None, {})
    is_by_hand = target.is_by_hand(status)
    outcome = latest.outcome() if latest else None
    if (
        latest
        and status.get("updated", "") > record["created"]
        and job_of(status.get("allocation", "")) not in record["jobs"]
    ):
        outcome = None  # Another job has trained here since.
    state, message = status.get("state", "ended"), status.get("error", {}).get("message")
    if any(job.state in ("RUNNING", "CONFIGURING") for job in jobs):
        state, message = "running", None
    elif any(job.state == "PENDING" for job in jobs):
        state = "waiting"
    elif outcome:
        state = outcome["outcome"] if outcome["outcome"] in _ENDED_AS_ASKED else "failed"
        message = " ".join(filter(None, (outcome["message"], message))) if state == "failed" else None
    elif state == "running" and target.run and not is_training_here(target.run):
        is_unknown = queue is None and not is_by_hand
        is_recent = time.time() - target.run.status.stat().st_mtime < 120
        if not is_unknown and not (is_by_hand and is_recent and not status["allocation"].startswith("local")):
            state, message = "interrupted", "It was killed without a word. The same command resumes it."
    elif state == "stopped" and status.get("reason") != "user":
        message = f"Stopped ({status.get('reason')}), and no job is queued. Submit it again to continue."
    elif not status and queue is None:
        state = "unknown"
    facts = {
        "path": str(target.path),
        "command": record.get("command", "train"),
        "state": state,
        "message": message,
        "jobs": [{**asdict(job), "why_waiting": job.why_waiting if job.state == "PENDING" else None} for job in jobs],
        "allocations": len(latest.tries()) if latest else None,
    }
    if target.run:
        facts |= _progress(target.run, status)
        facts["gpus"] = read_gpu_use(target.run) if state == "running" else None
    return facts


def _progress(run: RunFolder, status: dict[str, Any]) -> dict[str, Any]:
    lines = [line for line in _last_records(run.metrics) if "loss" in line]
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


def _last_records(path: Path) -> list[dict[str, Any]]:
    """A long run's file has millions of lines. Those that the cut or a kill broke are left out."""
    records = []
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _TAIL_BYTES))
        for line in file:
            with contextlib.suppress(ValueError):
                records.append(json.loads(line))
    return [record for record in records if isinstance(record, dict)]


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
    shown = [job for job in facts["jobs"] if job["state"] != "PENDING"] or facts["jobs"][:1]
    for job in shown:
        if job["why_waiting"]:
            start = f"; Slurm expects it to start at {job['start']}" if job["start"] else ""
            lines.append(f"  job {job['id']} waits: {job['why_waiting']}{start}")
        else:
            left = "" if job["seconds_left"] is None else f", {in_words(job['seconds_left'])} to its time limit"
            lines.append(f"  job {job['id']} is {job['state'].lower()} on {job['nodes']} node(s){left}")
    if behind := len(facts["jobs"]) - len(shown):
        lines.append(f"  {behind} more job(s) queued")
    return lines + ([f"  {facts['message']}"] if facts["message"] else [])
