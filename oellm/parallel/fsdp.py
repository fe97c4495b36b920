"""FSDP2: each rank holds a shard of every weight, and gathers a block's weights to compute with them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard

from oellm.models.decoder import Decoder
from oellm.models.experts import MixtureOfExperts
from oellm.parallel.shards import local
from oellm.parallel.titan import many_ranks
from oellm.parallel.titan.meshes import Meshes


@dataclass(frozen=True)
class FsdpSettings:
    """The keys of `[parallelism]` that trade memory for communication."""

    fsdp_reshard_after_forward: str
    reduce_once_per_step: bool


def mixtures(module: nn.Module) -> list[MixtureOfExperts]:
    return [child for child in module.modules() if isinstance(child, MixtureOfExperts)]


def apply_fsdp(model: Decoder, meshes: Meshes, settings: FsdpSettings, compute_dtype: torch.dtype) -> None:
    # The inputs are not cast, so that the RoPE table stays in float32.
    precision = MixedPrecisionPolicy(compute_dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    policy = settings.fsdp_reshard_after_forward
    # A pipeline would gather the weights again for each of its micro-batches.
    reshards = policy == "always" or (policy == "default" and not meshes.pp_enabled)

    def shard(modules: Any, mesh: DeviceMesh, reshards: bool) -> None:
        shards = mesh.size(mesh.ndim - 1)
        with many_ranks.cutting_lazily():
            fully_shard(
                modules,
                mesh=mesh,
                mp_policy=precision,
                reshard_after_forward=reshards,
                shard_placement_fn=lambda parameter: _placement(parameter, shards),
            )

    mesh = meshes.for_fsdp("fsdp")
    # A tied matrix must be in one group. That is the root's, which stays gathered for the whole micro-batch.
    if not model.shape.enable_weight_tying:
        if model.tok_embeddings is not None:
            shard(model.tok_embeddings, mesh, reshards)
        if model.output is not None:
            shard([model.norm, model.output], mesh, reshards=policy == "always")
    for block in model.layers.values():
        if meshes.ep_enabled:
            for moe in mixtures(block):
                shard(moe.experts, meshes.for_fsdp("efsdp"), reshards)
        shard(block, mesh, reshards)
    shard(model, mesh, reshards=False)

    if mesh.size() == 1 and not meshes.ep_enabled:  # FSDP would make a copy of the gradients to divide them by 1.
        return
    for module in _fsdp_modules([model]):
        # Ranks sum their gradients. The step divides them by the global batch's targets.
        module.set_gradient_divide_factor(1.0)
        module.set_force_sum_reduction_for_comms(True)


def _placement(parameter: nn.Parameter, shards: int) -> Shard | None:
    """With fewer experts than ranks, splitting them by number would leave most ranks only padding."""
    size = local(parameter).shape
    if len(size) == 3 and size[0] % shards != 0 and size[1] % shards == 0:
        return Shard(1)
    return None


def _fsdp_modules(parts: Sequence[nn.Module]) -> list[FSDPModule]:
    return [module for part in parts for module in part.modules() if isinstance(module, FSDPModule)]


class ShardedWeights:
    """The `Weights` of a model under FSDP, whose hooks do the casting, the gathering and the summing."""

    def __init__(self, parts: Sequence[nn.Module], meshes: Meshes, settings: FsdpSettings) -> None:
        self._parts = parts
        self._meshes = meshes
        self._settings = settings
        self._weights = [weight for part in parts for weight in part.parameters()]
        self._reduces = True  # What FSDP was told last. Telling it walks through all modules.

    @contextlib.contextmanager
    def accumulating(self) -> Iterator[None]:
        for weight in self._weights:
            weight.grad = None
        yield

    def before_micro_batch(self, is_last: bool) -> None:
        if self._meshes.pp_enabled or is_last == self._reduces:  # A pipeline's schedule does this by itself.
            return
        self._reduces = is_last
        (model,) = self._parts
        assert isinstance(model, FSDPModule)
        if self._settings.reduce_once_per_step:
            model.set_requires_gradient_sync(is_last)
        elif self._meshes.dp_replicate_enabled:  # Between replicas, waiting costs no memory.
            model.set_requires_all_reduce(is_last)
        if self._settings.fsdp_reshard_after_forward == "never":
            model.set_reshard_after_backward(is_last)

    def after_backward(self) -> None:
        """FSDP's hooks have taken all gradients."""

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        yield
        for module in _fsdp_modules(self._parts):  # Some stay gathered for a backward pass, which never comes.
            module.reshard()
