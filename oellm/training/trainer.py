"""TorchTitan's `Trainer` with our step. Its constructor builds the parts, and its loop drives them."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterator
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from oellm.config.key import show
from oellm.data.loader import IGNORED, Batch, Loader
from oellm.data.mixing import Cursor
from oellm.files import write_text
from oellm.titan import api as titan
from oellm.titan import spec
from oellm.titan.job_config import build_job_config
from oellm.training.checkpoints import Checkpoints
from oellm.training.layout import Layout
from oellm.training.metrics import Metrics, StepFigures
from oellm.training.optimizers import Rates
from oellm.training.plan import Plan
from oellm.training.provenance import record_allocation
from oellm.training.stopping import REASONS, StopWatch

log = logging.getLogger(__name__)


class Trainer(titan.Trainer):
    metrics_processor: Metrics
    lr_schedulers: Rates

    def __init__(self, plan: Plan, layout: Layout, stop_watch: StopWatch) -> None:
        self.plan, self._layout, self._stop_watch = plan, layout, stop_watch
        self.stop_reason: str | None = None
        spec.register(plan.job, plan.shape, lambda built: Rates(built, plan.schedule), lambda: Metrics(plan))
        super().__init__(build_job_config(plan.job))
        (self.model,) = self.model_parts
        self._checkpoints = Checkpoints(plan, self.model, self.optimizers)
        # The loop calls these two. It asks for the loader only after `load`.
        self.checkpointer = SimpleNamespace(load=lambda step: self._start(), save=self._after_step)

    def _start(self) -> None:
        plan, saved = self.plan, self._checkpoints.resume()
        start = saved.cursor if saved else Cursor()
        self.step, self.ntokens_seen = start.step, saved.tokens if saved else 0
        self._timeline = plan.timeline(start)
        self.dataloader = Loader(plan.dataset, self._timeline, dist.get_rank(), plan.ranks)
        if saved:
            log.info("Resumed from %s.", saved.path)
        if self.should_continue_training():
            self.metrics_processor.start(self.step)
            if dist.get_rank() == 0:
                self._describe_run(start)

    def _describe_run(self, start: Cursor) -> None:
        plan, device_name = self.plan, self.metrics_processor.device_memory_monitor.device_name
        write_text(plan.run.config, plan.job.to_toml())
        plan.run.keep_tokenizer(plan.tokenizer)
        for key, (old, new) in record_allocation(plan, self._layout, start, device_name).items():
            log.info("%s changes from %s to %s.", key, show(old), show(new))
        self._report("running")

    def should_continue_training(self) -> bool:
        return self.stop_reason is None and self.step < self.plan.job["training.steps"]

    def batch_generator(self, data_iterable: Loader) -> Iterator[Batch]:
        return iter(data_iterable)

    def post_dataloading_process(
        self, input_dict: dict[str, np.ndarray], labels: np.ndarray
    ) -> tuple[Tensor, Tensor, dict[str, Tensor], dict[str, Any]]:
        return self._to_device(input_dict["input"]).long(), self._to_device(labels).long(), {}, {}

    def forward_backward_step(self, input_dict: dict[str, np.ndarray], labels: np.ndarray) -> Tensor:
        """One micro-batch. Returns its summed loss; the gradient is that of the global batch's mean."""
        inputs, targets, _, extra_kwargs = self.post_dataloading_process(input_dict, labels)
        loss_sum = self.model(inputs, targets, **extra_kwargs)
        (loss_sum / self._valid_tokens).backward()
        return loss_sum.detach()

    def train_step(self, data_iterator: Iterator[Batch]) -> None:
        job, metrics, began = self.plan.job, self.metrics_processor, time.perf_counter()
        batch = next(data_iterator)
        metrics.data_seconds += time.perf_counter() - began

        # One collective counts the valid tokens and the votes to stop.
        own_valid_tokens, reason = int(np.count_nonzero(batch.labels != IGNORED)), self._stop_watch.reason()
        tally = self._to_device(np.array([own_valid_tokens, *(reason == known for known in REASONS)], np.int64))
        dist.all_reduce(tally)
        self._valid_tokens = tally[0].clamp(min=1)
        votes = tally[1:].to("cpu", non_blocking=True)
        votes_arrived = torch.get_device_module(self.device).Event()
        votes_arrived.record()

        self.optimizers.zero_grad()
        rate, rows = self.lr_schedulers.prepare(self.step), job["training.local_batch_size"]
        micro_batches = (batch.rows(first, rows) for first in range(0, len(batch.inputs), rows))
        losses = [self.forward_backward_step({"input": micro.inputs}, micro.labels) for micro in micro_batches]
        grad_norm = titan.clip_grad_norm_(list(self.model.parameters()), job["training.max_norm"], foreach=True)
        self.optimizers.step()

        self.ntokens_seen += job["training.global_batch_size"] * job["training.seq_len"]
        loss_sum = torch.stack(losses).sum()
        metrics.add(StepFigures(self.step, rate, self.ntokens_seen, own_valid_tokens, loss_sum, grad_norm))
        # This waits for the start of the step only. A GPU has all the rest of it queued, and stays busy.
        votes_arrived.synchronize()
        self.stop_reason = next((known for known, count in zip(REASONS, votes.numpy()) if count), None)

    def _after_step(self, step: int, last_step: bool) -> None:
        job, ends = self.plan.job, not self.should_continue_training()
        saves = job["checkpoint.enable"] and (ends or self._checkpoints.is_due(step))
        if saves or ends or self.metrics_processor.should_log(step):
            self.metrics_processor.flush()
            self._report("running")
        if saves:
            self._checkpoints.save(self._timeline.cursor_after(step), self.ntokens_seen)
        if step == self._timeline.start.step + 1 > 1:  # TorchTitan does this after step 1 alone.
            titan.set_pg_timeouts(timedelta(seconds=job["comm.train_timeout_seconds"]), self.parallel_dims)

    def finish(self) -> None:
        dist.barrier()
        if self.step >= self.plan.job["training.steps"]:
            self._report("finished")
            log.info("Finished at step %d. The run is in %s.", self.step, self.plan.run.path)
        else:
            self._report("stopped", reason=self.stop_reason)
            log.info("Stopped at step %d (%s). The same command goes on.", self.step, self.stop_reason)

    def close(self) -> None:
        self.metrics_processor.close()

    def _report(self, state: str, **details: Any) -> None:
        if dist.get_rank() == 0:
            steps, allocation = self.plan.job["training.steps"], self._layout.allocation
            self.plan.run.write_status(state, self.step, steps=steps, allocation=allocation, **details)

    def _to_device(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(np.ascontiguousarray(array))
        # A copy from pageable memory would make the host wait for the GPU.
        return tensor.pin_memory().to(self.device, non_blocking=True) if self.device.type == "cuda" else tensor
