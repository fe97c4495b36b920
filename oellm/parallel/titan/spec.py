"""The `TrainSpec` through which TorchTitan's `Trainer` builds our parts, and splits the model its way."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.distributed.tensor.parallel import parallelize_module
from torchtitan.distributed.activation_checkpoint import apply_ac
from torchtitan.distributed.expert_parallel import ExpertParallel
from torchtitan.distributed.pipeline_parallel import pipeline_llm
from torchtitan.models.llama4.infra.parallelize import _op_sac_save_list
from torchtitan.protocols.train_spec import TrainSpec, register_train_spec

from oellm.config.job import Job
from oellm.models.decoder import Decoder
from oellm.parallel.sharding import apply_compile, apply_fsdp, mixtures
from oellm.parallel.tensor import apply_tensor_parallel
from oellm.parallel.titan import activation_checkpointing as recomputation
from oellm.parallel.titan import many_ranks
from oellm.parallel.titan.job_config import build_job_config
from oellm.parallel.titan.meshes import Meshes
from oellm.run.device import uses_grouped_product


@dataclass
class _ModelArgs:
    n_layers: int
    parameters: int
    flops_per_token: int

    def update_from_config(self, job_config: Any) -> None:
        """The shape is resolved before the launch."""

    def get_nparams_and_flops(self, model: nn.Module, seq_len: int) -> tuple[int, int]:
        # TorchTitan's own count leaves a tied matrix out of the FLOPs.
        return self.parameters, self.flops_per_token


def parallelize(job: Job, model: Decoder, meshes: Meshes) -> Decoder:
    if meshes.tp_enabled:
        apply_tensor_parallel(model, meshes.get_mesh("tp"), splits_experts=not meshes.ep_enabled)
    for moe in mixtures(model):
        moe.experts.use_grouped_mm = uses_grouped_product(job)
        if meshes.ep_enabled:
            moe.experts.gets_aligned_groups = True
            parallelize_module(moe.experts, meshes.get_mesh("ep"), ExpertParallel())
    # Recomputation belongs inside the compiled graph, but there torch 2.13 fails to keep a mesh for the backward pass.
    if meshes.tp_enabled:
        apply_compile(model, job)
    if job["activation_checkpoint.mode"] != "none":
        recomputation.ignore_profiler_marks()
        apply_ac(model, build_job_config(job).activation_checkpoint, op_sac_save_list=_op_sac_save_list)
    if not meshes.tp_enabled:
        apply_compile(model, job)
    with many_ranks.cutting_lazily():
        apply_fsdp(model, meshes.for_fsdp("fsdp"), meshes.for_fsdp("efsdp") if meshes.ep_enabled else None, job)
    return model


def _pipeline(job: Job, *arguments: Any) -> Any:
    # The last stage returns its summed loss. TorchTitan divides that by the number of micro-batches.
    parts = job["training.local_batch_size"] // job["parallelism.pipeline_parallel_microbatch_size"]
    return pipeline_llm(*arguments[:-1], loss_fn=lambda loss, target: loss * parts)


def register(
    job: Job,
    parameters: int,
    flops_per_token: int,
    model: Callable[[], Decoder],
    optimizers: Callable[[list[Decoder]], Any],
    metrics: Callable[[], Any],
) -> None:
    spec = TrainSpec(
        model_cls=lambda arguments: model(),
        model_args={job["model.flavor"]: _ModelArgs(job["model.n_layers"], parameters, flops_per_token)},
        parallelize_fn=lambda model, meshes, _: parallelize(job, model, meshes),
        pipelining_fn=lambda *arguments: _pipeline(job, *arguments),
        build_optimizers_fn=lambda parts, *_: optimizers(parts),
        build_metrics_processor_fn=lambda *_: metrics(),
        # The rate is a function of the step, the loader needs the checkpoint's cursor, and the model has the loss.
        build_lr_schedulers_fn=lambda *_: None,
        build_dataloader_fn=lambda **_: None,
        build_tokenizer_fn=None,
        build_loss_fn=lambda *_, **__: None,
    )
    register_train_spec(job["model.name"], spec)
