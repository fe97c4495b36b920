"""Saving and loading the state of a plug-in's optimizer, wherever it keeps it.

Each place is one record (see `state_records`), named after the optimizer's number and a parameter:

    <number>.state.<parameter>        an item of `optimizer.state`; `of.<key>` where its key is no parameter
    <number>.group.<parameter>        the parameter group that begins with this parameter
    <number>.attributes.<parameter>   the optimizer's attributes

Of groups and attributes only what the steps have changed is saved. The rest are settings, which come from the job.
A record that differs between the ranks is saved by each, with `@rank-R-of-N` after its name.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Collection, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from oellm.errors import UserError
from oellm.optim.state_records import Record, StoredRecord, UnsavableError, sharded_key, whole_key
from oellm.parallel.collectives import from_every_rank
from oellm.weights.dcp_files import DcpFiles

_PREFIX = "optimizer.plugin."
_LAYOUT = "/layout"
NEVER_STATE = {
    "group": ("params", "names", "lr"),
    "attributes": ("state", "param_groups", "defaults", "found_inf", "_step_count", "_opt_called"),
}


@dataclass(frozen=True)
class _Namespace:
    """A parameter group, or an optimizer's attributes. Both hold settings and state side by side."""

    optimizer_number: int
    kind: str  # "group" or "attributes"
    first_parameter: str
    items: MutableMapping[str, Any]

    @property
    def prefix(self) -> str:
        return f"{self.optimizer_number}.{self.kind}."

    @property
    def name(self) -> str:
        return self.prefix + self.first_parameter

    def find_among(self, stored_names: Collection[str]) -> str | None:
        """The stored record that fills it. Under another parallelism, that may be named after another parameter."""
        candidates = [self.name]
        candidates += [self.prefix + member for member in self.items.get("names", ())]
        if self.kind == "attributes":
            candidates += sorted(name for name in stored_names if name.startswith(self.prefix))
        for name in candidates:
            if name in stored_names:
                return name
        return None


def has_plugin_state(files: DcpFiles) -> bool:
    """False for a checkpoint that has a plug-in's state by parameter only, in the form of AdamW's."""
    return any(key.startswith(_PREFIX) for key in files.entries)


