from __future__ import annotations

import contextlib
import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from oellm import console
from oellm.cli.benchmarks import published_names
from oellm.cli.options import OUTPUT, TAKES_OVERRIDES, dataset_option, json_option, print_json
from oellm.cluster.offline import gather_parts as parts
from oellm.cluster.offline.gather import Gathering, check_copy
from oellm.cluster.sites.profile import load_profile
from oellm.cluster.submitting.fetching import TOKENIZER
from oellm.cluster.submitting.launched_job import load_launched_job, own_paths
from oellm.config.job import Job
from oellm.errors import UserError
from oellm.evaluation.tasks import PUBLISHED
from oellm.hub import gathered
from oellm.hub.cache import HUB_NAME, is_hub_name, keeping_login
from oellm.hub.download import HubError
from oellm.planning.origin.origin import LOAD_PATH

_WHAT_TO_GATHER = ("cluster", "dataset", "image", "tokenizers", "models", "benchmarks")


@click.command("gather", context_settings=TAKES_OVERRIDES)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="[CONFIG [--section.key=value ...]]")
@click.option("--cluster", help="The profile of the cluster that gets the folder. Default: CLUSTER.")
@dataset_option
@click.option("--output", type=OUTPUT, help=f"The folder. Default: {gathered.FOLDER}.")
@click.option("--image", help="Default: the cluster's, which is built if it is missing.")
@click.option("--tokenizer", "tokenizers", multiple=True, help="A further tokenizer, as for `tokenize`.")
@click.option("--model", "models", multiple=True, help="A further model on the hub, as for `benchmarks run`.")
@click.option("--benchmarks", multiple=True, help="Further benchmarks, with commas between, or all.")
@click.option("--python", default="3.9", show_default=True, help="The version of the login node's python3.")
@click.option("--wheels/--no-wheels", default=True, help="Those that install oellm there. Default: with them.")
@click.option("--check", "is_check", is_flag=True, help="Gather nothing: read every byte of a copy, and compare it.")
@json_option
def command(arguments: tuple[str, ...], output: Path | None, is_check: bool, as_json: bool, **flags: Any) -> None:
    """Collect what a job needs into one folder, to be copied to a cluster without internet.

    It holds the image, the tokenizer, first weights from the hub, the benchmarks and oellm's own wheels. There, oellm
    finds it as gathered/ in the current folder. Running this again adds only what is missing.

    \b
    Examples:
      oellm gather job.toml --cluster marenostrum5
      oellm gather --check
    """
    if is_check:
        folder = _folder_to_check(arguments, output, flags)
        files, copied = check_copy(folder), 0
    else:
        folder = (output or Path(gathered.FOLDER)).expanduser().absolute()
        gathering = _gather(arguments, folder, flags)
        files, copied = gathering.files, gathering.copied_bytes
    size = sum(entry["bytes"] for entry in files.values())
    if as_json:
        print_json({"folder": str(folder), "files": sorted(files), "bytes": size, "copied_bytes": copied})
    elif is_check:
        click.echo(f"{folder} is whole: {len(files):,} files, {size / 1e6:,.0f} MB.")
    else:
        new = f"{copied / 1e6:,.1f} MB are new" if copied else "nothing is new"
        click.echo(f"{folder} holds {len(files):,} files, {size / 1e6:,.0f} MB; {new}.")
        _print_next_steps(folder, bool(gathering.under(parts.WHEELS)))


def _folder_to_check(arguments: tuple[str, ...], output: Path | None, flags: dict[str, Any]) -> Path:
    if len(arguments) + bool(output) > 1 or any(flags[name] for name in _WHAT_TO_GATHER):
        raise UserError("--check takes one folder, and nothing to gather.")
    named = output or (Path(arguments[0]) if arguments else None)
    folder = named.expanduser().absolute() if named else gathered.find_folder()
    if not folder or not (folder / gathered.MANIFEST).is_file():
        place = folder or Path(gathered.FOLDER).absolute()
        raise UserError(f"There is no {place / gathered.MANIFEST}. Name the folder, or copy it again.")
    return folder


