"""The folder that holds a user's own settings (`user/`) and images."""

from __future__ import annotations

import os
from pathlib import Path

from oellm.cluster.assets import ASSETS, IS_CHECKOUT


def workspace() -> Path:
    """`OELLM_HOME`; else the current folder if it has settings or an image; else the checkout."""
    if chosen := os.environ.get("OELLM_HOME"):
        return Path(chosen).expanduser().absolute()
    here = Path.cwd()
    is_furnished = any((here / name).exists() for name in ("user/cluster_paths.toml", "user/clusters", "titan.sif"))
    return ASSETS if IS_CHECKOUT and not is_furnished else here