class PluginState:
    """The state of a plug-in's optimizers. Build it before their first step, when all they hold are settings."""

    def __init__(self, optimizers: Sequence[Optimizer], parameters: Mapping[str, Tensor]) -> None:
        self._optimizers = list(with_wrapped(optimizers))
        self._parameters = parameters
        self._names = {parameter: name for name, parameter in parameters.items()}
        self._at_start = {namespace.name: self._fingerprints(namespace) for namespace in self._namespaces()}

    def entries(self) -> dict[str, Any]:
        """The entries for a checkpoint. All ranks call this together."""
        values = self._state_items() | self._changed_items()
        try:
            records = {name: Record(value, self._parameters) for name, value in values.items()}
        except UnsavableError as error:
            raise UserError(
                f"The plug-in's optimizer keeps {error} in its state, which no checkpoint can hold. "
                "Keep tensors, arrays, numbers and texts there, in dictionaries, lists and tuples."
            ) from None
        every_rank = from_every_rank({name: record.fingerprint(with_shards=False) for name, record in records.items()})

        entries: dict[str, Any] = {}
        for name, record in records.items():
            key = _PREFIX + name
            versions = {fingerprints[name] for fingerprints in every_rank if name in fingerprints}
            if len(versions) > 1:
                key += _rank_suffix()
            entries[key + _LAYOUT] = json.dumps(record.layout)
            entries |= {sharded_key(key, number): tensor for number, tensor in enumerate(record.sharded)}
            entries |= {whole_key(key, number): tensor for number, tensor in enumerate(record.whole)}
        return entries

    def load(self, files: DcpFiles) -> None:
        """Read the state from a checkpoint. All ranks call this together."""
        keys = self._keys_to_load(files)
        layouts: dict[str, Any] = {key + _LAYOUT: None for key in keys.values()}
        files.load(layouts, together=True)
        records = {
            name: StoredRecord(key, json.loads(layouts[key + _LAYOUT]), files.entries, self._parameters)
            for name, key in keys.items()
        }
        _load_tensors(files, list(records.values()))

        namespaces = {namespace.name: namespace for namespace in self._namespaces()}
        for name, record in records.items():
            if name in namespaces:
                namespaces[name].items.update(record.value())
            else:
                optimizer = self._optimizers[int(name.partition(".")[0])]
                state_key, state = record.value()
                optimizer.state[state_key] = state

    def _namespaces(self) -> Iterator[_Namespace]:
        for number, optimizer in enumerate(self._optimizers):
            first_parameters = []
            for group in optimizer.param_groups:
                if group["params"] and group["params"][0] in self._names:
                    first_parameters.append(self._names[group["params"][0]])
                    yield _Namespace(number, "group", first_parameters[-1], group)
            if first_parameters:
                yield _Namespace(number, "attributes", first_parameters[0], vars(optimizer))

    def _fingerprints(self, namespace: _Namespace) -> dict[str, str]:
        fingerprints = {}
        for key, value in namespace.items.items():
            if key not in NEVER_STATE[namespace.kind]:
                with contextlib.suppress(UnsavableError):  # Functions and other objects are taken for settings.
                    fingerprints[key] = Record(value, self._parameters).fingerprint(with_shards=True)
        return fingerprints

    def _state_items(self) -> dict[str, Any]:
        """Each (key, value) of `optimizer.state`, by the name of its record."""
        items = {}
        for number, optimizer in enumerate(self._optimizers):
            for key, state in optimizer.state.items():
                owner = self._names.get(key) or f"of.{key}"
                items[f"{number}.state.{owner}"] = (key, state)
        return items

    def _changed_items(self) -> dict[str, Any]:
        """What the steps have changed in each group and among the attributes, by the name of its record."""
        namespaces = list(self._namespaces())
        changed_here = {}
        for namespace in namespaces:
            before = self._at_start.get(namespace.name, {})
            now = self._fingerprints(namespace)
            changed_here[namespace.name] = [key for key in now if now[key] != before.get(key)]
        every_rank = from_every_rank(changed_here)  # A sharded value may have changed on some ranks only.

        items = {}
        for namespace in namespaces:
            keys = {key for changed in every_rank for key in changed.get(namespace.name, ())}
            items[namespace.name] = {key: namespace.items[key] for key in sorted(keys) if key in namespace.items}
        return items

    def _keys_to_load(self, files: DcpFiles) -> dict[str, str]:
        """For each record of this rank's optimizers, how the keys of the stored record that fills it begin."""
        stored = {key.removesuffix(_LAYOUT) for key in files.entries if key.endswith(_LAYOUT)}
        stored_names = {key.removeprefix(_PREFIX).partition("@")[0] for key in stored}
        sources = {}
        for name in sorted(stored_names):
            _, kind, owner = name.split(".", 2)
            if kind == "state" and (owner in self._parameters or owner.startswith("of.")):
                sources[name] = name
        for namespace in self._namespaces():
            if source := namespace.find_among(stored_names):
                sources[namespace.name] = source

        keys = {}
        for name, source in sources.items():
            key = _PREFIX + source
            if key not in stored:
                key += _rank_suffix()
            if key not in stored:
                raise UserError(
                    f"The plug-in's optimizer keeps plain tensors that differ between the ranks ({source}), "
                    "so the run resumes only on as many ranks as it had."
                )
            keys[name] = key
        return keys


def _load_tensors(files: DcpFiles, records: Sequence[StoredRecord]) -> None:
    """One stored record may fill several groups, which then share its tensors."""
    tensors = {key: tensor for record in records for key, tensor in record.tensors.items()}
    files.load(tensors, together=True)
    for record in records:
        record.tensors = tensors


def _rank_suffix() -> str:
    return f"@rank-{dist.get_rank()}-of-{dist.get_world_size()}"


def with_wrapped(optimizers: Sequence[Optimizer]) -> Iterator[Optimizer]:
    """Each optimizer, followed by those that it holds, as a wrapper such as Lookahead does."""
    for optimizer in optimizers:
        yield optimizer
        for value in vars(optimizer).values():
            held = value if isinstance(value, list) else [value]
            yield from with_wrapped([item for item in held if isinstance(item, Optimizer)])
