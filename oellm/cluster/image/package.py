"""oellm's own sources and wheel, made from the code that is running."""

from __future__ import annotations

import shutil
import tempfile
from pathlib import Path

from oellm.versions import source_files


def copy_sources(folder: Path) -> None:
    """Copy oellm's sources. A checkout and an installed package give the same tree."""
    for name, path in source_files().items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, folder / name)
    for path in folder.rglob("*"):
        path.chmod(0o755 if path.is_dir() else 0o644)


def build_wheel(folder: Path) -> Path:
    """Build oellm's wheel in `folder`. The same files give the same bytes."""
    from hatchling.builders.wheel import WheelBuilder

    with tempfile.TemporaryDirectory() as scratch:
        copy_sources(Path(scratch))
        (wheel,) = WheelBuilder(scratch).build(directory=str(folder), versions=["standard"])
    return Path(wheel)
