"""A command that `submit` queues in place of a job: checked by its own parser, and given the cluster's paths."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import click

from oellm import console
from oellm.cli import load_command
from oellm.cli.benchmarks import chosen_tasks
from oellm.cluster.container.launch_setup import Setup
from oellm.cluster.sites.profile import Profile
from oellm.cluster.sites.storage import require_shared, storage_warnings
from oellm.cluster.submitting.fetching import fetch_for_job, is_download
from oellm.cluster.submitting.launched_job import here_or_in_output_dir, load_launched_job
from oellm.cluster.submitting.preflight import plan_as_far_as_seen
from oellm.config.cluster_paths import ClusterPaths
from oellm.config.job import Job
from oellm.config.load import job_from_arguments, load_job
from oellm.config.overrides import as_flags
from oellm.data.store.walk import matches, walk
from oellm.data.tokenizer.tokenizer import find_tokenizer
from oellm.errors import UserError
from oellm.hub.cache import is_hub_name
from oellm.run.folder import RunFolder
from oellm.weights.stored import find_model

QUEUEABLE = ("tokenize", "benchmarks", "data", "doctor", "export", "generate", "reproduce", "tune", "gpu-check")
USE_ALL_GPUS = ("doctor", "tune", "gpu-check")
USE_NO_GPU = ("tokenize", "data", "export")
_TAKE_A_RUN = ("run", "export", "generate", "reproduce")
_NAME_NO_RUN = ("--output", "--items", "--prompt", "--tasks")


def prepare(arguments: Sequence[str], setup: Setup, submitted: dict[str, Any]) -> tuple[list[str], list[Path]]:
    """The arguments to run, and what the container must see. What they take from the hub is fetched now.

    `submitted` has the flags of `submit`. A download that no job could make is turned into a `--local` one there.
    """
    arguments = _with_cluster_paths(arguments, setup.paths)
    name, flags, needed = arguments[0], _parse(arguments), _paths_in(arguments[1:])
    own = flags.get("arguments", ())
    if name == "tokenize" and not submitted["local"]:
        needed += _prepare_tokenize(flags, setup, submitted["dry_run"])
    if is_download(arguments):
        _place_download(setup.profile, submitted)
    elif not submitted["local"] and not submitted["dry_run"]:
        needed += _fetch_inputs(arguments, flags, setup.profile)
    if name == "reproduce" and own and (config := RunFolder(own[0]).config).is_file():
        trained = load_job(config)
        if not submitted["dry_run"]:
            fetch_for_job(trained, setup.profile)
        needed += trained.paths()
    if name == "tune" or (name in ("doctor", "data") and any(word.lower().endswith(".toml") for word in own)):
        # What the tables change travels as flags, so that it holds whatever the node makes of them.
        plain, launched = job_from_arguments(own), load_launched_job(own, setup.paths, submitted["dataset"])
        arguments += as_flags({key: value for key, value in launched.values.items() if value != plain[key]})
        if not submitted["dry_run"] and name != "doctor":
            fetch_for_job(launched, setup.profile)
        needed += [launched.path.absolute(), *launched.paths()]
        if submitted["dry_run"] and name == "tune":
            _check_trials(launched)
    elif submitted["dataset"]:
        raise UserError(f"--dataset has no meaning for {name} without a job file. Leave it out.")
    return arguments, needed


def _check_trials(job: Job) -> None:
    """They run in folders of their own, whatever has become of the job's."""
    with tempfile.TemporaryDirectory() as folder:
        job["job.dump_folder"] = folder
        plan_as_far_as_seen(job, None)


def _place_download(profile: Profile, submitted: dict[str, Any]) -> None:
    if not profile.login_network and not profile.job_network:
        raise UserError(f"{profile.name} has no internet. Run `oellm gather` on a machine that has (docs/offline.md).")
    if not profile.job_network and not submitted["local"]:
        console.note(f"Jobs on {profile.name} have no network, so this runs here, in the image.")
        submitted["local"] = True


