"""All that a plug-in's optimiser remembers, wherever it keeps it: for a parameter, in a group, or as an attribute.

Each of these is a *record*. A checkpoint holds its tensors, and as JSON the containers and numbers around them, so
nothing is pickled. Of groups and attributes only what the steps have changed is saved: the rest are settings, which
come from the job.
"""

from __future__ import annotations

import collections
import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.optim import Optimizer

from oellm.errors import UserError
from oellm.parallel.collectives import from_every_rank
from oellm.parallel.shards import local
from oellm.weights.dcp_files import DcpFiles

PREFIX = "optimizer.plugin."
_LAYOUT = "/layout"
_CONTAINERS = {kind.__name__: kind for kind in (list, tuple, set)}
_NOT_STATE_OF_A_GROUP = ("params", "names", "lr")
_NOT_STATE_OF_AN_OPTIMIZER = ("state", "param_groups", "defaults", "found_inf", "_step_count", "_opt_called")


class PluginState:
    """Built with the optimisers, before their first step."""

    def __init__(self, optimizers: Sequence[Optimizer], parameters: Mapping[str, Tensor]) -> None:
        self._optimizers, self._parameters = list(_with_inner_ones(optimizers)), parameters
        self._at_start = {name: self._fingerprints(owner, skipped) for name, owner, skipped in self._settings()}

    def _settings(self) -> Iterator[tuple[str, MutableMapping[str, Any], Sequence[str]]]:
        """The places that hold settings and state side by side, each named after a parameter that it serves."""
        names = {parameter: name for name, parameter in self._parameters.items()}
        for number, optimizer in enumerate(self._optimizers):
            groups = [group for group in optimizer.param_groups if group["params"] and group["params"][0] in names]
            for group in groups:
                yield f"{number}.group.{names[group['params'][0]]}", group, _NOT_STATE_OF_A_GROUP
            if groups:
                yield (
                    f"{number}.attributes.{names[groups[0]['params'][0]]}",
                    vars(optimizer),
                    _NOT_STATE_OF_AN_OPTIMIZER,
                )

    def _fingerprints(self, owner: Mapping[str, Any], skipped: Sequence[str]) -> dict[str, str]:
        """Functions and other objects have none: they are taken for settings."""
        found = {}
        for key, value in owner.items():
            if key not in skipped:
                record = _Record(self._parameters)
                try:
                    found[key] = record.fingerprint(record.describe(value), with_shards=True)
                except TypeError:
                    continue
        return found

    def _values(self) -> Iterator[tuple[str, Any]]:
        names = {parameter: name for name, parameter in self._parameters.items()}
        for number, optimizer in enumerate(self._optimizers):
            for key, state in optimizer.state.items():  # Most keys are parameters.
                name = names.get(key) or f"of.{key}"
                yield f"{number}.state.{name}", (key, state)
        settings = list(self._settings())
        changed = {}
        for name, owner, skipped in settings:
            now, before = self._fingerprints(owner, skipped), self._at_start.get(name, {})
            changed[name] = [key for key in now if now[key] != before.get(key)]
        every_rank = from_every_rank(changed)  # A sharded value may have changed on some ranks only.
        for name, owner, _ in settings:
            keys = sorted({key for own in every_rank for key in own.get(name, ()) if key in owner})
            yield name, {key: owner[key] for key in keys}

    def entries(self) -> dict[str, Any]:
        """All ranks call this together."""
        records = {}
        for name, value in self._values():
            record = _Record(self._parameters)
            try:
                records[name] = record, record.describe(value)
            except TypeError as error:
                raise UserError(
                    f"The plug-in's optimiser keeps {error} in its state, which no checkpoint can hold. "
                    "Keep tensors, arrays, numbers and texts there, in dictionaries, lists and tuples."
                ) from None
        every_rank = from_every_rank({name: record.fingerprint(layout) for name, (record, layout) in records.items()})
        entries: dict[str, Any] = {}
        for name, (record, layout) in records.items():
            is_alike = len({own[name] for own in every_rank if name in own}) == 1
            own_name = name if is_alike else name + _rank_suffix()
            entries[PREFIX + own_name + _LAYOUT] = json.dumps(layout)
            entries |= {f"{PREFIX}{name}/shared-{number}": tensor for number, tensor in enumerate(record.sharded)}
            entries |= {f"{PREFIX}{own_name}/{number}": tensor for number, tensor in enumerate(record.whole)}
        return entries

    def load(self, files: DcpFiles) -> None:
        """All ranks call this together."""
        wanted = self._wanted_records(files)
        layouts: dict[str, Any] = {PREFIX + name + _LAYOUT: None for name in wanted.values()}
        files.load(layouts, together=True)
        tensors: dict[str, Tensor] = {}
        builders = {
            place: self._builder(json.loads(layouts[PREFIX + name + _LAYOUT]), PREFIX + name, files, tensors)
            for place, name in wanted.items()
        }
        files.load(tensors, together=True)
        settings = {name: owner for name, owner, _ in self._settings()}
        for place, build in builders.items():
            if place in settings:
                settings[place].update(build())
            else:
                owner, state = build()
                self._optimizers[int(place.partition(".")[0])].state[owner] = state

    def _wanted_records(self, files: DcpFiles) -> dict[str, str]:
        """For each place of this rank's optimisers, the stored record that fills it."""
        stored = {key[len(PREFIX) : -len(_LAYOUT)] for key in files.entries if key.endswith(_LAYOUT)}
        plain = dict.fromkeys(sorted({name.partition("@")[0] for name in stored}))
        wanted = {}
        for name in plain:
            _, kind, owner = name.split(".", 2)
            if kind == "state" and (owner in self._parameters or owner.startswith("of.")):
                wanted[name] = name
        for place, owner, _ in self._settings():
            # On other ranks the groups may be cut otherwise. Any record of the same parameters then serves.
            start = ".".join(place.split(".")[:2]) + "."
            members = [start + member for member in owner.get("names", ())]
            others = [name for name in plain if name.startswith(start)] if ".attributes." in start else []
            if found := next((name for name in (place, *members, *others) if name in plain), None):
                wanted[place] = found
        for place, name in wanted.items():
            wanted[place] = name if name in stored else name + _rank_suffix()
            if wanted[place] not in stored:
                raise UserError(
                    f"The plug-in's optimiser keeps plain tensors that differ between the ranks ({name}), "
                    "so the run resumes only on as many ranks as it had."
                )
        return wanted

    def _builder(self, layout: Any, name: str, files: DcpFiles, tensors: dict[str, Tensor]) -> Callable[[], Any]:
        """Adds room for the record's tensors to `tensors`. The result gives the value once those are read."""
        if not isinstance(layout, dict):
            return lambda: layout
        kind = layout["kind"]
        if "items" in layout:
            items = [self._builder(item, name, files, tensors) for item in layout["items"]]
            return lambda: _container(layout, [build() for build in items])
        if kind == "parameter":
            return lambda: self._parameters.get(layout["name"])
        if kind in ("dtype", "device"):
            return lambda: getattr(torch, layout["name"]) if kind == "dtype" else self._device(layout["name"])
        if kind == "sharded":
            key = f"{name.partition('@')[0]}/shared-{layout['number']}"
            like = self._parameters[layout["like"]]
            stored: Any = files.entries[key]
            tensors[key] = torch.zeros_like(like, dtype=stored.properties.dtype)
        else:
            key = f"{name}/{layout['number']}"
            entry: Any = files.entries[key]
            tensors[key] = torch.zeros(entry.size, dtype=entry.properties.dtype)
        return lambda: self._from_tensor(layout, tensors[key])

    def _device(self, kind: str) -> torch.device:
        return torch.device("cpu") if kind == "cpu" else local(next(iter(self._parameters.values()))).device

    def _from_tensor(self, layout: dict[str, Any], tensor: Tensor) -> Any:
        kind = layout["kind"]
        if kind == "array":
            return tensor.numpy()[()]  # Without an axis, it was one of NumPy's numbers.
        if kind == "generator":
            return torch.Generator(self._device(layout["device"])).set_state(tensor)
        if kind == "gathered":
            mesh = self._parameters[layout["like"]].device_mesh  # type: ignore[attr-defined]
            axes = layout["axes"] if len(layout["axes"]) == mesh.ndim else [None] * mesh.ndim
            placements = [Replicate() if axis is None else Shard(axis) for axis in axes]
            return distribute_tensor(tensor, mesh, placements, src_data_rank=None)
        return tensor.to(self._device(layout["device"])) if kind == "tensor" else tensor


