"""Pipeline parallelism: ranks hold consecutive blocks, and torch's schedule passes the residual stream along."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from oellm.models.decoder import Decoder, Output
from oellm.parallel.collectives import from_every_rank
from oellm.parallel.titan import api as titan
from oellm.parallel.titan.meshes import Meshes


class Pipeline:
    """This rank's stages of a model. Each is a `Decoder` without the other stages' modules."""

    def __init__(
        self,
        model: Decoder,
        meshes: Meshes,
        config: titan.JobConfig,
        device: torch.device,
        parallelize: Callable[[Decoder], None],
    ) -> None:
        micro_batches = config.training.local_batch_size // config.parallelism.pipeline_parallel_microbatch_size
        self._outputs: list[deque[Output]] = []  # For each stage, one for each of the schedule's micro-batches.

        def prepare_stage(stage: Decoder, *_: object) -> Decoder:
            # The schedule first runs a stage once more, to learn its shapes. The limit pushes that output out.
            outputs: deque[Output] = deque(maxlen=micro_batches)
            self._outputs.append(outputs)
            # Registered before FSDP's hook, which must see the tensor that the backward pass starts from.
            stage.register_forward_hook(functools.partial(_keep_and_pass_on, outputs))
            parallelize(stage)
            return stage

        def summed_loss(loss: Tensor, target: Tensor) -> Tensor:
            return loss * micro_batches  # TorchTitan divides it by that number.

        self._schedule, stages, self._has_embedding, self._has_head = titan.pipeline_llm(
            model, meshes, config, device, model.shape, prepare_stage, summed_loss
        )
        self.stages: list[Decoder] = stages
        self._group = meshes.get_mesh("pp").get_group()

    def run(self, inputs: Tensor, labels: Tensor, positions: Tensor | None, backward: bool) -> list[Output]:
        """Run a batch through all ranks' stages. Returns the outputs of this rank's, without their graphs."""
        arguments = [inputs] if self._has_embedding else []
        for_every_stage = {"labels": labels}
        if positions is not None:
            for_every_stage["positions"] = positions
        target = labels if self._has_head else None
        if backward:
            self._schedule.step(*arguments, **for_every_stage, target=target, return_outputs=False)
        else:
            self._schedule.eval(*arguments, **for_every_stage, target=target, return_outputs=False)
        return [output for of_one_stage in self._outputs for output in of_one_stage]

    def run_in_turn(self, inputs: Tensor, labels: Tensor, positions: Tensor | None) -> None:
        """A forward pass of any number of sequences, for the sake of hooks, through one stage after the other.

        The schedule takes whole batches only, and drops the gradients whenever it turns from training to evaluation.
        """
        own_rank = self._group.rank()
        x = inputs
        for stage in self.stages:  # The stages are dealt out to the ranks in rounds.
            for rank in range(self._group.size()):
                if rank == own_rank:
                    x = stage(x, labels=labels, positions=positions).contiguous()
                # The rank that has just computed tells the others what to receive.
                shape, dtype = from_every_rank([x.shape, str(x.dtype).removeprefix("torch.")], self._group)[rank]
                if rank != own_rank:
                    x = x.new_empty(shape, dtype=getattr(torch, dtype))
                dist.broadcast(x, group=self._group, group_src=rank)


def _keep_and_pass_on(outputs: deque[Output], stage: nn.Module, arguments: Any, output: Output) -> Tensor | None:
    """Keep a stage's metrics, and give the schedule the one tensor that it expects."""
    reported = {
        number: {name: sums.detach() for name, sums in by_name.items()} for number, by_name in output.reported.items()
    }
    outputs.append(Output(reported, by_token=output.by_token))
    if output.hidden is None:
        return output.loss
    if output.loss is None:
        return output.hidden
    return _AlsoMinimize.apply(output.hidden, output.loss)


class _AlsoMinimize(torch.autograd.Function):
    """Lets a stage without the head add its named losses to the total, in which their own gradient is always 1."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, loss: Tensor) -> Tensor:
        return hidden.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, gradient.new_ones((), dtype=torch.float32)
