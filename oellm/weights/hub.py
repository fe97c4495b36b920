"""The folder of a Hugging Face model, and the tensors that its files list. Torch-free."""

from __future__ import annotations

import json
from pathlib import Path
from typing import NamedTuple

from oellm.data.tokenizer import FILES as TOKENIZER_FILES
from oellm.errors import UserError, first_line
from oellm.files import read_json
from oellm.hub_cache import INDEX, cached_folder, is_hub_name, weight_files
from oellm.models import hugging_face
from oellm.models.shape import Shape

_FLOATS = ("F16", "BF16", "F32", "F64")


class Entry(NamedTuple):
    file: Path
    size: tuple[int, ...]
    dtype: str


def hub_folder(name: str, download: bool) -> Path:
    """The cache comes first, so a node without a network never waits for one."""
    if folder := cached_folder(name):
        return folder
    if not is_hub_name(name):
        raise UserError(f"{name} does not exist. Name a run folder, a checkpoint or a Hugging Face model.")
    remedy = f"Correct the path; for a hub name, run `hf download {name}` on a node with a network."
    if not download:
        raise UserError(f"{name} is neither a folder nor in the Hugging Face cache. {remedy}")
    import huggingface_hub

    try:
        config = Path(huggingface_hub.hf_hub_download(name, "config.json"))
        shape_in(config.parent)  # A model that cannot be read is refused before its weights are fetched.
        patterns = [*TOKENIZER_FILES, "model*.safetensors", INDEX]
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns))
    except UserError:
        raise
    except Exception as error:  # The hub's client raises the errors of whichever HTTP library it has.
        reason = first_line(error)
        raise UserError(f"{name} is not a folder, and the hub did not give it ({reason}). {remedy}") from None


def shape_in(folder: Path) -> Shape:
    try:
        return hugging_face.shape_of(read_json(folder / "config.json"))
    except ValueError as error:
        raise UserError(f"{folder / 'config.json'}: {error}") from None


def list_tensors(folder: Path) -> dict[str, Entry]:
    tensors = {}
    for file in weight_files(folder):
        if not file.is_file():
            raise UserError(f"{file} is missing. oellm reads weights as safetensors only.")
        tensors.update(_header(file))
    return tensors


def check_tensors(folder: Path, shape: Shape) -> None:
    """The files hold the tensors of this shape, and no other."""
    found, needed = list_tensors(folder), hugging_face.their_sizes(shape)
    for name, size in needed.items():
        if name not in found or found[name].size != size:
            there = f"the size {list(found[name].size)}" if name in found else "no such tensor"
            raise UserError(f"{folder}: config.json implies {name} of size {list(size)}, and the files have {there}.")
        if found[name].dtype not in _FLOATS:
            raise UserError(f"{folder}: {name} is stored as {found[name].dtype}. Use a model that is not quantised.")
    for name in sorted(found.keys() - needed.keys()):
        if name != "lm_head.weight" and not name.endswith("rotary_emb.inv_freq"):  # A tied copy, and a derived table.
            raise UserError(f"{folder} holds the tensor {name}, which has no place in oellm's model.")


def _header(file: Path) -> dict[str, Entry]:
    """The length of a JSON table in eight bytes, the table, then the tensors."""
    file_bytes = file.stat().st_size
    with file.open("rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
        try:
            table = json.loads(stream.read(length if length < file_bytes else 0))
            table.pop("__metadata__", None)
            if 8 + length + max(entry["data_offsets"][1] for entry in table.values()) == file_bytes:
                return {name: Entry(file, tuple(entry["shape"]), entry["dtype"]) for name, entry in table.items()}
        except (ValueError, KeyError, TypeError, AttributeError):
            pass
    raise UserError(f"{file} is truncated, or is not safetensors (a Git LFS pointer?). Download it again.")
