"""The folder of a Hugging Face model, and the tensors that its files list. Torch-free."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from oellm.data.tokenizer.files import HUB_PATTERNS, is_known_whole
from oellm.errors import UserError
from oellm.files import read_json
from oellm.hub.cache import (
    GATHER_INSTEAD,
    MAIN_FILES,
    PICKLE_FILE,
    SINGLE_FILE,
    cached_folder,
    has_weights,
    is_hub_name,
    weight_files,
    weight_map,
)
from oellm.hub.download import HubError, find_revision
from oellm.models.description import Sizes
from oellm.models.shape import Shape
from oellm.weights import hugging_face
from oellm.weights.pairings import their_sizes

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
FLOATS = ("F16", "BF16", "F32", "F64")
_VISION_TOWER = "model.visual."
_COMPARED_BYTES = 1 << 20


@dataclass(frozen=True)
class Entry:
    """Where a tensor is stored."""

    file: Path
    name: str  # In that file.
    size: tuple[int, ...]
    dtype: str
    start: int = 0  # In bytes, for safetensors.
    part: tuple[int | slice, ...] = ()  # Where the tensor is a part of the stored one.


def hub_folder(name: str, download: bool) -> Path:
    """Return the folder of a hub model. A cached copy comes first, so that a node without a network never waits."""
    if folder := cached_folder(name):
        if download and not is_known_whole(folder):
            with contextlib.suppress(HubError, OSError):  # Reading the tokenizer says what it still lacks.
                find_revision(name, folder.name).download(HUB_PATTERNS)
        return folder
    if not is_hub_name(name):
        raise UserError(f"{name} does not exist. Name a run folder, a checkpoint or a Hugging Face model.")
    if not download:
        raise UserError(f"{name} is neither a folder nor in the Hugging Face cache. {how_to_fetch(name)}")
    try:
        return _download(name)
    except HubError as error:
        raise HubError(error.reason, f"{name} is not a folder, and the Hugging Face hub did not give it.") from None


def how_to_fetch(name: str) -> str:
    return (
        f"Correct the path; for a hub name, run `oellm fetch --weights {name}` or `hf download {name}` "
        f"on a node with a network. {GATHER_INSTEAD}"
    )


def _download(name: str) -> Path:
    revision = find_revision(name)
    if "config.json" not in revision.files:
        raise UserError(f"{name} on the hub has no config.json, so it is not a model that oellm can read.")
    revision.download(["config.json"])
    shape_in(revision.snapshot)  # A model that cannot be read is refused before its weights are fetched.
    main_file = [file for file in MAIN_FILES if file in revision.files][:1]
    revision.download([*HUB_PATTERNS, *main_file])
    revision.download([str(file.relative_to(revision.snapshot)) for file in weight_files(revision.snapshot)])
    if not has_weights(revision.snapshot):
        raise UserError(f"{name} on the hub has no weights as {SINGLE_FILE} or {PICKLE_FILE}, whole or in shards.")
    return revision.publish()


def shape_in(folder: Path) -> Shape:
    try:
        return hugging_face.shape_of(read_json(folder / "config.json"))
    except ValueError as error:
        raise UserError(f"{folder / 'config.json'}: {error}") from None


def present_files(folder: Path) -> list[Path]:
    files = weight_files(folder)
    for file in files:
        if not file.is_file():
            raise UserError(f"{file} is missing. Download or copy the model's weights again.")
    return files


def is_pickle(file: Path) -> bool:
    """Whether this is a `pytorch_model.bin`, whose tensors only torch can list."""
    return file.suffix == ".bin"


def choose_tensors(folder: Path, shape: Shape, entries: list[Entry]) -> dict[str, Entry]:
    """Return the tensors by their names in a causal model. The files must hold those of this shape, and no other."""
    found: dict[str, Entry] = {}
    for entry in _without_stale_copies(folder, entries):
        if entry.name.startswith(_VISION_TOWER):
            continue
        name = entry.name.replace("language_model.", "")  # The text model inside a multimodal one.
        if name.startswith(("embed_tokens.", "layers.", "norm.")):  # A model that was saved without its head.
            name = f"model.{name}"
        found |= _experts_in(name, entry) or {name: entry}
    if shape.enable_weight_tying and HEAD in found and EMBEDDING not in found:
        found[EMBEDDING] = found.pop(HEAD)
    needed = their_sizes(shape)
    if HEAD in found:
        needed[HEAD] = needed[EMBEDDING]
    _require_exactly(folder, needed, found)
    return {name: found[name] for name in needed}


def _require_exactly(folder: Path, needed: Sizes, found: Mapping[str, Entry]) -> None:
    for name, size in needed.items():
        if name not in found or found[name].size != size:
            there = f"the size {list(found[name].size)}" if name in found else "no such tensor"
            raise UserError(f"{folder}: config.json implies {name} of size {list(size)}, and the files have {there}.")
        if found[name].dtype not in FLOATS:
            raise UserError(f"{folder}: {name} is stored as {found[name].dtype}. Use a model that is not quantized.")
    for name in sorted(found.keys() - needed.keys()):
        # Rotary tables are derived. Another head, such as one for rewards, plays no part in the next token.
        if name.startswith(("model.", "lm_head.")) and ".rotary_emb." not in name:
            raise UserError(f"{folder} holds the tensor {name}, which has no place in the model of its config.json.")


def begins_with_other_head(tensors: Mapping[str, Entry]) -> bool:
    """Whether the first bytes show that a head is no copy of the embedding. A trained one differs everywhere."""
    if HEAD not in tensors or tensors[HEAD].dtype != tensors[EMBEDDING].dtype:
        return False
    least_bytes = 2 * math.prod(tensors[HEAD].size)
    beginnings = []
    for entry in (tensors[EMBEDDING], tensors[HEAD]):
        with entry.file.open("rb") as stream:
            stream.seek(entry.start)
            beginnings.append(stream.read(min(least_bytes, _COMPARED_BYTES)))
    return beginnings[0] != beginnings[1]


def safetensors_entries(file: Path) -> list[Entry]:
    """List a file's tensors. The hub's client reads the header, since a login node does not have `safetensors`."""
    from huggingface_hub import errors, parse_local_safetensors_file_metadata

    with file.open("rb") as stream:
        data_start = 8 + int.from_bytes(stream.read(8), "little")  # The header's length comes first, then the header.
    with contextlib.suppress(errors.SafetensorsParsingError, ValueError, TypeError, AttributeError, LookupError):
        tensors = parse_local_safetensors_file_metadata(file).tensors
        data_bytes = max((tensor.data_offsets[1] for tensor in tensors.values()), default=0)
        if data_start + data_bytes == file.stat().st_size:  # The client does not notice a file that ends early.
            return [
                Entry(file, name, tuple(tensor.shape), tensor.dtype, start=data_start + tensor.data_offsets[0])
                for name, tensor in tensors.items()
            ]
    raise UserError(f"{file} is truncated, or is not safetensors (a Git LFS pointer?). Download it again.")


def _without_stale_copies(folder: Path, entries: list[Entry]) -> list[Entry]:
    """Where two files hold one tensor, the index says which counts."""
    places = weight_map(folder)
    copies: dict[str, list[Entry]] = {}
    for entry in entries:
        copies.setdefault(entry.name, []).append(entry)
    chosen = []
    for name, candidates in copies.items():
        indexed = [entry for entry in candidates if entry.file == places.get(name)]
        if len(indexed or candidates) > 1:
            files = " and ".join(entry.file.name for entry in candidates)
            raise UserError(f"{folder}: {files} hold {name}, and the index names neither. Save the model again.")
        chosen += indexed or candidates
    return chosen


def _experts_in(name: str, entry: Entry) -> dict[str, Entry]:
    """Transformers 5 can save a block's experts as it holds them: stacked, with each gate above its up-projection."""
    block, _, stack = name.rpartition(".experts.")
    if stack not in ("gate_up_proj", "down_proj") or len(entry.size) != 3:
        return {}
    experts, rows, columns = entry.size
    matrices = ("gate_proj", "up_proj") if stack == "gate_up_proj" else ("down_proj",)
    height = rows // len(matrices)
    entries = {}
    for expert in range(experts):
        for number, matrix in enumerate(matrices):
            part = (expert, slice(number * height, (number + 1) * height))
            entries[f"{block}.experts.{expert}.{matrix}.weight"] = replace(entry, size=(height, columns), part=part)
    return entries
