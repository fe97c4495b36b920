"""Fill the folder from which `containers/install.sh` installs.

A plain `apptainer build` runs this as a program, from a checkout that was never installed. So it and all that it
imports need only the standard library.
"""

from __future__ import annotations

import json
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from oellm import console
from oellm.cluster.image.package import copy_sources
from oellm.cluster.image.stacks import read_lock
from oellm.cluster.image.target import Target
from oellm.cluster.image.wheels import fetch_wheels
from oellm.errors import RunError, UserError
from oellm.files import user_cache
from oellm.versions import revision


def stage_locks(stage: Path, target: Target) -> None:
    for name, lock in target.locks().items():
        shutil.copyfile(lock, stage / name)


def stage_wheels(stage: Path, target: Target, store: Path, place: Callable[[Path, Path], object]) -> None:
    """Put the locked wheels into the stage, by calling `place(path in the stage, path in the store)`."""
    (stage / "wheels").mkdir()
    pins = [pin for lock in target.locks().values() for pin in read_lock(lock)]
    for wheel in fetch_wheels(pins, target.architecture, store):
        place(stage / "wheels" / wheel.name, wheel)


def stage_oellm(stage: Path, target: Target, added: dict[str, Any]) -> None:
    copy_sources(stage / "source")
    record = {**target.labels(), "commit": revision().commit, "added": added}
    (stage / "labels").write_text(json.dumps(record))


def main(stage: Path) -> None:
    target = Target.parse((stage / "target").read_text())
    target.require_this_machine()
    console.note(f"Building for {target.cluster}, with the stack {target.stack.name}.")
    stage_oellm(stage, target, added={})
    # The store of `oellm build` serves where there is one. A new one would fill a home folder unasked.
    store = user_cache() / "images/wheels"
    if store.is_dir():
        stage_wheels(stage, target, store, lambda staged, stored: shutil.copyfile(stored, staged))
    else:
        stage_wheels(stage, target, stage / "fetched", lambda staged, stored: stored.rename(staged))
    stage_locks(stage, target)


if __name__ == "__main__":
    try:
        main(Path(sys.argv[1]))
    except (UserError, RunError) as error:
        sys.exit(f"error: {error}")