class _Record:
    """One value, taken apart into its tensors and a layout that JSON can hold."""

    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        self._parameters = parameters
        self._names = {id(parameter): name for name, parameter in parameters.items()}
        self._owner: dict[str, Tensor] = {}  # The parameter that was met last, whose state is likely to follow.
        self.sharded: list[Tensor] = []  # Cut as a parameter is.
        self.whole: list[Tensor] = []

    def describe(self, value: Any) -> Any:
        """Raises TypeError for what no checkpoint can hold."""
        if isinstance(value, (np.ndarray, np.generic)):
            return self._add_whole(torch.from_numpy(np.array(value)), kind="array")
        if value is None or isinstance(value, (bool, int, float, str)):
            return value
        if id(value) in self._names:
            self._owner = {self._names[id(value)]: value}
            return {"kind": "parameter", "name": self._names[id(value)]}
        if isinstance(value, DTensor):
            return self._describe_distributed(value)
        if isinstance(value, Tensor):
            return self._add_whole(value.detach(), kind="tensor", device=value.device.type)
        if isinstance(value, torch.Generator):
            return self._add_whole(value.get_state(), kind="generator", device=value.device.type)
        if isinstance(value, torch.dtype):
            return {"kind": "dtype", "name": str(value).removeprefix("torch.")}
        if isinstance(value, torch.device):
            return {"kind": "device", "name": value.type}
        if isinstance(value, dict):
            return {"kind": "dict", "items": [self.describe(pair) for pair in value.items()]}
        if isinstance(value, collections.deque):
            return {"kind": "deque", "items": [self.describe(item) for item in value], "maxlen": value.maxlen}
        for name, container in _CONTAINERS.items():
            if isinstance(value, container):
                return {"kind": name, "items": [self.describe(item) for item in value]}
        raise TypeError(f"an object of the class {type(value).__name__}")

    def _describe_distributed(self, value: DTensor) -> dict[str, Any]:
        candidates = [*self._owner.items(), *self._parameters.items()]
        on_mesh = [(name, p) for name, p in candidates if isinstance(p, DTensor) and p.device_mesh == value.device_mesh]
        for name, parameter in on_mesh:
            if (parameter.shape, parameter.placements) == (value.shape, value.placements):
                self.sharded.append(value.detach())
                return {"kind": "sharded", "number": len(self.sharded) - 1, "like": name}
        if not on_mesh:
            raise TypeError("a DTensor on a mesh of its own")
        # Such as the row means of a factored moment, which are small.
        axes = [placement.dim if type(placement) is Shard else None for placement in value.placements]
        return self._add_whole(value.full_tensor().detach(), kind="gathered", like=on_mesh[0][0], axes=axes)

    def _add_whole(self, tensor: Tensor, **layout: Any) -> dict[str, Any]:
        self.whole.append(tensor)
        return {**layout, "number": len(self.whole) - 1}

    def fingerprint(self, layout: Any, with_shards: bool = False) -> str:
        digest = hashlib.sha256(json.dumps(layout).encode())
        for tensor in [*self.whole, *(self.sharded if with_shards else ())]:
            digest.update(local(tensor).cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes())
        return digest.hexdigest()[:16]


def _container(layout: dict[str, Any], items: list[Any]) -> Any:
    if layout["kind"] == "deque":
        return collections.deque(items, layout["maxlen"])
    return dict(items) if layout["kind"] == "dict" else _CONTAINERS[layout["kind"]](items)


def _rank_suffix() -> str:
    return f"@rank-{dist.get_rank()}-of-{dist.get_world_size()}"


def _with_inner_ones(optimizers: Sequence[Optimizer]) -> Iterator[Optimizer]:
    """A wrapper such as Lookahead holds the optimiser that it wraps."""
    for optimizer in optimizers:
        yield optimizer
        held = [item for value in vars(optimizer).values() for item in (value if isinstance(value, list) else [value])]
        yield from _with_inner_ones([item for item in held if isinstance(item, Optimizer)])
