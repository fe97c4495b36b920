from __future__ import annotations

import re
from pathlib import Path

import click
import tomli_w

from oellm import console
from oellm.cli.options import cluster_option
from oellm.cluster.sites.first_steps import as_checklist
from oellm.cluster.sites.profile import Profile, load_profile
from oellm.cluster.sites.storage import storage_warnings
from oellm.config.cluster_paths import expand, read_cluster_paths
from oellm.config.toml_file import read_text
from oellm.errors import UserError
from oellm.files import write_text
from oellm.places import ASSETS

TEMPLATE = ASSETS / "user/example/cluster_paths.toml"


@click.command("init")
@cluster_option
@click.option("--output-dir", help="Where runs go. Default: the profile's proposal.")
@click.option("--account", help="The Slurm account that jobs are charged to.")
def command(cluster: str | None, output_dir: str | None, account: str | None) -> None:
    """Write this cluster's table into user/cluster_paths.toml. What the file has already stays.

    It also prints what a newcomer must do at the site.

    \b
    Example:
      oellm init --cluster juwels --account myproject
    """
    profile = load_profile(cluster)
    paths = read_cluster_paths(profile.name, is_being_set_up=True)
    if "cluster" in paths.tables:
        raise UserError(f'{paths.file} has ["cluster.{profile.name}"] already. Edit it there.')
    output = output_dir or _proposal(profile, account)
    if output_dir and not output.startswith(("/", "~", "$")):
        output = str(Path(output).absolute())
    keys = {"output_dir": output, "cache_base": f"{output}/cache", "account": account}
    table = tomli_w.dumps({f"cluster.{profile.name}": {key: value for key, value in keys.items() if value}})
    before = read_text(paths.file) if paths.file.exists() else _template_as_comments(profile)
    paths.file.parent.mkdir(parents=True, exist_ok=True)
    write_text(paths.file, f"{before}\n{table}")
    click.echo(f"Wrote to {paths.file}:\n{table}", nl=False)
    try:
        for warning in storage_warnings(profile, Path(expand(output)), []):
            console.warn(warning)
    except ValueError as error:
        console.warn(f"output_dir {error}")
    if profile.needs_account and not account:
        console.warn(f'{profile.name} needs an account: add account = "..." to the table.')
    if profile.first_steps:
        click.echo(f"\nFirst steps on {profile.name}:\n{as_checklist(profile)}")


def _template_as_comments(profile: Profile) -> str:
    """The start of a new file, which shows the other tables that it may have."""
    template = TEMPLATE.read_text().replace('.juwels"]', f'.{profile.name}"]')
    return re.sub(r"(?m)^(?=[^#\n])", "# ", template)


def _proposal(profile: Profile, account: str | None) -> str:
    """The profile's output folder. A site that charges projects names their folders after them."""
    if profile.needs_account and account:
        return profile.output_dir.replace("<YOUR_PROJECT>", account)
    return profile.output_dir
