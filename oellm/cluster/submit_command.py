"""Queue a command other than `train`: tokenize (as an array), benchmarks, doctor and their like."""

from __future__ import annotations

import glob
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from oellm import console
from oellm.cluster.launch_setup import Setup
from oellm.cluster.launched_job import here_or_in_output_dir
from oellm.cluster.queueing import draft, enqueue, log_pattern, new_record
from oellm.cluster.resources import Resources
from oellm.cluster.script import command_script, words
from oellm.cluster.storage import require_reachable, storage_warnings
from oellm.cluster.submission import Submission
from oellm.config.cluster_paths import ClusterPaths
from oellm.config.load import load_job
from oellm.data.tokenizer import find_tokenizer
from oellm.errors import UserError

QUEUEABLE = ("tokenize", "benchmarks", "data", "doctor", "export", "generate", "reproduce", "tune", "gpu-check")
USE_ALL_GPUS = ("doctor", "tune", "gpu-check")
_SPAN_NODES = ("doctor", "tune")  # These also take a job file.
_TAKE_A_RUN = ("run", "export", "generate", "reproduce")
_NAME_NO_RUN = ("--output", "--items", "--prompt", "--tasks")


def paths_in(arguments: Sequence[str]) -> list[Path]:
    """What the words name on this machine, and the output that they ask for."""
    paths = []
    for before, word in zip(["", *arguments], arguments):
        flag, _, value = word.partition("=") if word.startswith("--") else (before, "", word)
        name = os.path.expanduser(value)
        if name and (flag == "--output" or os.path.lexists(name) or os.path.exists(f"{name}.idx")):
            paths.append(Path(name))
        elif name:
            paths += map(Path, glob.glob(name, recursive=True))
    return [path.absolute() for path in paths]


def with_cluster_paths(arguments: Sequence[str], paths: ClusterPaths) -> list[str]:
    """Finds a run in the `output_dir`. The cluster's folder of benchmarks comes first, so that the user's beats it."""
    place = 2 if arguments[0] in ("benchmarks", "data") else 1  # After a subcommand.
    command, own = list(arguments[:place]), list(arguments[place:])
    for number, word in enumerate(own if command[-1] in _TAKE_A_RUN else []):
        is_value = number > 0 and own[number - 1] in _NAME_NO_RUN
        if not is_value and not word.startswith("-"):
            own[number] = here_or_in_output_dir(word, paths)
    if command[0] == "benchmarks" and command[1:] and (folder := paths.benchmarks(os.environ.get("TOKENIZER"))):
        command.append(f"{'--output' if command[1] == 'prepare' else '--folder'}={folder}")
    return command + own


def submit_command(
    arguments: Sequence[str], setup: Setup, resources: Resources, shards: int | None, dry_run: bool
) -> dict[str, Any]:
    name, needed = arguments[0], paths_in(arguments[1:])
    if shards and name != "tokenize":
        raise UserError("--shards splits tokenize only.")
    if resources.nodes > 1 and name not in _SPAN_NODES:
        remedy = " --shards N spreads it over N nodes." if name == "tokenize" else ""
        raise UserError(f"{name} runs on one node, and --nodes is {resources.nodes}.{remedy}")
    if shards and resources.max_jobs and shards > resources.max_jobs:
        raise UserError(
            f"--shards is {shards}, and {setup.profile.name} lets you queue {resources.max_jobs} jobs here."
        )
    if name in _SPAN_NODES and (files := [word for word in arguments if word.lower().endswith(".toml")]):
        needed += load_job(files[0]).paths()
    if name == "tokenize":
        arguments, more = _prepare_tokenize(arguments, setup, dry_run)
        needed += more
    require_reachable(setup.profile, [*needed, setup.image.path, Path.cwd()])

    submission = Submission.named_now(setup.paths.path("cluster", "output_dir") or Path("outputs").absolute())
    command, log = words(arguments), log_pattern(submission, "%A_%a.log" if shards else "%j.log")
    options = {"--job-name": name, "--output": log, **resources.options}
    if shards:
        options["--array"] = f"0-{shards - 1}"
        command += f' --shard="$SLURM_ARRAY_TASK_ID/{shards}"'
    console.note(resources.summary(shards or 1))

    def script(scratch: Path | None) -> str:
        container = setup.container(needed, scratch)
        return command_script(["Written by `oellm submit`."], options, container, resources.gpus_per_node, command)

    record = new_record(setup, resources, name)
    result = {**record, "submission": str(submission.path)}
    if dry_run:
        return {**result, "jobs": [], "script": script(None)}
    with draft(submission):
        return {**result, "jobs": enqueue(submission, script(submission.path), options, record)}


def _prepare_tokenize(arguments: Sequence[str], setup: Setup, dry_run: bool) -> tuple[list[str], list[Path]]:
    """Checks the flags and the inputs, and downloads a hub tokenizer: the compute nodes may have no network."""
    from oellm.cli.tokenize import command

    flags = command.make_context("oellm tokenize", list(arguments[1:])).params
    if flags["shard"] != "0/1":
        raise UserError("Give --shards N, and each job of the array gets its own --shard.")
    output = flags["output"].expanduser().absolute()
    for warning in storage_warnings(setup.profile, output, []):
        console.warn(warning)
    missing = [name for name in flags["names"] if not paths_in([name])]
    if dry_run:
        for name in missing:
            console.warn(f"{name} is not on this machine.")
        return list(arguments), []
    if missing:
        raise UserError(
            f"{missing[0]} does not exist, and matches no file. "
            "Fetch a Hugging Face dataset first, with `hf download --repo-type dataset NAME --local-dir DIR`."
        )
    tokenizer = find_tokenizer(flags["tokenizer_name"], download=True)
    folders = [Path(parent) for path in paths_in(flags["names"]) for parent, _, _ in os.walk(path, followlinks=True)]
    return list(arguments), [tokenizer.file, *folders]
