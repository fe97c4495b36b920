"""oellm's own wheel, made from the code that is running."""

from __future__ import annotations

import shutil
import tempfile
from pathlib import Path

from oellm.places import ASSETS, BESIDE, PACKAGE


def build_wheel(folder: Path) -> Path:
    """The same bytes for the same files, from a checkout and from an installed package alike."""
    from hatchling.builders.wheel import WheelBuilder

    with tempfile.TemporaryDirectory() as scratch:
        source, litter = Path(scratch), shutil.ignore_patterns("__pycache__", ".*", "*~", "assets")
        shutil.copytree(PACKAGE, source / "oellm", ignore=litter)
        for name in BESIDE:
            if (ASSETS / name).is_dir():
                shutil.copytree(ASSETS / name, source / name, ignore=litter)
            elif (ASSETS / name).exists():
                shutil.copyfile(ASSETS / name, source / name)
        for path in source.rglob("*"):
            path.chmod(0o755 if path.is_dir() else 0o644)
        (wheel,) = WheelBuilder(scratch).build(directory=str(folder), versions=["standard"])
    return Path(wheel)
