"""`[parameter_logging]`: the weights, their clipped gradients and their moments after an update, by name."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from oellm.config.job import Job
from oellm.optim.optimizers import Optimizers
from oellm.parallel.collectives import from_every_rank
from oellm.planning.dashboards import is_watched
from oellm.run.heartbeat import beat


def is_due(job: Job, step: int) -> bool:
    return job["parameter_logging.enabled"] and (step == 1 or step % job["parameter_logging.log_interval"] == 0)


@torch.no_grad()
def gather_statistics(job: Job, optimizers: Optimizers) -> dict[str, float]:
    """All ranks call this together. One tensor at a time is whole."""
    tags: dict[str, float] = {}
    for prefix, tensor in _watched_tensors(job, optimizers):
        whole = (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).float()
        tags |= {f"{prefix}/{name}": value.item() for name, value in _statistics(whole).items()}
    beat()
    stages = from_every_rank(tags) if job["parallelism.pipeline_parallel_degree"] > 1 else [tags]
    return {tag: value for own in stages for tag, value in own.items()}


def _watched_tensors(job: Job, optimizers: Optimizers) -> Iterator[tuple[str, Tensor]]:
    keys = job.section("parameter_logging")
    for name, parameter in optimizers.parameters.items():
        if is_watched(job, name) and keys["log_parameters"]:
            yield f"params/model/{name.replace('.', '/')}", parameter
        if is_watched(job, name) and keys["log_gradients"] and parameter.grad is not None:
            yield f"grads/model/{name.replace('.', '/')}", parameter.grad
    for key, moment in sorted(optimizers.moments().items()) if keys["log_optimizer_states"] else ():
        name, _, kind = key.removeprefix("optimizer.state.").rpartition(".")
        if is_watched(job, name) and isinstance(moment, Tensor) and kind != "step":
            yield f"optimizer/model/{name.replace('.', '/')}/{kind}", moment


def _statistics(tensor: Tensor) -> dict[str, Tensor]:
    """Titan-OELLM's, under its names."""
    if tensor.numel() == 1:
        return {"scalar": tensor}
    found = {"mean": tensor.mean(), "std": tensor.std()}
    return found if tensor.ndim == 1 else {**found, "norm": tensor.norm(), "norm_md1": tensor.norm(dim=1).mean()}
