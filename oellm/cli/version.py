from __future__ import annotations

import click

from oellm.cli.options import json_option, print_json
from oellm.versions import versions


@click.command("version")
@json_option
def command(as_json: bool) -> None:
    """Show what is installed here. In an image, also what it was built from.

    \b
    Example:
      apptainer run titan.sif version
    """
    found = versions()
    if as_json:
        print_json(found)
        return
    image = found.pop("image") or {"image": "none"}
    del found["digest"]  # The image's record has it.
    added = image.pop("added", {})
    working_copy = found.pop("dev")
    shown = {**image, **found}
    if added:
        shown["added"] = ", ".join(f"{name} {package['version']}" for name, package in added.items())
    if working_copy:
        shown["dev"] = working_copy
    for name, value in shown.items():
        click.echo(f"{name:15} {value or 'not installed'}")
