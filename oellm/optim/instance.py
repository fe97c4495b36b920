"""One object of a published optimizer: its steps, its random numbers, its averaged weights and its state."""

from __future__ import annotations

import contextlib
import hashlib
import json
import random
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from oellm.optim.plugin_state import NEVER_STATE, with_wrapped
from oellm.optim.published import Member, Published
from oellm.optim.state_records import Record, StoredRecord, UnsavableError, whole_key

_PREFIX = "optimizer.whole."
_ABSENT = object()


class Instance:
    """What it computes depends on its name, its tensors and the seed, and never on the rank that runs it."""

    def __init__(self, name: str, published: Published, members: Sequence[Member], lr: float, seed: int) -> None:
        """The weights must have their values, since a constructor may read them. `lr` is the schedule's peak."""
        self.weights = {member.name: member.weight for member in members}
        self._name = name
        self._seed = seed
        self._updates = 0
        self._seed_generators()
        self.optimizer = published.build(members, lr)
        self._layouts_at_start = [
            {key: record.layout for key, record in self._records(items).items()} for items in self._namespaces()
        ]
        if has_average(self.optimizer):
            self.optimizer.train()  # type: ignore[attr-defined]

    def step(self, lr: float) -> None:
        """Update the weights from their gradients, and free those. Call it within `keeping_generators`."""
        self._updates += 1
        self._seed_generators()
        for group in self.optimizer.param_groups:
            group["lr"] = lr * group["lr_factor"]
        self.optimizer.step()
        for weight in self.weights.values():
            weight.grad = None

    def averages(self) -> dict[str, Tensor]:
        """A schedule-free optimizer's averaged weights. It leaves rounding errors in `weights`, so fill them anew."""
        optimizer: Any = self.optimizer
        optimizer.eval()
        averages = {name: weight.detach().clone() for name, weight in self.weights.items()}
        optimizer.train()
        return averages

    def _seed_generators(self) -> None:
        digest = hashlib.sha256(f"{self._seed} {self._name} {self._updates}".encode()).digest()
        seed = int.from_bytes(digest[:4], "little")
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        if next(iter(self.weights.values())).is_cuda:
            torch.cuda.manual_seed(seed)

    # The rest saves and loads its state. Groups and attributes also hold settings, which must come from the job.
    # So of those, only tensors and what has changed since the constructor are saved.

    @property
    def layout_key(self) -> str:
        return f"{_PREFIX}{self._name}/layout"

    def entries(self) -> dict[str, Any]:
        """Its entries of a checkpoint."""
        namespaces = []
        for items, at_start in zip(self._namespaces(), self._layouts_at_start, strict=True):
            records = self._records(items)
            # A tensor is no setting, even if it has not changed: the constructor may have made it from the weights.
            keys = [key for key, each in records.items() if each.whole or each.layout != at_start.get(key, _ABSENT)]
            namespaces.append({key: items[key] for key in keys})
        states = [list(optimizer.state.items()) for optimizer in with_wrapped([self.optimizer])]
        record = Record({"updates": self._updates, "states": states, "namespaces": namespaces}, self.weights)
        tensors = {whole_key(_PREFIX + self._name, number): tensor for number, tensor in enumerate(record.whole)}
        return {self.layout_key: json.dumps(record.layout), **tensors}

    def stored_record(self, layout: str, stored: Mapping[str, Any]) -> StoredRecord:
        return StoredRecord(_PREFIX + self._name, json.loads(layout), stored, self.weights)

    def restore(self, record: StoredRecord) -> None:
        """Take the state from a record whose tensors are filled."""
        value = record.value()
        self._updates = value["updates"]
        for optimizer, state in zip(with_wrapped([self.optimizer]), value["states"], strict=True):
            optimizer.state.update(state)
        for items, saved in zip(self._namespaces(), value["namespaces"], strict=True):
            items.update(saved)

    def _namespaces(self) -> Iterator[MutableMapping[str, Any]]:
        for optimizer in with_wrapped([self.optimizer]):
            yield from optimizer.param_groups
            yield vars(optimizer)

    def _records(self, items: Mapping[str, Any]) -> dict[str, Record]:
        records = {}
        for key, value in items.items():
            if key not in NEVER_STATE["group"] + NEVER_STATE["attributes"]:
                with contextlib.suppress(UnsavableError):  # Functions and other objects are taken for settings.
                    records[key] = Record(value, self.weights)
        return records


def has_average(optimizer: Optimizer) -> bool:
    """Whether it is schedule-free: `eval()` moves the weights to their average, and `train()` moves them back."""
    return callable(getattr(optimizer, "eval", None)) and callable(getattr(optimizer, "train", None))


@contextlib.contextmanager
def keeping_generators(device: torch.device) -> Iterator[None]:
    """Instances seed the global generators. Afterwards those continue as if nothing had drawn from them."""
    of_python = random.getstate()
    of_numpy = np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)
