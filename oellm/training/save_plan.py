"""What the first rank works out for a save: who writes each piece, and the index that says where each lies.

torch's planner exchanges and checks several objects for every shard of every tensor, which takes minutes at 512 shards.
Here a piece is a few numbers until the index is written. The index is the one that torch would write.
"""

from __future__ import annotations

import functools
import json
import math
import pickle
import sys
import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.distributed.checkpoint import filesystem, metadata
from torch.distributed.checkpoint.planner import WriteItem
from torch.distributed.checkpoint.storage import WriteResult

from oellm.errors import RunError


def pack(value: Any) -> bytes:
    """A message between ranks. It is JSON, since a pickle would run whatever arrives."""
    return zlib.compress(json.dumps(value).encode(), level=1)


def unpack(message: bytes) -> Any:
    return json.loads(zlib.decompress(message))


def describe_items(items: Sequence[WriteItem], paths: Mapping[str, Sequence[Any]]) -> bytes:
    """The message that says what a rank holds. `paths` has the way to each name through nested containers."""
    regions: dict[_Region | None, int] = {}  # Most are common to many tensors, so they are sent once, and numbered.
    pieces = [(item.index.fqn, regions.setdefault(_region_of(item), len(regions))) for item in items]
    nested = {name: path for name, path in paths.items() if tuple(path) != (name,)}
    return pack({"regions": [region and vars(region) for region in regions], "pieces": pieces, "nested": nested})


def describe_results(items: Sequence[WriteItem], results: Sequence[WriteResult]) -> bytes:
    """The message that says where a rank has written its items."""
    places = {result.index: result.storage_data for result in results}
    ordered = [places[item.index] for item in items]
    return pack([(place.relative_path, place.offset, place.length) for place in ordered])


@dataclass(frozen=True)
class _Region:
    """The part of a tensor that a rank holds."""

    dtype: str
    whole: Sequence[int]
    offsets: Sequence[int]
    sizes: Sequence[int]


def _region_of(item: WriteItem) -> _Region | None:
    data = item.tensor_data
    if data is None:
        return None
    dtype = str(data.properties.dtype).removeprefix("torch.")
    return _Region(dtype, tuple(data.size), tuple(data.chunk.offsets), tuple(data.chunk.sizes))


class _Chunk:
    """A region as the index has it. There is one object for each region, which all tensors of that shape share."""

    def __init__(self, region: _Region) -> None:
        self.properties = metadata.TensorProperties(getattr(torch, region.dtype))
        self.whole = torch.Size(region.whole)
        self.stored = metadata.ChunkStorageMetadata(torch.Size(region.offsets), torch.Size(region.sizes))
        self.elements = math.prod(region.sizes)
        self.bytes = self.elements * self.properties.dtype.itemsize
        # A tensor with fewer rows than shards has empty ones, and their offsets may be those of a full one.
        self.is_needless = self.elements == 0 and math.prod(region.whole) > 0


@dataclass
class _Share:
    """What one rank writes: the numbers of its items, and each one's key in the index."""

    numbers: list[int] = field(default_factory=list)
    keys: list[metadata.MetadataIndex] = field(default_factory=list)


class GlobalPlan:
    """Made from every rank's `describe_items`. It serves all saves until one of those changes."""

    def __init__(self, descriptions: Sequence[bytes]) -> None:
        self._shares = [_Share() for _ in descriptions]
        self._entries: dict[str, Any] = {}
        self._paths: dict[str, tuple[Any, ...]] = {}
        self._missing_elements: dict[str, int] = {}
        self._last_results: Sequence[bytes] = ()
        self._last_index = b""
        self._deal_out(descriptions)
        for name, missing in self._missing_elements.items():
            if missing:
                raise RunError(f"the ranks' pieces of {name} do not make up one tensor")

    def shares(self) -> list[bytes]:
        """For each rank, the message that says which of its items it writes."""
        return [pack(share.numbers) for share in self._shares]

    def index(self, results: Sequence[bytes]) -> bytes:
        """The content of `.metadata`, from every rank's `describe_results`.

        Tensors of the same shapes land at the same places, so the last save's index usually serves again.
        """
        if results != self._last_results:
            places = {}
            for share, message in zip(self._shares, results, strict=True):
                for key, (file, offset, length) in zip(share.keys, unpack(message), strict=True):
                    places[key] = filesystem._StorageInfo(sys.intern(file), offset, length)
            index = metadata.Metadata(
                self._entries, self._paths, places, metadata.StorageMeta(), filesystem.CURRENT_DCP_VERSION
            )
            self._last_index = pickle.dumps(index)
            self._last_results = results
        return self._last_index

    def _deal_out(self, descriptions: Sequence[bytes]) -> None:
        """Give each piece to the one of its holders that has the least to write so far."""
        replicas = defaultdict(list)  # Ranks that hold the same pieces, whose description is read once.
        for rank, description in enumerate(descriptions):
            replicas[description].append(rank)
        chunk_of = functools.cache(_Chunk)
        holders: dict[tuple[str, _Chunk | None], list[int]] = defaultdict(list)
        numbers: list[dict[str, int]] = [{} for _ in descriptions]  # By rank, the number of each name's item.
        for description, ranks in replicas.items():
            held = unpack(description)
            chunks = [region and chunk_of(_parsed(region)) for region in held["regions"]]
            self._paths.update({name: tuple(path) for name, path in held["nested"].items()})
            own_numbers = {}
            for number, (given_name, region_number) in enumerate(held["pieces"]):
                name = sys.intern(given_name)
                own_numbers[name] = number
                holders[name, chunks[region_number]] += ranks
            for rank in ranks:
                numbers[rank] = own_numbers

        loads = [0] * len(descriptions)
        for (name, chunk), ranks in holders.items():
            if chunk and chunk.is_needless:
                continue
            writer = min(ranks, key=loads.__getitem__)
            loads[writer] += chunk.bytes if chunk else 1
            self._shares[writer].numbers.append(numbers[writer][name])
            self._shares[writer].keys.append(self._enter(name, chunk))

    def _enter(self, name: str, chunk: _Chunk | None) -> metadata.MetadataIndex:
        """Add a piece to its entry of the index, and return its key there. A plain value has no chunk."""
        entry = self._entries.get(name)
        if entry is None:
            self._paths.setdefault(name, (name,))
            if chunk is None:
                self._entries[name] = metadata.BytesStorageMetadata()
                return metadata.MetadataIndex(name)
            entry = self._entries[name] = metadata.TensorStorageMetadata(chunk.properties, chunk.whole, [])
            self._missing_elements[name] = chunk.whole.numel()
        if chunk is None or getattr(entry, "size", None) != chunk.whole:
            raise RunError(f"the ranks disagree on the shape of {name}")
        entry.chunks.append(chunk.stored)
        self._missing_elements[name] -= chunk.elements
        key = metadata.MetadataIndex(name)
        vars(key)["offset"] = chunk.stored.offsets  # The constructor would copy them, and each copy would be pickled.
        return key


def _parsed(region: Mapping[str, Any]) -> _Region:
    return _Region(region["dtype"], tuple(region["whole"]), tuple(region["offsets"]), tuple(region["sizes"]))
