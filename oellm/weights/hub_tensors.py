"""The tensors of a Hugging Face model, mapped from safetensors or from `pytorch_model.bin`."""

from __future__ import annotations

import pickle
import zipfile
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from oellm.errors import UserError, first_line
from oellm.models.shape import Shape
from oellm.weights.hub_model import FLOATS, Entry, choose_tensors, is_pickle, present_files, safetensors_entries

_FLOAT_NAMES = dict(zip((torch.float16, torch.bfloat16, torch.float32, torch.float64), FLOATS))


class HubTensors:
    """The tensors in a folder, by Transformers' names. None is read from disk before it is used."""

    def __init__(self, folder: Path, shape: Shape) -> None:
        files = present_files(folder)
        self._unpickled = {file: _unpickle(file) for file in files if is_pickle(file)}
        self.entries = choose_tensors(folder, shape, [entry for file in files for entry in self._entries_in(file)])

    def mapped(self, name: str) -> Tensor:
        entry = self.entries[name]
        if is_pickle(entry.file):
            return self._unpickled[entry.file][entry.name][entry.part]
        with safe_open(entry.file, "pt") as file:
            return file.get_tensor(entry.name)[entry.part]

    def _entries_in(self, file: Path) -> list[Entry]:
        if not is_pickle(file):
            return safetensors_entries(file)
        return [
            Entry(file, name, tuple(tensor.shape), _FLOAT_NAMES.get(tensor.dtype, str(tensor.dtype)))
            for name, tensor in self._unpickled[file].items()
        ]


def _unpickle(file: Path) -> dict[str, Tensor]:
    """Open a `.bin` file. `weights_only` builds tensors and plain values, and runs nothing that the file names."""
    try:
        state = torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except pickle.UnpicklingError:
        raise UserError(
            f"{file} holds more than tensors, or is not torch's format (a Git LFS pointer?). oellm runs no code from "
            "a model's files: download it again, or get the model as safetensors."
        ) from None
    except (RuntimeError, EOFError, OSError, ValueError, IndexError, KeyError) as error:
        raise UserError(f"{file} is truncated or damaged ({first_line(error)}). Download it again.") from None
    if not isinstance(state, dict):
        raise UserError(f"{file} holds no tensors by name. Save the model with save_pretrained.")
    return {name: tensor for name, tensor in state.items() if isinstance(name, str) and isinstance(tensor, Tensor)}
