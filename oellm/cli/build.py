from __future__ import annotations

import time
from pathlib import Path

import click

from oellm import console
from oellm.cli.options import OUTPUT, PATH, cluster_option
from oellm.cluster.image.build import IMAGES, build_image
from oellm.cluster.image.sif import open_image
from oellm.cluster.image.stacks import STACKS
from oellm.cluster.sites.profile import load_profile
from oellm.config.cluster_paths import read_cluster_paths


@click.command("build")
@cluster_option
@click.option("--stack", type=click.Choice(list(STACKS)), help="Default: the profile's.")
@click.option("--base", type=PATH, help="A SIF or a root file system of Debian 12, in place of the registry's.")
@click.option("--with", "requirements", type=PATH, help="A requirements file of packages to add and lock.")
@click.option("--output", type=OUTPUT, default=".", help="The folder for the image. Default: this one.")
def command(cluster: str | None, stack: str | None, base: Path | None, requirements: Path | None, output: Path) -> None:
    """Build a cluster's image without root, and point titan.sif at it.

    \b
    Examples:
      oellm build --cluster juwels
      oellm build --with requirements.txt
    """
    began = time.monotonic()
    profile = load_profile(cluster)
    read_cluster_paths(profile.name).export()
    if base:
        base = base.expanduser().absolute()
    if requirements:
        requirements = requirements.expanduser().absolute()
    link = build_image(profile, output.expanduser().absolute(), stack, base, requirements)
    image = open_image(profile, str(link))
    console.note(
        f"{link}: {image.path.stat().st_size / 1e6:,.0f} MB, content {image.labels['digest'][:12]}, "
        f"in {time.monotonic() - began:.0f} s."
    )
    older = [path for path in image.path.parent.glob(f"{link.stem}-*.sif") if path != image.path]
    if older:
        size = sum(path.stat().st_size for path in older) / 1e9
        console.note(f"{IMAGES}/ has {len(older)} older image(s), {size:.1f} GB. Remove those that no run needs.")
