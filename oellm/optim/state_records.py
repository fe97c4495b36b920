"""A Python value in a checkpoint, without pickling: its tensors, and a JSON layout of all that surrounds them.

The layout of None, a number or a text is that value. Any other layout is an object with a `kind`:

    list, tuple, set, deque, dict   `items`, each a layout; a dict's are (key, value) tuples
    parameter, dtype, device        `name`
    sharded                         a DTensor that is sharded `like` a parameter; each rank writes its shard
    gathered                        any other DTensor, stored whole, with the `axes` that were sharded
    tensor, array, generator        stored whole; a tensor that is not contiguous has its `strides`
    random, numpy_random            a generator of Python or of NumPy, whose one item is its state
"""

from __future__ import annotations

import collections
import hashlib
import json
import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from oellm.parallel.shards import local

_CONTAINERS = {kind.__name__: kind for kind in (list, tuple, set)}


class UnsavableError(Exception):
    """The value holds something that no checkpoint can. The message is a noun phrase for that thing."""


def sharded_key(name: str, number: int) -> str:
    """The checkpoint key of a record's sharded tensor. All ranks share it, also where each has its own record."""
    return f"{name.partition('@')[0]}/shared-{number}"


def whole_key(name: str, number: int) -> str:
    return f"{name}/{number}"


class Record:
    """One value, taken apart into its tensors and its layout."""

    def __init__(self, value: Any, parameters: Mapping[str, Tensor]) -> None:
        self._parameters = parameters
        self._names = {id(parameter): name for name, parameter in parameters.items()}
        self._last_parameter: dict[str, Tensor] = {}  # The one that was met last, whose state is likely to follow.
        self.sharded: list[Tensor] = []
        self.whole: list[Tensor] = []
        self.layout = self._describe(value)

    def fingerprint(self, with_shards: bool) -> str:
        tensors = self.whole + self.sharded if with_shards else self.whole
        digest = hashlib.sha256(json.dumps(self.layout).encode())
        for tensor in tensors:
            digest.update(local(tensor).cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes())
        return digest.hexdigest()[:16]

    def _describe(self, value: Any) -> Any:
        if isinstance(value, (np.ndarray, np.generic)):
            return self._add_whole(torch.from_numpy(np.array(value)), kind="array")
        if value is None or isinstance(value, (bool, int, float, str)):
            return value
        if id(value) in self._names:
            name = self._names[id(value)]
            self._last_parameter = {name: value}
            return {"kind": "parameter", "name": name}
        if isinstance(value, DTensor):
            return self._describe_dtensor(value)
        if isinstance(value, Tensor):
            layout = self._add_whole(value.detach(), kind="tensor", device=value.device.type)
            if not value.is_contiguous():  # A matrix product rounds differently in another memory order.
                layout["strides"] = list(torch.empty_like(value, device="meta").stride())
            return layout
        if type(value) is random.Random:
            return {"kind": "random", "items": [self._describe(value.getstate())]}
        if isinstance(value, np.random.Generator) and isinstance(value.bit_generator, np.random.PCG64):
            return {"kind": "numpy_random", "items": [self._describe(value.bit_generator.state)]}
        if isinstance(value, torch.Generator):
            return self._add_whole(value.get_state(), kind="generator", device=value.device.type)
        if isinstance(value, torch.dtype):
            return {"kind": "dtype", "name": str(value).removeprefix("torch.")}
        if isinstance(value, torch.device):
            return {"kind": "device", "name": value.type}
        if isinstance(value, dict):
            return {"kind": "dict", "items": [self._describe(pair) for pair in value.items()]}
        if isinstance(value, collections.deque):
            return {"kind": "deque", "items": [self._describe(item) for item in value], "maxlen": value.maxlen}
        for kind, container in _CONTAINERS.items():
            if isinstance(value, container):
                return {"kind": kind, "items": [self._describe(item) for item in value]}
        raise UnsavableError(f"an object of the class {type(value).__name__}")

    def _describe_dtensor(self, value: DTensor) -> dict[str, Any]:
        on_same_mesh = {
            name: parameter
            for name, parameter in {**self._last_parameter, **self._parameters}.items()
            if isinstance(parameter, DTensor) and parameter.device_mesh == value.device_mesh
        }
        if not on_same_mesh:
            raise UnsavableError("a DTensor on a mesh of its own")
        for name, parameter in on_same_mesh.items():
            if parameter.shape == value.shape and parameter.placements == value.placements:
                self.sharded.append(value.detach())
                return {"kind": "sharded", "number": len(self.sharded) - 1, "like": name}
        # What is left is small, such as Adafactor's means over rows.
        axes = [placement.dim if type(placement) is Shard else None for placement in value.placements]
        return self._add_whole(value.full_tensor().detach(), kind="gathered", like=next(iter(on_same_mesh)), axes=axes)

    def _add_whole(self, tensor: Tensor, **layout: Any) -> dict[str, Any]:
        self.whole.append(tensor)
        return {**layout, "number": len(self.whole) - 1}


