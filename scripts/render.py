"""Write the files that follow from the shipped profiles. `make render` runs this."""

from __future__ import annotations

from pathlib import Path

from oellm.cluster.image.definition import ANY_CLUSTER, render_any_cluster, render_definition
from oellm.cluster.image.stacks import STACKS
from oellm.cluster.sites.profile import read_profile
from oellm.cluster.sites.site_page import render_sites_page
from oellm.cluster.submitting.script import render_wrapper
from oellm.places import PROFILES

ROOT = Path(__file__).parents[1]


def rendered_files() -> dict[Path, str]:
    profiles = [read_profile(path) for path in sorted(PROFILES.glob("*.toml"))]
    files = {ROOT / ANY_CLUSTER: render_any_cluster()}
    for profile in profiles:
        files[ROOT / f"containers/{profile.name}.def"] = render_definition(profile, STACKS[profile.stack])
        files[ROOT / f"slurm/{profile.name}.sh"] = render_wrapper(profile)
    files[ROOT / "docs/sites.md"] = render_sites_page([profile for profile in profiles if profile.partitions])
    return files


if __name__ == "__main__":
    for path, text in rendered_files().items():
        path.write_text(text)
        path.chmod(0o755 if path.suffix == ".sh" else 0o644)