def _fetch_inputs(arguments: list[str], flags: dict[str, Any], profile: Profile) -> list[Path]:
    """The model and the tokenizer that a command names. Benchmarks that are not there are refused."""
    needed = []
    if arguments[:2] == ["benchmarks", "run"]:
        with _unless_still_to_be_written():
            needed += [task.path.absolute() for task in chosen_tasks(flags)]
    if "name" in flags and not os.path.lexists(flags["name"]):
        with _unless_still_to_be_written():
            needed.append(find_model(flags["name"], download=profile.login_network).path)
    if flags.get("tokenizer_name"):
        needed.append(find_tokenizer(flags["tokenizer_name"], download=profile.login_network).file)
    elif "name" in flags:
        with contextlib.suppress(UserError):  # A run may have no checkpoint yet.
            if is_hub_name(tokenizer := find_model(flags["name"], flags["step"], download=False).tokenizer_name):
                needed.append(find_tokenizer(tokenizer, download=profile.login_network).file)
    return needed


@contextlib.contextmanager
def _unless_still_to_be_written() -> Iterator[None]:
    """What is missing is refused, unless this job waits for another."""
    try:
        yield
    except UserError as error:
        if not any(word.startswith("--dependency") for word in click.get_current_context().params["words"]):
            raise
        console.warn(f"{error} The job that this one waits for may still write it.")


def _parse(arguments: list[str]) -> dict[str, Any]:
    """A slip then costs no wait in the queue."""
    name, *words = arguments
    command = load_command(name)
    if isinstance(command, click.Group):
        _, inner, rest = command.resolve_command(click.Context(command, info_name=f"oellm {name}"), words or [""])
        assert inner  # Otherwise click has refused the name.
        command, name, words = inner, f"{name} {words[0]}", rest
    return command.make_context(f"oellm {name}", words).params


def _paths_in(arguments: Sequence[str]) -> list[Path]:
    """What the words name on this machine, and the output that they ask for."""
    paths = []
    for before, word in zip(["", *arguments], arguments):
        flag, _, value = word.partition("=") if word.startswith("--") else (before, "", word)
        name = os.path.expanduser(value)
        if name and (flag == "--output" or os.path.lexists(name) or os.path.exists(f"{name}.idx")):
            paths.append(Path(name))
        elif name:
            paths += [*matches(name), *matches(f"{name}.idx")]
    return [path.absolute() for path in paths]


def _with_cluster_paths(arguments: Sequence[str], paths: ClusterPaths) -> list[str]:
    """Finds a run in the `output_dir`. The cluster's folder of benchmarks comes first, so that the user's beats it."""
    place = 2 if arguments[0] in ("benchmarks", "data") else 1  # After a subcommand.
    command, own = list(arguments[:place]), list(arguments[place:])
    for number, word in enumerate(own if command[-1] in _TAKE_A_RUN else []):
        is_value = number > 0 and own[number - 1] in _NAME_NO_RUN
        if not is_value and not word.startswith("-"):
            own[number] = here_or_in_output_dir(word, paths)
    if command[0] == "benchmarks" and command[1:] and (folder := paths.benchmarks(None)):
        command.append(f"{'--output' if command[1] == 'prepare' else '--folder'}={folder}")
    return command + own


def _prepare_tokenize(flags: dict[str, Any], setup: Setup, dry_run: bool) -> list[Path]:
    """Checks the inputs and the output, and gives the folders that the inputs lead to."""
    if flags["shard"] != "0/1":
        raise UserError("Give --shards N, and each job of the array gets its own --shard.")
    output = flags["output"].expanduser().absolute()
    require_shared(setup.profile, output, dry_run)
    for warning in storage_warnings(setup.profile, output, []):
        console.warn(warning)
    missing = [name for name in flags["names"] if not _paths_in([name])]
    if dry_run:
        for name in missing:
            console.warn(f"{name} is not on this machine.")
        return []
    if missing:
        raise UserError(
            f"{missing[0]} does not exist, and matches no file. "
            "Fetch a Hugging Face dataset first, with `hf download --repo-type dataset NAME --local-dir DIR`."
        )
    return [folder for path in _paths_in(flags["names"]) if path.is_dir() for folder, _ in walk(path)]
