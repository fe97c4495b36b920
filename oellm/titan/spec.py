"""The `TrainSpec` through which TorchTitan's `Trainer` builds our parts."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torchtitan.components.optimizer import build_optimizers
from torchtitan.distributed import ParallelDims
from torchtitan.distributed.activation_checkpoint import apply_ac
from torchtitan.models.llama3.infra.parallelize import _op_sac_save_list
from torchtitan.protocols.train_spec import TrainSpec, register_train_spec

from oellm.config.job import Job
from oellm.models.flavors import Shape
from oellm.models.qwen3 import Qwen3
from oellm.models.sharding import apply_compile, apply_fsdp, compiles


@dataclass
class _ModelArgs:
    shape: Shape

    def update_from_config(self, job_config: Any) -> None:
        """The shape is resolved before the launch."""

    def get_nparams_and_flops(self, model: nn.Module, seq_len: int) -> tuple[int, int]:
        # TorchTitan's own count leaves a tied matrix out of the FLOPs.
        return self.shape.parameters, self.shape.flops_per_token(seq_len)


def _data_parallel_mesh(dims: ParallelDims) -> DeviceMesh:
    if dims.dp_shard_enabled:
        return dims.get_mesh(["dp_replicate", "fsdp"] if dims.dp_replicate_enabled else "fsdp")
    if not dims.dp_replicate_enabled:
        return dims.world_mesh
    # TorchTitan hands out no mesh with a dimension of size one.
    shape, names = (dims.dp_replicate, 1), ("dp_replicate", "fsdp")
    return init_device_mesh(dims.world_mesh.device_type, shape, mesh_dim_names=names)


def register(job: Job, shape: Shape, build_schedulers: Callable[..., Any], metrics: Callable[[], Any]) -> None:
    def parallelize(model: Qwen3, dims: ParallelDims, config: Any) -> Qwen3:
        model.output.chunk_tokens = job["training.loss_chunk_tokens"]
        if config.activation_checkpoint.mode != "none":
            apply_ac(
                model,
                config.activation_checkpoint,
                model_compile_enabled=compiles(job, "model"),
                op_sac_save_list=_op_sac_save_list,
            )
        apply_compile(model, job)
        apply_fsdp(model, _data_parallel_mesh(dims), job)
        return model

    spec = TrainSpec(
        model_cls=lambda arguments: Qwen3(shape, job["training.seq_len"], job["debug.seed"]),
        model_args={job["model.flavor"]: _ModelArgs(shape)},
        parallelize_fn=parallelize,
        pipelining_fn=None,
        build_optimizers_fn=build_optimizers,
        build_lr_schedulers_fn=lambda optimizers, *_: build_schedulers(optimizers),
        build_metrics_processor_fn=lambda *_: metrics(),
        # The loader needs the checkpoint's cursor, and the loss runs inside the model.
        build_dataloader_fn=lambda **_: None,
        build_tokenizer_fn=None,
        build_loss_fn=lambda *_, **__: None,
    )
    register_train_spec(job["model.name"], spec)
