from __future__ import annotations

import json
import os
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import click

from oellm import console
from oellm.cli import plot
from oellm.cli.options import require_training_side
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
JOB = """\
[job]
dump_folder = {run}

[model]
name = "qwen3_custom"
flavor = "debugmodel"
tokenizer_path = {tokenizer}

[data]
chunks_dir = {tokens}

[training]
device = "cpu"
seq_len = 128
local_batch_size = 8
global_batch_size = 16
steps = {steps}

[optimizer]
lr = 5e-3

[lr_scheduler]
warm_ratio = 0.1
cooldown_ratio = 0.3

[metrics]
log_freq = 20
"""


@click.command("demo")
@click.option("--output", type=click.Path(path_type=Path), default="demo", show_default=True)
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
    if folder.exists() and not (folder / MARK).exists() and (folder.is_file() or any(folder.iterdir())):
        raise UserError(f"{folder} holds something other than an earlier demo. Give another --output.")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / MARK).touch()
    oellm = None if no_image or image_record() else _in_image(folder)
    if oellm is None:
        require_training_side()
        console.note(f"Running {'in this image' if image_record() else f'in {sys.prefix}, without an image'}.")
        oellm = [sys.executable, "-m", "oellm"]

    began, job = time.monotonic(), folder / "job.toml"
    paths = {name: folder / name for name in ("run", "tokenizer", "tokens")}
    for made in paths.values():
        shutil.rmtree(made, ignore_errors=True)
    _write_text(folder / "text.jsonl")
    write_byte_tokenizer(paths["tokenizer"])
    quoted = {name: json.dumps(str(path), ensure_ascii=False) for name, path in paths.items()}
    job.write_text(JOB.format(steps=steps, **quoted), encoding="utf-8")
    _run(oellm, "tokenize", folder / "text.jsonl", "--tokenizer", paths["tokenizer"], "--output", paths["tokens"])
    _run(oellm, "train", job)

    losses = [line["loss"] for line in RunFolder(paths["run"]).read_metrics() if "loss" in line]
    click.echo(f"\n{plot.curve(losses, 'loss, in nats a byte')}")
    click.echo(f"The loss fell from {losses[0]:.2f} to {losses[-1]:.2f} in {time.monotonic() - began:.0f} s. Try next:")
    start = shlex.join(oellm)
    longer = [f"--training.steps={2 * steps}", f"--job.dump_folder={folder / f'run-{2 * steps}'}"]
    for arguments, purpose in (
        (f"data inspect {shlex.quote(str(paths['tokens']))}", "look into the token files"),
        (f"schedule {shlex.quote(str(job))}", "plot the learning rate"),
        (f"train {shlex.join([str(job), *longer])} --nproc 2", "train twice as long, with two ranks"),
    ):
        click.echo(f"  {start} {arguments}  # {purpose}")
    click.echo("On a cluster, go on with `oellm init`, `oellm build` and `oellm recipes`.")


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
    if code := subprocess.run([*oellm, *arguments], env={**os.environ, "OMP_NUM_THREADS": "1"}).returncode:
        raise RunError(f"{arguments[0]} failed with exit code {code}.")
