"""Weights that are gathered in float8. torchao wraps each in a tensor class of its own, around the float32 values.

A checkpoint holds only those values. Earlier releases stored the wrapper, which is read here without torchao.
"""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

_WRAPPER = "WeightWithDynamicFloat8CastTensor"


def without_float8_wrapper(value: Any) -> Any:
    if type(value).__name__ == _WRAPPER or isinstance(value, _StoredWrapper):
        return value._tensor
    return value


def reading_float8_wrappers() -> AbstractContextManager[None]:
    """Inside this, `torch.load` builds the stand-ins below where a file names torchao's classes."""
    return torch.serialization.safe_globals(
        [
            (_StoredWrapper, f"torchao.float8.fsdp_utils.{_WRAPPER}"),
            (_StoredSettings, "torchao.float8.float8_training_tensor.LinearMMConfig"),
            (_StoredSettings, "torchao.float8.float8_training_tensor.ScaledMMConfig"),
        ]
    )


class _StoredWrapper(Tensor):
    """Every operation on it is one on the values inside."""

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return func(*tree_map(without_float8_wrapper, args), **tree_map(without_float8_wrapper, kwargs or {}))


class _StoredSettings(tuple):
    """One of torchao's named tuples."""

    def __new__(cls, *fields: Any) -> _StoredSettings:
        return super().__new__(cls, fields)
