"""Compile and shard a model. One rank goes through FSDP2 too, so the arithmetic never depends on the launch."""

from __future__ import annotations

from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from oellm.config.job import Job
from oellm.models.head import row_loss_for_compile
from oellm.models.qwen3 import Qwen3


def compiles(job: Job, component: str) -> bool:
    return job["compile.enable"] and component in job["compile.components"]


def apply_compile(model: Qwen3, job: Job) -> None:
    """Block by block: they share one graph, and FSDP's hooks stay outside it."""
    options: dict[str, Any] = {"backend": job["compile.backend"], "fullgraph": True}
    if compiles(job, "model"):
        for name, block in model.layers.items():
            model.layers[name] = torch.compile(block, **options)  # type: ignore[assignment]
    if compiles(job, "loss"):
        model.output.row_loss = torch.compile(row_loss_for_compile, dynamic=False, **options)


def apply_fsdp(model: Qwen3, mesh: DeviceMesh, job: Job) -> None:
    precision = MixedPrecisionPolicy(
        param_dtype=getattr(torch, job["training.mixed_precision_param"]),
        reduce_dtype=getattr(torch, job["training.mixed_precision_reduce"]),
        cast_forward_inputs=False,  # The RoPE table stays in float32.
    )
    policy = job["parallelism.fsdp_reshard_after_forward"]
    options: dict[str, Any] = {"mesh": mesh, "mp_policy": precision}
    # A tied matrix must be in one group. That is the root's, which stays gathered for the whole pass.
    if not model.shape.enable_weight_tying:
        fully_shard(model.tok_embeddings, reshard_after_forward=policy != "never", **options)
        fully_shard([model.norm, model.output], reshard_after_forward=policy == "always", **options)
    for block in model.layers.values():
        fully_shard(block, reshard_after_forward=policy != "never", **options)
    fully_shard(model, **options)
    for module in model.modules():
        if isinstance(module, FSDPModule):
            # The loss is divided by the global token count already, so ranks sum their gradients.
            module.set_gradient_divide_factor(1.0)
            module.set_force_sum_reduction_for_comms(True)
