"""Replay steps of a run in a scratch folder, each with the settings that it had, and compare the losses."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from oellm.config.job import Job
from oellm.config.schema import KEYS, key_of
from oellm.errors import UserError, error_of_exit_code
from oellm.planning.degrees import REPLICATE
from oellm.planning.origin.origin import INITIAL_STEP, LOAD_PATH, MODEL_ONLY
from oellm.plugin_loading.trust import require_trusted_optimizer
from oellm.processes import shut_out_working_folder
from oellm.run.allocations import allocation_of_step, differences, read_allocations
from oellm.run.checkpoint_folder import step_folders, step_of
from oellm.run.folder import RunFolder
from oellm.run.layout import read_layout


@dataclass
class Stretch:
    """Consecutive steps with the same settings and hardware, which one launch can replay."""

    last_step: int
    allocations: list[dict[str, Any]]
    settings: dict[str, Any]


def reproduce(
    run: RunFolder,
    from_step: int | None,
    steps: int,
    processes: int | None,
    scratch: Path | None,
    overrides: Sequence[str],
) -> dict[str, Any] | None:
    """What `reproduce --json` prints, and None on every node but the first."""
    allocations = read_allocations(run)
    oldest = _first_step_in(run.read_metrics())
    newest = _first_step_in(run.read_latest_metrics())
    if not allocations or oldest is None or newest is None:
        raise UserError(f"{run.path} holds no trained steps. Name the job.dump_folder of a run.")
    first = oldest if from_step is None else from_step + 1
    if not oldest <= first <= newest:
        raise UserError(f"{run.path} has steps {oldest} to {newest}, so none follows step {from_step}.")
    replayed = range(first, min(first + steps, newest + 1))
    recorded = _losses(run, replayed)
    origin = _origin(run, first, oldest, allocation_of_step(allocations, first))
    stretches = _stretches(run, allocations, replayed, origin)

    layout = read_layout(os.environ)
    with tempfile.TemporaryDirectory(prefix="oellm-replay-", dir=scratch) as private:
        replay = RunFolder(Path(private) / "run")
        if layout.nodes > 1:  # The nodes need one folder, and each must find it without asking the others.
            name = f".replay-{layout.allocation}-{os.environ.get('SLURM_STEP_ID')}"
            replay = RunFolder((scratch or run.path.parent) / name)
        try:
            for stretch in stretches:
                ranks = processes or max(1, stretch.allocations[0]["hardware"]["ranks"] // layout.nodes)
                _train(stretch, replay, Path(private) / "replay.toml", ranks, overrides, stretch is stretches[-1])
            if layout.node_rank > 0:
                return None
            return _compare(recorded, replay, replayed, stretches)
        finally:
            if layout.node_rank == 0:
                shutil.rmtree(replay.path, ignore_errors=True)


def _first_step_in(lines: Iterator[dict[str, Any]]) -> int | None:
    for line in lines:
        if "loss" in line:
            return line["step"]
    return None


def _losses(run: RunFolder, steps: range) -> dict[int, float | None]:
    return {line["step"]: line["loss"] for line in run.read_metrics() if "loss" in line and line["step"] in steps}


def _origin(run: RunFolder, first: int, first_of_run: int, allocation: dict[str, Any] | None) -> dict[str, Any]:
    """The keys that start a replay from the weights before step `first`."""
    if allocation is None:
        raise UserError(f"{run.provenance} does not say how step {first} was trained.")
    saved = {step_of(path): path for path in step_folders(run.checkpoints)}
    if first - 1 in saved:
        return {LOAD_PATH: str(saved[first - 1]), MODEL_ONLY: False}
    if first > first_of_run:
        known = ", ".join(map(str, sorted(saved))) or "none"
        raise UserError(f"{run.path} has no checkpoint of step {first - 1}. It has: {known}.")
    parent = allocation["parent"]
    if not parent:
        return {}
    return {LOAD_PATH: parent["path"], MODEL_ONLY: parent["model_only"], INITIAL_STEP: allocation["cursor"]["step"]}


def _stretches(
    run: RunFolder, allocations: list[dict[str, Any]], steps: range, origin: dict[str, Any]
) -> list[Stretch]:
    stretches: list[Stretch] = []
    for step in steps:
        allocation = allocation_of_step(allocations, step)
        assert allocation
        if not stretches or allocation is not stretches[-1].allocations[-1]:
            settings = {**_settings(run, allocation), **origin}
            if stretches and _continues(stretches[-1], settings, allocation):
                stretches[-1].allocations.append(allocation)
            else:
                stretches.append(Stretch(step, [allocation], settings))
        stretches[-1].last_step = step
    return stretches


def _continues(stretch: Stretch, settings: dict[str, Any], allocation: dict[str, Any]) -> bool:
    before = stretch.allocations[-1]["hardware"]
    now = allocation["hardware"]
    return settings == stretch.settings and now["ranks"] == before["ranks"] and now["threads"] == before["threads"]


def _settings(run: RunFolder, allocation: dict[str, Any]) -> dict[str, Any]:
    """An allocation's settings. The run's own copies stand in for the tokenizer and the plug-in."""
    settings = {key: value for key, value in allocation["settings"].items() if key_of(key).is_replayed}
    # The replay ends sooner than the run, so the length of the schedule must be written out.
    steps = settings.pop("training.steps")
    length = allocation.get("schedule_steps", steps - allocation["schedule_start"])
    settings["lr_scheduler.lr_steps"] = settings["lr_scheduler.lr_steps"] or length
    if run.tokenizer.is_dir():
        settings["model.tokenizer_path"] = str(run.tokenizer)
    if plugin := allocation["plugin"]:
        settings["job.plugin"] = str(run.plugin_copy(plugin["name"], plugin["sha256"]))
    for key in ("optimizer.name", "optimizer.matrices.name"):  # The replay's job file will count as the user's own.
        if "." in (settings.get(key) or ""):
            require_trusted_optimizer(settings[key])
    return {key: value for key, value in settings.items() if value is not None or key in KEYS}


def _train(
    stretch: Stretch, replay: RunFolder, file: Path, ranks: int, overrides: Sequence[str], is_last: bool
) -> None:
    own = {
        "job.dump_folder": str(replay.path),
        "training.steps": stretch.last_step,
        "training.stop_on_divergence": False,  # The replay may end in the middle of a spike.
        "checkpoint.enable": not is_last,
        "checkpoint.keep_latest_k": 1,
        "metrics.enable_tensorboard": False,
        "validation.enable": False,  # Its other keys stay, because they hold documents out.
    }
    recorded_ranks = stretch.allocations[0]["hardware"]["ranks"]
    had_replica_on_each_rank = recorded_ranks > 1 and stretch.settings[REPLICATE] == recorded_ranks
    if had_replica_on_each_rank:  # So does the replay, which may have another number of ranks.
        own[REPLICATE] = ranks * read_layout(os.environ).nodes
    job = Job(file).with_inherited(stretch.settings).with_values(own).as_planned()
    file.write_text(job.to_toml(), encoding="utf-8")
    shut_out_working_folder()
    # The number of threads changes the order of a sum on CPUs.
    variables = {"OMP_NUM_THREADS": str(stretch.allocations[0]["hardware"]["threads"]), **os.environ}
    allocation_file = file.with_name("allocation.json")  # It has the place in the data.
    allocation_file.write_text(json.dumps(stretch.allocations[0]))
    variables["OELLM_REPLAYED_ALLOCATION"] = str(allocation_file)
    command = [sys.executable, "-m", "oellm", "train", str(file), f"--nproc={ranks}", *overrides]
    code = subprocess.run(command, stdout=sys.stderr, env=variables).returncode
    if code or replay.read_status().get("step", 0) < stretch.last_step:
        raise error_of_exit_code(
            code, f"The replay did not reach step {stretch.last_step}. It takes --nproc and overrides as `train` does."
        )


def _compare(
    recorded: dict[int, float | None], replay: RunFolder, steps: range, stretches: list[Stretch]
) -> dict[str, Any]:
    losses = _losses(replay, steps)
    changed: dict[str, list[Any]] = {}
    for stretch, now in zip(stretches, read_allocations(replay)):
        changed |= differences(stretch.settings, {key: now["settings"].get(key) for key in stretch.settings})
        for then in stretch.allocations:
            changed |= differences(_surroundings(then), _surroundings(now))
    differing = [step for step in steps if losses.get(step) != recorded.get(step)]
    gaps = [abs((losses.get(step) or 0) - (recorded.get(step) or 0)) for step in steps]
    first_difference = None
    if differing:
        step = differing[0]
        first_difference = {"step": step, "recorded": recorded.get(step), "replayed": losses.get(step)}
    return {
        "identical": not differing,
        "first_step": steps[0],
        "last_step": steps[-1],
        "first_difference": first_difference,
        "largest_difference": max(gaps),
        "changed": changed,
    }


def _surroundings(allocation: dict[str, Any]) -> dict[str, Any]:
    """All that an allocation recorded, other than its settings, and that could change a loss."""
    found = {
        "image": (allocation["image"] or {}).get("digest"),
        "python": allocation["python"],
        "tokenizer": allocation["tokenizer"]["digest"],
    }
    for name, source in allocation["data"].items():
        found[f"data.{name}"] = source["digest"]
    for part in ("code", "hardware", "packages"):
        found |= {f"{part}.{name}": value for name, value in allocation[part].items() if name != "host"}
    return found
