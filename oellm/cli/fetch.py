from __future__ import annotations

import os

import click

from oellm import console
from oellm.cluster.submitting.launched_job import own_paths
from oellm.data.tokenizer.files import locate
from oellm.hub.cache import keeping_login
from oellm.weights.hub_model import hub_folder


@click.command("fetch")
@click.argument("names", nargs=-1, required=True, metavar="NAME...")
@click.option("--weights", is_flag=True, help="The model's weights too, and not only its tokenizer.")
def command(names: tuple[str, ...], weights: bool) -> None:
    """Download tokenizers or models from the Hugging Face hub, into the cache that this cluster's jobs read.

    `submit` does so by itself. This is for `check`, `train`, and a wrapper that you give to sbatch.

    \b
    Example:
      oellm fetch --weights HuggingFaceTB/SmolLM2-135M
    """
    os.environ.update(keeping_login(own_paths().job_variables()))
    for name in names:
        folder = hub_folder(name, download=True) if weights else locate(name, download=True).parent
        console.note(f"{name} is in {folder}.")
