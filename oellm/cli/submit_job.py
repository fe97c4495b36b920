"""The arguments of Titan-OELLM's `submit_job.sh`, translated for `oellm submit`."""

from __future__ import annotations

import os
from pathlib import Path

import click

from oellm import console
from oellm.cli import load_command, submit
from oellm.cli.cluster_options import sort_words
from oellm.cli.queued import QUEUEABLE
from oellm.cluster.sites.profile import load_profile
from oellm.config.cluster_paths import ClusterPaths, read_cluster_paths
from oellm.config.load import job_from_arguments
from oellm.config.overrides import split_arguments
from oellm.data.store.sample import write_sample
from oellm.places import ASSETS, RECIPES, user_folder, workspace
from oellm.versions import image_record

# Titan-OELLM's defaults, with --local and without.
_DEBUG_JOB = "debug.toml"
_CLUSTER_JOB = "qwen3_custom.toml"
_TEST_DATASET = "test_dataset"
_CLUSTER_DATASET = "slimpajama_627b"
_TOKENIZER = "neox"
_EXAMPLES = ASSETS / "user/example"
_SAMPLE_FOLDER = "outputs/sample"
_NAME_DATA = ("model.tokenizer_path", "data.data_prefix", "data.chunks_dir", "data.sources")


@click.command("submit_job", add_help_option=False, context_settings={"ignore_unknown_options": True})
@click.argument("words", nargs=-1, type=click.UNPROCESSED)
@click.pass_context
def command(context: click.Context, words: tuple[str, ...]) -> None:
    """Usage: [VARIABLE=value ...] bash submit_job.sh [--dry-run] [SBATCH OPTION ...] [-- --section.key=value ...]
           [VARIABLE=value ...] bash submit_job.sh --local [--dry-run] [--section.key=value ...]

      CONFIG     The job file. A bare name is looked for in user/configs/ too.
                 Default: qwen3_custom.toml, and with --local user/configs/debug.toml or its template.
      CLUSTER    The profile. Default: that of a slurm/NAME.sh among the arguments, else this machine's.
      DATASET    A dataset of user/cluster_paths.toml, which takes the place of the job's own.
                 With --local, a job that gets no data from either trains on a small sample.
      TOKENIZER  A tokenizer of that file.
      NPROC      Ranks, with --local.
      CONTAINER  The image.

    This runs `oellm submit`, and takes its options too.
    """
    if {"-h", "--help"} & set(words):
        click.echo(context.command.help)
        return
    is_local = "--local" in words
    scripts = [word for word in words if word.endswith(".sh") and not word.startswith("-")]
    if not os.environ.get("CLUSTER"):
        os.environ["CLUSTER"] = Path(scripts[0]).stem if scripts else load_profile().name
    paths = read_cluster_paths(load_profile(os.environ["CLUSTER"]).name)
    # `submit` tells a job key from an option of sbatch by its dot, so it needs no `--`.
    arguments = [word for word in words if word != "--" and word not in scripts]
    if not set(arguments) & set(QUEUEABLE):
        # These come first, so that the user's own flags beat them.
        arguments = [*_from_variables(arguments, paths, is_local), *arguments]
    chosen: click.Command = submit.command
    if is_local and image_record():  # submit_job.sh could not install oellm, and has started the image itself.
        chosen = load_command("train")
        arguments = [word for word in arguments if word != "--local"]
    with chosen.make_context("submit_job.sh", arguments) as inner:
        chosen.invoke(inner)


def _from_variables(arguments: list[str], paths: ClusterPaths, is_local: bool) -> list[str]:
    """The arguments that CONFIG, DATASET, TOKENIZER and NPROC stand for, or their defaults in Titan-OELLM."""
    with submit.command.make_context("submit_job.sh", list(arguments)) as context:
        job_arguments, _ = sort_words(context.params["words"], context.params)
    job_file = [] if split_arguments(job_arguments)[0] else [_job_file(is_local)]
    flags = [] if context.params["dataset"] else _data_flags([*job_file, *job_arguments], paths, is_local)
    if is_local and (ranks := os.environ.get("NPROC")):
        flags.append(f"--nproc={ranks}")
    return [*flags, *job_file]


def _job_file(is_local: bool) -> str:
    configs = user_folder() / "configs"
    chosen = os.environ.get("CONFIG")
    default = str(configs / _DEBUG_JOB) if is_local else _CLUSTER_JOB
    name = chosen or default
    places = [folder / name for folder in (Path(), workspace(), configs, RECIPES, _EXAMPLES)]
    for place in places:
        if place.is_file():
            if not chosen:
                console.note(f"CONFIG is not set, so the job is {place}.")
            return str(place)
    if configs / _DEBUG_JOB in places:
        console.note(f"There is no {configs / _DEBUG_JOB}, so its template serves.")
        return str(_EXAMPLES / "config.toml.example")
    return name


def _data_flags(job_arguments: list[str], paths: ClusterPaths, is_local: bool) -> list[str]:
    dataset = os.environ.get("DATASET")
    tokenizer = os.environ.get("TOKENIZER")
    default_dataset = _TEST_DATASET if is_local else _CLUSTER_DATASET
    table = f"{dataset or default_dataset}.{tokenizer or _TOKENIZER}"
    if table in paths.names("dataset"):
        return [f"--dataset={table}"]
    has_own_test = any(name.startswith(f"{_TEST_DATASET}.") for name in paths.names("dataset"))
    if table == f"{_TEST_DATASET}.{_TOKENIZER}" and not has_own_test and _names_no_data(job_arguments):
        sample = write_sample(workspace() / _SAMPLE_FOLDER)
        console.note(
            f'Neither the job nor a table ["dataset.{table}.{paths.cluster}"] names any data. '
            "It gets a sample: Python's own sources, with one token for each byte."
        )
        return [f"--model.tokenizer_path={sample.tokenizer}", f"--data.data_prefix={sample.tokens}"]
    if dataset:
        return [f"--dataset={table if tokenizer else dataset}"]
    if tokenizer:
        return [f"--model.tokenizer_path={paths.tokenizer(tokenizer)}"]
    return []


def _names_no_data(job_arguments: list[str]) -> bool:
    job = job_from_arguments(job_arguments)
    return not any(job[key] for key in _NAME_DATA)
