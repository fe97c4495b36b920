"""Find an image and read its labels, without Apptainer: some login nodes cannot run it."""

from __future__ import annotations

import contextlib
import json
import os
import struct
from dataclasses import dataclass
from pathlib import Path

from oellm.cluster.image.definition import LABEL_PREFIX, image_name
from oellm.cluster.sites.profile import LOCAL, Profile
from oellm.errors import UserError
from oellm.hub import gathered
from oellm.places import IS_CHECKOUT, workspace

_HEADER = struct.Struct("<32x10s46xqq")  # magic, and the count and offset of the descriptors
_DESCRIPTOR = struct.Struct("<i?12xqq")  # type, is used, offset, size
_DESCRIPTOR_BYTES = 585
_JSON_OBJECT = 0x4006
_MOST_BYTES = 1 << 20
_DAMAGE = (struct.error, ValueError, KeyError, TypeError, AttributeError, OverflowError)


@dataclass(frozen=True)
class Image:
    path: Path  # With every link resolved, so a later build cannot change what it means.
    labels: dict[str, str]


def image_path(profile: Profile, chosen: str | None = None) -> Path:
    """Find the image: `chosen`, else `CONTAINER`, else the cluster's own. The path need not exist."""
    chosen = chosen or os.environ.get("CONTAINER")
    names = [chosen or image_name(profile.name)]
    if not chosen and profile.name == LOCAL:
        names.append("titan.sif")
    folders = [Path.cwd(), workspace()]
    if gathered_folder := gathered.find_folder():
        folders.append(gathered_folder)
    candidates = [folder / os.path.expanduser(name) for name in names for folder in folders]
    for path in candidates:
        if path.exists():
            return path
    if chosen:
        return candidates[0]
    return _built_by_hand(profile) or candidates[0]


def _built_by_hand(profile: Profile) -> Path | None:
    """A plain `apptainer build` makes one file, under the name that its user typed."""
    for folder in (Path.cwd(), workspace()):
        images = list(folder.glob(image_name("*")))
        if profile.name == LOCAL and len(images) == 1:
            return images[0]
        with contextlib.suppress(OSError, *_DAMAGE):
            if _read_labels(folder / "titan.sif").get(f"{LABEL_PREFIX}cluster") == profile.name:
                return folder / "titan.sif"
    return None


def open_image(profile: Profile, chosen: str | None = None) -> Image:
    path = image_path(profile, chosen)
    if not path.exists():
        raise UserError(f"There is no image {path}. Run {_how_to_build(profile)}, or give --image.")
    try:
        labels = _read_labels(path)
    except _DAMAGE:
        raise UserError(f"{path} is not a whole SIF. Build or copy it again.") from None
    ours = {key.removeprefix(LABEL_PREFIX): value for key, value in labels.items() if key.startswith(LABEL_PREFIX)}
    if not {"architecture", "stack", "digest", "commit"} <= ours.keys():
        raise UserError(f"{path} is not an image of oellm. Run {_how_to_build(profile)}.")
    return Image(path.resolve(), ours)


def _how_to_build(profile: Profile) -> str:
    if IS_CHECKOUT:
        return f"`make build CLUSTER={profile.name}`"
    return f"`oellm build --cluster {profile.name}`"


def _read_labels(path: Path) -> dict[str, str]:
    """Read the labels from a SIF's JSON objects, which a table of descriptors after its header lists."""
    if path.is_dir():  # A sandbox, for sites that cannot mount a SIF.
        file = path / ".singularity.d/labels.json"
        return json.loads(file.read_bytes()) if file.exists() else {}
    labels: dict[str, str] = {}
    with path.open("rb") as sif:
        magic, count, offset = _HEADER.unpack(sif.read(_HEADER.size))
        if not magic.startswith(b"SIF_MAGIC") or not 0 <= offset <= _MOST_BYTES:
            raise ValueError
        sif.seek(offset)
        table = sif.read(min(max(count, 0) * _DESCRIPTOR_BYTES, _MOST_BYTES))
        for number in range(count):
            kind, is_used, start, size = _DESCRIPTOR.unpack_from(table, number * _DESCRIPTOR_BYTES)
            if is_used and not 0 <= start <= start + size <= path.stat().st_size:
                raise ValueError
            if is_used and kind == _JSON_OBJECT:
                sif.seek(start)
                document = json.loads(sif.read(min(size, _MOST_BYTES)))
                labels.update(document.get("data", {}).get("attributes", {}).get("labels", {}))
    return labels