def _gather(arguments: tuple[str, ...], folder: Path, flags: dict[str, Any]) -> Gathering:
    if not re.fullmatch(r"3\.(9|[1-9][0-9])", flags["python"]):
        raise UserError(f"--python must be a version from 3.9 on, such as 3.11, not {flags['python']}.")
    if flags["dataset"] and not arguments:
        raise UserError("--dataset has no meaning without a job file. Leave it out.")
    if not flags["cluster"] and not os.environ.get("CLUSTER"):
        raise UserError("Give --cluster: the folder is for another machine, whose image it must hold.")
    profile = load_profile(flags["cluster"])
    os.environ.update(keeping_login(own_paths().job_variables()))  # This machine's caches, and not the cluster's.
    job = load_launched_job(arguments, own_paths(profile.name), flags["dataset"]) if arguments else None
    tokenizers, models, benchmarks = _wanted(job, flags)

    gathering = Gathering(folder)
    os.environ[gathered.VARIABLE] = str(folder)  # What it holds already is then not fetched again.
    with gathering.marked_until_finished():
        image = parts.gather_image(gathering, profile, flags["image"])
        for name in models:
            with _if_on_cluster(job, LOAD_PATH, name):
                parts.gather_model(gathering, name)
        for name in tokenizers:
            with _if_on_cluster(job, TOKENIZER, name):
                parts.gather_tokenizer(gathering, name)
        parts.gather_benchmarks(gathering, benchmarks, job["benchmarks.folder"] if job else None, image)
        if flags["wheels"]:
            parts.gather_wheels(gathering, flags["python"], profile.architecture)
    if job:
        _note_own_files(job, tokenizers)
    return gathering


@contextlib.contextmanager
def _if_on_cluster(job: Job | None, key: str, name: str) -> Iterator[None]:
    """From here, a relative path such as runs/first looks like a name on the hub."""
    try:
        yield
    except HubError as error:
        if job and job[key] == name:
            raise UserError(f"{error} If it is a folder on the cluster, give this command --{key}=''.") from None
        raise


def _wanted(job: Job | None, flags: dict[str, Any]) -> tuple[list[str], list[str], list[str]]:
    """Tokenizers, models and benchmarks. A path that this machine lacks is taken to be the cluster's."""
    tokenizers, models = list(flags["tokenizers"]), list(flags["models"])
    for name in models:
        if not is_hub_name(name):
            raise UserError(f"--model takes a name on the hub, not {name}. Copy a folder of your own as it is.")
    benchmarks = list(PUBLISHED) if "all" in flags["benchmarks"] else published_names(flags["benchmarks"])
    if not job:
        return tokenizers, models, benchmarks
    job.require_filled_in()
    if job[LOAD_PATH] and is_hub_name(job[LOAD_PATH]):
        models.append(job[LOAD_PATH])
    if job[TOKENIZER] and (HUB_NAME.fullmatch(job[TOKENIZER]) or Path(job[TOKENIZER]).expanduser().exists()):
        tokenizers.append(job[TOKENIZER])
    if job["benchmarks.enable"]:
        benchmarks += published_names(job["benchmarks.tasks"])
    return tokenizers, models, list(dict.fromkeys(benchmarks))


def _note_own_files(job: Job, tokenizers: list[str]) -> None:
    names = [job["job.dump_folder"], job["benchmarks.folder"], job["data.cache_dir"], *tokenizers]
    covered = {Path(name).expanduser().absolute() for name in names if name}
    paths = [job.path, *(path for path in job.paths() if path not in covered)]
    if job[TOKENIZER] and job[TOKENIZER] not in tokenizers:
        paths.append(Path(job[TOKENIZER]))
    own = [os.path.relpath(p) if p.is_relative_to(Path.cwd()) else str(p) for p in paths if "models--" not in str(p)]
    console.note(f"Your own files are not gathered. The cluster needs them too: {', '.join(own)}")


def _print_next_steps(folder: Path, has_wheels: bool) -> None:
    lines = [
        "Copy it to the folder on the cluster from which you submit, and check it there:",
        f"  rsync -a {shlex.quote(f'{folder}/')} HOST:FOLDER/{gathered.FOLDER}",
    ]
    if has_wheels:
        lines.append("  python3 -m venv .venv && . .venv/bin/activate")
        lines.append(f"  pip install --force-reinstall --no-index --find-links {gathered.FOLDER}/{parts.WHEELS} oellm")
    console.note("\n".join([*lines, "  oellm gather --check"]))
