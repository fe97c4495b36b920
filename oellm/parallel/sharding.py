"""Compile and shard a model. One rank goes through FSDP2 too, so the arithmetic never depends on the launch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch._functorch import config as partitioner
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard

from oellm.config.job import Job
from oellm.models.decoder import Decoder
from oellm.models.experts import MixtureOfExperts as MoE
from oellm.parallel.shards import local

# By its own limits Inductor stores the rotation's gradient in float32, and the norm's kernel reads it back.
_INLINE_MORE = {"realize_reads_threshold": 16, "realize_opcount_threshold": 200, "realize_acc_reads_threshold": 32}


def compiles(job: Job, component: str) -> bool:
    return job["compile.enable"] and component in job["compile.components"]


def mixtures(module: nn.Module) -> list[MoE]:
    return [child for child in module.modules() if isinstance(child, MoE)]


def apply_compile(model: Decoder, job: Job) -> None:
    """Block by block: they share one graph, and FSDP's hooks stay outside it."""
    options: dict[str, Any] = {"backend": job["compile.backend"], "fullgraph": True}
    if (job["compile.backend"], job["training.device"]) == ("inductor", "cuda"):
        options["options"] = _INLINE_MORE

    def compile_children(parent: nn.Module) -> None:
        """Routed experts stay eager: their sizes depend on the data, and they may have FSDP's hooks."""
        for name, child in list(parent.named_children()):
            if mixtures(child):
                compile_children(child)
            elif not (isinstance(parent, MoE) and child is parent.experts):
                parent.register_module(name, torch.compile(child, **options))  # type: ignore[arg-type]

    if compiles(job, "model"):
        # The backward pass makes norms, rotations and activations again from the results of the products.
        # That spares over a third of what a block would keep, for 2% of its time.
        partitioner.ban_recompute_materialized_backward = False
        partitioner.ban_recompute_used_far_apart = partitioner.ban_recompute_long_fusible_chains = False
        compile_children(model.layers)
    if compiles(job, "loss") and model.output is not None:
        compiled = torch.compile(model.output.loss_function.exponentiate, dynamic=False, **options)  # type: ignore[attr-defined]
        model.output.loss_function = replace(model.output.loss_function, exponentiate=compiled)  # type: ignore[type-var]


def apply_fsdp(model: Decoder, mesh: DeviceMesh, expert_mesh: DeviceMesh | None, job: Job) -> None:
    precision = MixedPrecisionPolicy(
        param_dtype=getattr(torch, job["training.mixed_precision_param"]),
        reduce_dtype=getattr(torch, job["training.mixed_precision_reduce"]),
        cast_forward_inputs=False,  # The RoPE table stays in float32.
    )
    policy = job["parallelism.fsdp_reshard_after_forward"]
    # A pipeline would gather the weights again for each of its micro-batches.
    reshards = policy == "always" or (policy == "default" and job["parallelism.pipeline_parallel_degree"] == 1)

    def shard(modules: Any, mesh: DeviceMesh, reshards: bool) -> None:
        placement = _placement(mesh.size(mesh.ndim - 1))
        fully_shard(
            modules, mesh=mesh, mp_policy=precision, reshard_after_forward=reshards, shard_placement_fn=placement
        )

    # A tied matrix must be in one group. That is the root's, which stays gathered for the whole pass.
    if not model.shape.enable_weight_tying:
        if model.tok_embeddings is not None:
            shard(model.tok_embeddings, mesh, reshards)
        if model.output is not None:
            shard([model.norm, model.output], mesh, policy == "always")
    for block in model.layers.values():
        for moe in mixtures(block) if expert_mesh else ():
            shard(moe.experts, expert_mesh, reshards)  # type: ignore[arg-type]
        shard(block, mesh, reshards)
    shard(model, mesh, False)
    if mesh.size() == 1 and expert_mesh is None:  # FSDP would make a copy of the gradients to divide them by 1.
        return
    for module in model.modules():
        if isinstance(module, FSDPModule):
            # Ranks sum their gradients. The step divides them by the global batch's targets.
            module.set_gradient_divide_factor(1.0)
            module.set_force_sum_reduction_for_comms(True)


def postpone_reduction(model: nn.Module, job: Job, postpones: bool) -> None:
    """For the micro-batches of a step before its last. A pipeline's schedule does this by itself."""
    assert isinstance(model, FSDPModule)
    if job["parallelism.pipeline_parallel_degree"] > 1:
        return
    if job["parallelism.reduce_once_per_step"]:
        model.set_requires_gradient_sync(not postpones)
    elif job["parallelism.data_parallel_replicate_degree"] > 1:  # Between copies, waiting costs no memory.
        model.set_requires_all_reduce(not postpones)
    if job["parallelism.fsdp_reshard_after_forward"] == "never":
        model.set_reshard_after_backward(not postpones)


def _placement(shards: int) -> Callable[[nn.Parameter], Shard | None]:
    def place(parameter: nn.Parameter) -> Shard | None:
        """With fewer experts than ranks, splitting them by number would leave most ranks only padding."""
        size = local(parameter).shape
        return Shard(1) if len(size) == 3 and size[0] % shards and not size[1] % shards else None

    return place
