from __future__ import annotations

import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import click

from oellm import console
from oellm.cli import cluster_options
from oellm.cli.options import COUNT, json_option, print_json
from oellm.cluster.launch_setup import Setup
from oellm.cluster.launched_job import load_launched_job
from oellm.cluster.profile import CONTINUATIONS
from oellm.cluster.run_here import container_command, for_this_machine, run_in_foreground
from oellm.cluster.sbatch_options import Options
from oellm.cluster.script import quote
from oellm.cluster.submission import DEFAULT_TRIES
from oellm.cluster.submit import Survival, submit_training
from oellm.cluster.submit_command import QUEUEABLE, paths_in, submit_command
from oellm.config.job import Job
from oellm.errors import UserError


@click.command("submit", cls=cluster_options.TakesSbatchOptions)
@click.argument("words", nargs=-1, type=click.UNPROCESSED, metavar="CONFIG [--section.key=value ...]")
@cluster_options.allocation_options
@click.option("--nproc", type=COUNT, help="Ranks on each node. Default: one for each GPU.")
@click.option("--dataset", help="A dataset of cluster_paths.toml. Default: DATASET.")
@click.option("--continue-by", type=click.Choice(CONTINUATIONS), help="After a time limit or a failure.")
@click.option("--chain", type=COUNT, help="Jobs in a chain. Default: 10, or as many as the site allows.")
@click.option("--max-tries", type=COUNT, help=f"Allocations in a row without progress. Default: {DEFAULT_TRIES}.")
@click.option("--mail-user", help="Where Slurm sends mail.")
@click.option("--mail-type", help="When. Default with --mail-user: END,FAIL.")
@click.option("--shards", type=COUNT, help="For tokenize: the jobs of its array.")
@json_option
def command(words: tuple[str, ...], as_json: bool, **flags: Any) -> None:
    """Check a job, freeze its settings, and queue it. It continues by itself until it is finished.

    Other options go to sbatch. In place of CONFIG, `tokenize`, `benchmarks`, `data`, `doctor`, `export`,
    `generate` or `reproduce` queues that command, with the arguments that follow it.

    \b
    Examples:
      oellm submit job.toml --nodes 4 --time 12:00:00 --optimizer.lr=1e-3
      oellm submit --shards 8 tokenize corpus/ --tokenizer tokenizer/ --output tokens
    """
    arguments, passed_on = _sort_words(list(words))
    if flags["mail_user"] or flags["mail_type"]:
        passed_on["--mail-type"] = flags["mail_type"] or "END,FAIL"
        passed_on |= {"--mail-user": flags["mail_user"]} if flags["mail_user"] else {}
    if flags["local"]:
        cluster_options.refuse_with_local(flags, passed_on)
        flags["cluster"] = flags["cluster"] or os.environ.get("CLUSTER") or "local"
    setup = cluster_options.setup_from(flags)
    is_training = not arguments or arguments[0] not in QUEUEABLE
    job = load_launched_job(arguments, setup.paths, flags["dataset"]) if is_training else None
    for name in ("shards",) if is_training else ("dataset", "continue_by", "chain", "max_tries"):
        if flags[name]:
            what = "training" if is_training else arguments[0]
            raise UserError(f"--{name.replace('_', '-')} has no meaning for {what}. Leave it out.")
    if flags["nproc"] and not is_training:
        arguments.append(f"--nproc={flags['nproc']}")
    if arguments[:1] == ["benchmarks"]:
        arguments = _with_benchmarks_folder(arguments, setup)
    if flags["local"]:
        sys.exit(_run_locally(job, arguments, setup, flags))
    if job is None and flags["gpus_per_node"] is None and arguments[0] != "doctor":
        partition = setup.profile.partition(flags["partition"])
        flags["gpus_per_node"] = 1 if partition.shared and partition.gpus_per_node else None
    resources = cluster_options.resources_from(flags, setup, passed_on)
    if job is None:
        result = submit_command(arguments, setup, resources, flags["shards"], flags["dry_run"])
    else:
        survival = Survival(flags["continue_by"], flags["chain"], flags["max_tries"] or DEFAULT_TRIES)
        result = submit_training(job, setup, resources, survival, flags["nproc"], flags["dry_run"])
    _report(result, as_json)


def _sort_words(words: list[str]) -> tuple[list[str], Options]:
    """The job's or the command's own arguments, and the options for sbatch. A job key has a dot."""
    arguments: list[str] = []
    passed_on: Options = {}
    while words:
        if not arguments and words[0] in QUEUEABLE:
            return words, passed_on
        if words[0].startswith("-") and "." not in words[0].partition("=")[0] and not words[0][1:].isdigit():
            passed_on.update([cluster_options.take_sbatch_option(words)])
        elif (word := words.pop(0)) != "train" or arguments:
            arguments.append(word)
    return arguments, passed_on


def _with_benchmarks_folder(arguments: list[str], setup: Setup) -> list[str]:
    """The cluster's folder comes first, so that the user's own beats it."""
    folder = setup.paths.benchmarks(os.environ.get("TOKENIZER"))
    flag = "--output" if arguments[1:2] == ["prepare"] else "--folder"
    return [*arguments[:2], f"{flag}={folder}", *arguments[2:]] if folder and len(arguments) > 1 else arguments


def _run_locally(job: Job | None, arguments: list[str], setup: Setup, flags: dict[str, Any]) -> int:
    with tempfile.TemporaryDirectory(prefix="oellm-") as name:
        scratch = Path(name)
        needed = [scratch, *(job.paths() if job else paths_in(arguments[1:]))]
        if job:
            for warning in job.warnings:
                console.warn(warning)
            frozen = scratch / job.path.name
            frozen.write_text(job.to_toml(), encoding="utf-8")
            processes = flags["nproc"] or os.environ.get("NPROC")
            arguments = ["train", str(frozen), *([f"--nproc={processes}"] if processes else [])]
        if flags["dry_run"]:
            click.echo(container_command(setup.container(needed, None), arguments)[-1])
            return 0
        return run_in_foreground(container_command(for_this_machine(setup.container(needed, scratch)), arguments))


def _report(result: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print_json(result)
    elif "script" in result:
        click.echo(result["script"], nl=False)
    elif jobs := result["jobs"]:
        more = f", and {len(jobs) - 1} more to continue it" if len(jobs) > 1 else ""
        click.echo(f"Submitted batch job {jobs[0]}{more}.")
        target = quote(result.get("run", jobs[0]))
        console.note(f"Follow it with `oellm status {target}` and `oellm logs -f {target}`.")
