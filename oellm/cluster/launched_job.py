"""A job as the launchers read it: the file, then `cluster_paths.toml`, then the user's own flags."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from oellm import console
from oellm.config.cluster_paths import ClusterPaths
from oellm.config.job import Job
from oellm.config.load import COMMAND_LINE, job_from_arguments
from oellm.config.overrides import as_flags, split_arguments
from oellm.places import RECIPES, workspace


def _named_in_environment() -> str:
    name = os.environ["CONFIG"]
    folders = (Path(), workspace(), workspace() / "user/configs", RECIPES)
    return next((str(folder / name) for folder in folders if (folder / name).is_file()), name)


def with_job_file(arguments: Sequence[str]) -> list[str]:
    """Where the arguments name no job file, `CONFIG` does."""
    has_file = split_arguments(arguments)[0]
    return list(arguments) if has_file or not os.environ.get("CONFIG") else [_named_in_environment(), *arguments]


def place_run(job: Job, paths: ClusterPaths) -> None:
    """The run goes into the cluster's `output_dir`, and so the run that it branches from is looked for there."""
    job["job.dump_folder"] = in_output_dir(job["job.dump_folder"], paths)
    if parent := job["checkpoint.initial_load_path"]:
        job["checkpoint.initial_load_path"] = here_or_in_output_dir(parent, paths)


def in_output_dir(name: str, paths: ClusterPaths) -> str:
    """A name that starts with `/` or `./` stays as it is."""
    output = paths.path("cluster", "output_dir")
    return str(output / name) if output and name and not name.startswith(("/", "./", "../", "~")) else name


def here_or_in_output_dir(name: str, paths: ClusterPaths) -> str:
    there = in_output_dir(name, paths)
    return there if not os.path.lexists(name) and os.path.lexists(there) else name


def load_launched_job(
    arguments: Sequence[str], paths: ClusterPaths, dataset: str | None = None, quiet: bool = False
) -> Job:
    """`dataset`, else `DATASET`, names a table of `paths`, and so does `TOKENIZER`."""
    arguments = with_job_file(arguments)
    dataset, tokenizer = dataset or os.environ.get("DATASET"), os.environ.get("TOKENIZER")
    if dataset and not tokenizer:
        tokenizer = _tokenizer_of(dataset, paths)
    looked_up = {"model.tokenizer_path": paths.tokenizer(tokenizer)} if tokenizer else {}
    validation = None
    if dataset and tokenizer:
        looked_up |= paths.dataset(dataset, tokenizer)
        validation = paths.validation(dataset, tokenizer)
    if split_arguments(arguments)[1].keys() & {"data.chunks_dir", "data.data_prefix"}:
        looked_up = {key: value for key, value in looked_up.items() if not key.startswith("data.")}
    job = job_from_arguments([*as_flags(looked_up), *arguments])
    # These are set only for a job that uses them, and never over the user's own flag.
    for key, is_used, path in (
        ("validation.data_prefix", job["validation.enable"] and job["validation.data_source"] == "offline", validation),
        ("benchmarks.folder", job["benchmarks.enable"] and job["benchmarks.tasks"], paths.benchmarks(tokenizer)),
    ):
        if is_used and path and job.origins.get(key) != COMMAND_LINE:
            job[key], looked_up[key] = job.keys[key].convert(str(path)), str(path)
    if looked_up and not quiet:
        settings = ", ".join(f"{key} = {value}" for key, value in looked_up.items() if value != "")
        console.note(f"From {paths.file}: {settings}")
    place_run(job, paths)
    return job


def _tokenizer_of(dataset: str, paths: ClusterPaths) -> str:
    """The one that the dataset was made with, else Titan-OELLM's default."""
    made_with = [name[len(dataset) + 1 :] for name in paths.names("dataset") if name.startswith(f"{dataset}.")]
    return made_with[0] if len(made_with) == 1 else "neox"
