from __future__ import annotations

import json

import click

from oellm.cluster.container.image_check import answer_of_image
from oellm.config.load import load_job


@click.command("check_in_image")
@click.argument("job_file")
@click.argument("ranks", type=int)
def command(job_file: str, ranks: int) -> None:
    """Make the checks that need torch for a login node's `check` or `submit`, and print the answer as a last line."""
    click.echo("\n" + json.dumps(answer_of_image(load_job(job_file), ranks)))
