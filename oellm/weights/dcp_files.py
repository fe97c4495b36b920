"""The one way to read torch's distributed checkpoints. They hold pickles, and torch would run whatever those name."""

from __future__ import annotations

import io
import pickle
import warnings
from pathlib import Path, PurePosixPath
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import filesystem, metadata
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.planner import ReadItem

from oellm.errors import UserError
from oellm.parallel.collectives import from_every_rank
from oellm.weights.float8_files import reading_float8_wrappers

# The classes that a checkpoint's `.metadata` is made of.
_RECORDS = (
    metadata.BytesStorageMetadata,
    metadata.ChunkStorageMetadata,
    metadata.Metadata,
    metadata.MetadataIndex,
    metadata.StorageMeta,
    metadata.TensorProperties,
    metadata.TensorStorageMetadata,
    metadata._MEM_FORMAT_ENCODING,
    filesystem._StorageInfo,
)
_ALLOWED: dict[tuple[str, str], Any] = {
    **{(record.__module__, record.__name__): record for record in _RECORDS},
    **{("torch", name): value for name, value in vars(torch).items() if isinstance(value, torch.dtype)},
    ("torch", "Size"): torch.Size,
    ("torch.serialization", "_get_layout"): torch.serialization._get_layout,
    ("pathlib", "PosixPath"): PurePosixPath,
    ("pathlib._local", "PosixPath"): PurePosixPath,  # As Python 3.13 writes it.
    # Python 3.11.2, which the images have, writes an enum's member as a call of getattr.
    ("builtins", "getattr"): lambda _, name: metadata._MEM_FORMAT_ENCODING[name],
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _ALLOWED:
            raise pickle.UnpicklingError(f"it names {module}.{name}, which no checkpoint needs and which was not run")
        return _ALLOWED[module, name]


class _Reader(dcp.FileSystemReader):
    """A reader that is given the index, which it would unpickle freely. It reads tensors with `weights_only`."""

    def __init__(self, folder: Path, index: metadata.Metadata) -> None:
        super().__init__(folder)
        self._index = index

    def read_metadata(self) -> metadata.Metadata:
        return self._index


class _Planner(dcp.DefaultLoadPlanner):
    """A planner that reads plain values with `weights_only` too."""

    def load_bytes(self, read_item: ReadItem, value: io.BytesIO) -> None:
        name = read_item.dest_index.fqn
        if isinstance(self.original_state_dict[name], torch.Tensor):
            raise pickle.UnpicklingError(name)
        self.original_state_dict[name] = torch.load(value, weights_only=True)


class DcpFiles:
    """The files of one checkpoint. `entries` describes what it holds, by name."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        file = folder / ".metadata"
        try:
            self._index: metadata.Metadata = _Unpickler(io.BytesIO(file.read_bytes())).load()
            self.entries = dict(self._index.state_dict_metadata)
            for name in {place.relative_path for place in self._index.storage_data.values()}:
                if Path(name).name != name:
                    raise ValueError(f"it names {name}, which lies outside the checkpoint")
        except Exception as error:  # Unpickling raises anything.
            raise UserError(f"{file} cannot be read: {error}. Take another step.") from None

    def load(self, state: dict[str, Any], together: bool) -> None:
        """Read only what `state` names: fill its tensors, and replace its Nones.

        With `together`, all ranks call this, and all raise if one of them meets an object that is not allowed.
        """
        has_object = False
        try:
            with warnings.catch_warnings(), reading_float8_wrappers():
                warnings.filterwarnings("ignore", "torch.distributed is")
                # Each rank can tell what it must read. torch would still send every plan to rank 0 and back.
                dcp.load(state, storage_reader=_Reader(self._folder, self._index), planner=_Planner(), no_dist=True)
        except CheckpointException as error:
            has_object = any(isinstance(cause, pickle.UnpicklingError) for cause, _ in error.failures.values())
            if not has_object:
                raise
        if together:
            has_object = any(from_every_rank(has_object))
        if has_object:
            raise UserError(
                f"{self._folder} holds an object where a tensor or a plain value belongs. It was not loaded, "
                "because that could run code. Take another step."
            )
