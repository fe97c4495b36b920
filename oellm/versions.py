"""What is installed here, and which image this is."""

from __future__ import annotations

import platform
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

from oellm import __version__
from oellm.files import read_json


def installed_packages() -> dict[str, str]:
    return dict(sorted({d.metadata["Name"].lower(): d.version for d in metadata.distributions()}.items()))


def image_record() -> dict[str, Any] | None:
    """The build writes it beside the image's Python environment. None outside an image."""
    path = Path(sys.prefix).parent / "oellm-image.json"
    return read_json(path) if path.is_file() else None


def versions() -> dict[str, Any]:
    found: dict[str, Any] = {"oellm": __version__, "python": platform.python_version()}
    for name in ("torch", "torchtitan", "tokenizers"):
        try:
            found[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            found[name] = None
    return {**found, "image": image_record()}