class StoredRecord:
    """The way back from a layout to its value: fill `tensors` from the checkpoint, then ask for `value()`."""

    def __init__(self, name: str, layout: Any, stored: Mapping[str, Any], parameters: Mapping[str, Tensor]) -> None:
        """`name` begins the record's checkpoint keys, and `stored` has the checkpoint's metadata by key."""
        self._name = name
        self._layout = layout
        self._parameters = parameters
        self.tensors: dict[str, Tensor] = {}
        self._allocate(layout, stored)

    def value(self) -> Any:
        return self._build(self._layout)

    def _allocate(self, layout: Any, stored: Mapping[str, Any]) -> None:
        if not isinstance(layout, dict):
            return
        for item in layout.get("items", ()):
            self._allocate(item, stored)
        if "number" in layout:
            key = self._key(layout)
            dtype = stored[key].properties.dtype
            if layout["kind"] == "sharded":
                self.tensors[key] = torch.zeros_like(self._parameters[layout["like"]], dtype=dtype)
            else:
                self.tensors[key] = torch.zeros(stored[key].size, dtype=dtype)

    def _key(self, layout: dict[str, Any]) -> str:
        if layout["kind"] == "sharded":
            return sharded_key(self._name, layout["number"])
        return whole_key(self._name, layout["number"])

    def _build(self, layout: Any) -> Any:
        if not isinstance(layout, dict):
            return layout
        kind = layout["kind"]
        if "items" in layout:
            return _container(layout, [self._build(item) for item in layout["items"]])
        if kind == "parameter":
            return self._parameters.get(layout["name"])
        if kind == "dtype":
            return getattr(torch, layout["name"])
        if kind == "device":
            return self._device(layout["name"])

        tensor = self.tensors[self._key(layout)]
        if kind == "sharded":
            return tensor
        if kind == "gathered":
            return self._distribute(tensor, layout)
        if kind == "array":
            return tensor.numpy()[()]  # Without an axis, it was one of NumPy's scalars.
        if kind == "generator":
            return torch.Generator(self._device(layout["device"])).set_state(tensor)
        device = self._device(layout["device"])
        if "strides" in layout:
            return torch.empty_strided(tensor.shape, layout["strides"], dtype=tensor.dtype, device=device).copy_(tensor)
        return tensor.to(device)

    def _distribute(self, whole: Tensor, layout: dict[str, Any]) -> DTensor:
        mesh = self._parameters[layout["like"]].device_mesh  # type: ignore[attr-defined]
        axes = layout["axes"]
        if len(axes) != mesh.ndim:  # The parallelism has changed.
            axes = [None] * mesh.ndim
        placements = [Replicate() if axis is None else Shard(axis) for axis in axes]
        return distribute_tensor(whole, mesh, placements, src_data_rank=None)

    def _device(self, device_type: str) -> torch.device:
        """What lay on an accelerator goes to this rank's device."""
        if device_type == "cpu":
            return torch.device("cpu")
        return local(next(iter(self._parameters.values()))).device


def _container(layout: dict[str, Any], items: list[Any]) -> Any:
    if layout["kind"] == "deque":
        return collections.deque(items, layout["maxlen"])
    if layout["kind"] == "random":
        generator = random.Random()
        generator.setstate(items[0])
        return generator
    if layout["kind"] == "numpy_random":
        bits = np.random.PCG64()
        bits.state = items[0]
        return np.random.Generator(bits)
    if layout["kind"] == "dict":
        return dict(items)
    return _CONTAINERS[layout["kind"]](items)
