"""Where the files beside the package are, in a checkout or installed, and where the user's own are."""

from __future__ import annotations

import os
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
_BUNDLED = PACKAGE / "assets"  # The wheel puts them here.
IS_CHECKOUT = not _BUNDLED.is_dir()
ASSETS = PACKAGE.parent if IS_CHECKOUT else _BUNDLED
PROFILES = PACKAGE / "cluster/profiles"
RECIPES = ASSETS / "recipes"
# What the wheel holds beside the package, as pyproject.toml lists it.
BESIDE = ("containers", "entrypoints", "recipes", "slurm", "user/example", "pyproject.toml", "README.md", "LICENSE")


def workspace() -> Path:
    """The folder that holds `user/` and the images."""
    if chosen := os.environ.get("OELLM_HOME"):
        return Path(chosen).expanduser().absolute()
    here = Path.cwd()
    is_workspace = any((here / name).exists() for name in ("user/cluster_paths.toml", "user/clusters", "titan.sif"))
    if is_workspace or not IS_CHECKOUT:
        return here
    return ASSETS


def user_folder() -> Path:
    """The folder of `cluster_paths.toml` and `configs/`. Titan-OELLM may have one for each `TITAN_USER`."""
    shared = workspace() / "user"
    own = shared / os.environ.get("TITAN_USER", "")
    return own if (own / "cluster_paths.toml").exists() else shared


def profile_files() -> dict[str, Path]:
    """The clusters by name. A user's profile takes the place of a shipped one."""
    folders = (PROFILES, workspace() / "user/clusters")
    return {path.stem: path for folder in folders for path in sorted(folder.glob("[!.]*.toml"))}
