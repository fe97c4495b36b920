"""The arguments of Titan-OELLM's `submit_job.sh`, translated for `oellm submit`."""

from __future__ import annotations

import os
from pathlib import Path

import click

from oellm.cli import submit
from oellm.cluster.profile import LOCAL, load_profile
from oellm.config.cluster_paths import read_cluster_paths


@click.command("submit_job", add_help_option=False, context_settings={"ignore_unknown_options": True})
@click.argument("words", nargs=-1, type=click.UNPROCESSED)
@click.pass_context
def command(context: click.Context, words: tuple[str, ...]) -> None:
    """Usage: [VARIABLE=value ...] bash submit_job.sh [--dry-run] [SBATCH OPTION ...] [-- --section.key=value ...]
           [VARIABLE=value ...] bash submit_job.sh --local [--dry-run] [--section.key=value ...]

      CONFIG     The job file. A bare name is looked for in user/configs/ too.
      CLUSTER    The profile. Default: that of a slurm/NAME.sh among the arguments, else this machine's.
      DATASET    A dataset of user/cluster_paths.toml, which takes the place of the job's own.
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
    named = os.environ.get("CLUSTER") or (Path(scripts[0]).stem if scripts else LOCAL if is_local else None)
    cluster = os.environ["CLUSTER"] = named or load_profile().name
    # Titan-OELLM's defaults, where the user has what they name.
    paths = read_cluster_paths(load_profile(cluster).name)
    dataset, tokenizer = "test_dataset" if is_local else "slimpajama_627b", os.environ.get("TOKENIZER", "neox")
    if f"dataset.{dataset}.{tokenizer}" in paths.tables:
        os.environ.setdefault("DATASET", dataset)
    if is_local and (paths.file.parent / "configs/debug.toml").exists():
        os.environ.setdefault("CONFIG", str(paths.file.parent / "configs/debug.toml"))
    # `submit` tells a job key from an option of sbatch by its dot, so it needs no `--`.
    with submit.command.make_context("submit_job.sh", [w for w in words if w != "--" and w not in scripts]) as inner:
        submit.command.invoke(inner)
