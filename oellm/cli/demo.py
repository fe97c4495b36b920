from __future__ import annotations

import json
import os
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import click
import tomli_w

from oellm import console
from oellm.cli import plot
from oellm.cli.options import OUTPUT, require_training_side
from oellm.cluster.container.binds import folders_to_bind
from oellm.cluster.image.apptainer import HOW_TO_INSTALL, find_program, working_options
from oellm.cluster.image.build import build_image
from oellm.cluster.sites.profile import LOCAL, load_profile
from oellm.data.store.sample import paragraphs
from oellm.data.tokenizer.byte_tokenizer import write_byte_tokenizer
from oellm.errors import RunError, UserError
from oellm.run.folder import RunFolder
from oellm.versions import image_record

MARK = ".oellm-demo"


@click.command("demo")
@click.option("--output", type=OUTPUT, default="demo", show_default=True)
@click.option("--steps", type=click.IntRange(min=10), default=300, show_default=True)
@click.option("--no-image", is_flag=True, help="Run here, although Apptainer is on the PATH.")
def command(output: Path, steps: int, no_image: bool) -> None:
    """Train a tiny model on Python's own sources, on CPUs. It downloads no data.

    Where Apptainer is on the PATH it builds the image and runs in that.

    \b
    Example:
      oellm demo
    """
    folder = output.expanduser().absolute()
    _claim(folder)
    oellm = _launcher(folder, no_image)

    began = time.monotonic()
    for name in ("run", "tokenizer", "tokens"):
        shutil.rmtree(folder / name, ignore_errors=True)
    _write_text(folder / "text.jsonl")
    tokenizer = write_byte_tokenizer(folder / "tokenizer")
    job = folder / "job.toml"
    job.write_text(tomli_w.dumps(_job(folder, steps)), encoding="utf-8")
    _run(oellm, "tokenize", folder / "text.jsonl", "--tokenizer", tokenizer, "--output", folder / "tokens")
    _run(oellm, "train", job)

    losses = [line["loss"] for line in RunFolder(folder / "run").read_metrics() if "loss" in line]
    click.echo(f"\n{plot.curve(losses, 'loss, in nats a byte')}")
    click.echo(f"The loss fell from {losses[0]:.2f} to {losses[-1]:.2f} in {time.monotonic() - began:.0f} s. Try next:")
    longer = [f"--training.steps={2 * steps}", f"--job.dump_folder={folder / f'run-{2 * steps}'}"]
    suggestions = {
        "look into the token files": ["data", "inspect", str(folder / "tokens")],
        "plot the learning rate": ["schedule", str(job)],
        "train twice as long, with two ranks": ["train", str(job), *longer, "--nproc", "2"],
    }
    for purpose, arguments in suggestions.items():
        click.echo(f"  {shlex.join([*oellm, *arguments])}  # {purpose}")
    click.echo("On a cluster, go on with `oellm init`, `oellm build` and `oellm recipes`.")


def _job(folder: Path, steps: int) -> dict[str, Any]:
    return {
        "job": {"dump_folder": str(folder / "run")},
        "model": {"name": "qwen3_custom", "flavor": "debugmodel", "tokenizer_path": str(folder / "tokenizer")},
        "data": {"chunks_dir": str(folder / "tokens")},
        "training": {"device": "cpu", "seq_len": 128, "local_batch_size": 8, "global_batch_size": 16, "steps": steps},
        "optimizer": {"lr": 5e-3},
        "lr_scheduler": {"warm_ratio": 0.1, "cooldown_ratio": 0.3},
        "metrics": {"log_freq": 20},
    }


def _claim(folder: Path) -> None:
    """Mark the folder as a demo's, so that a later demo may overwrite it."""
    is_occupied = folder.is_file() or (folder.is_dir() and any(folder.iterdir()))
    if is_occupied and not (folder / MARK).exists():
        raise UserError(f"{folder} holds something other than an earlier demo. Give another --output.")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / MARK).touch()


def _launcher(folder: Path, no_image: bool) -> list[str]:
    """The words that start oellm: in the image if one can be built, else in this Python."""
    if image_record():
        place = "this image"
    else:
        if not no_image and (in_image := _in_image(folder)):
            return in_image
        place = f"{sys.prefix}, without an image"
    require_training_side()
    console.note(f"Running in {place}.")
    return [sys.executable, "-m", "oellm"]


def _in_image(folder: Path) -> list[str] | None:
    profile = load_profile(LOCAL)
    program = find_program(profile)
    if program is None:
        console.note(f"Apptainer is not on the PATH. {HOW_TO_INSTALL}.")
        return None
    try:
        image = build_image(profile, Path.cwd())
        options = working_options(program, image)
    except (RunError, UserError) as error:
        console.warn(f"The image cannot be used here. {error}")
        return None
    console.note(f"Running in the image {image}.")
    binds = [f"--bind={path}" for path in folders_to_bind([folder]) if not path.is_relative_to(Path.cwd())]
    return [Path(program).name, "run", *options, *binds, image.name]


def _write_text(path: Path) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps({"text": text}) + "\n" for text in paragraphs())


def _run(oellm: list[str], *arguments: str | Path) -> None:
    console.note(f"\n$ {shlex.join([*oellm, *map(str, arguments)])}")
    # On a busy machine, the threads of so small a model would mostly wait for each other.
    code = subprocess.run([*oellm, *arguments], env={**os.environ, "OMP_NUM_THREADS": "1"}).returncode
    if code:
        raise RunError(f"{arguments[0]} failed with exit code {code}.")
