"""Every step's figures, held on the device until a logging step, so that no other step waits for it."""

from __future__ import annotations

import logging
import math
import time
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from oellm.errors import RunError
from oellm.titan.api import NoColor, build_device_memory_monitor
from oellm.training.plan import Plan

log = logging.getLogger(__name__)


class StepFigures(NamedTuple):
    step: int
    lr: float
    tokens: int  # Of the whole run so far, padding included.
    own_valid_tokens: int
    own_loss_sum: Tensor
    grad_norm: Tensor


class Metrics:
    """Stands where TorchTitan expects its `MetricsProcessor`."""

    color = NoColor()
    num_flops_per_token: int  # TorchTitan sets it.

    def __init__(self, plan: Plan) -> None:
        self.device_memory_monitor = build_device_memory_monitor()
        self.data_seconds = 0.0
        self._plan, self._writes = plan, dist.get_rank() == 0
        self._pending: list[StepFigures] = []
        self._board: SummaryWriter | None = None
        self._since = time.perf_counter()

    def start(self, step: int) -> None:
        """Whatever an earlier allocation logged after `step` gives way to what is logged now."""
        plan = self._plan
        if self._writes:
            plan.run.rewind_metrics(step)
            if plan.job["metrics.enable_tensorboard"]:
                folder = plan.run.path / plan.job["metrics.save_tb_folder"]
                self._board = SummaryWriter(str(folder), purge_step=step + 1)
                if step == 0:
                    self._board.add_scalar("model_info/total_parameters", plan.shape.parameters, 0)
        self._since = time.perf_counter()

    def add(self, figures: StepFigures) -> None:
        self._pending.append(figures)

    def should_log(self, step: int) -> bool:
        return step == 1 or step % self._plan.job["metrics.log_freq"] == 0

    def flush(self) -> None:
        """All ranks call this together. It precedes every save, so no checkpoint follows a non-finite step."""
        steps, self._pending = self._pending, []
        if not steps:
            return
        losses = torch.stack([step.own_loss_sum for step in steps]).double()
        counts = losses.new_tensor([step.own_valid_tokens for step in steps])
        worst_rank_loss = losses[-1] / counts[-1].clamp(min=1)
        sums = torch.stack([losses, counts])
        dist.all_reduce(sums)
        dist.all_reduce(worst_rank_loss, dist.ReduceOp.MAX)
        norms = torch.stack([step.grad_norm for step in steps]).tolist()
        seconds = time.perf_counter() - self._since

        lines: list[dict[str, Any]] = []
        for step, (loss_sum, valid_tokens), norm in zip(steps, sums.T.tolist(), norms):
            if not math.isfinite(loss_sum + norm):
                self._keep(lines)
                raise RunError(
                    f"Training diverged at step {step.step}: the loss is {loss_sum / max(valid_tokens, 1):.4g} "
                    f"and the gradient norm {norm:.4g}. No checkpoint holds that step. Try a lower optimizer.lr."
                )
            line = {"step": step.step, "loss": loss_sum / max(valid_tokens, 1), "lr": step.lr, "grad_norm": norm}
            lines.append({**line, "tokens": step.tokens, "valid_tokens": int(valid_tokens)})
        job = self._plan.job
        rate = len(steps) * job["training.global_batch_size"] * job["training.seq_len"] / seconds
        lines[-1]["tokens_per_second"] = rate
        self._keep(lines)
        if self._writes:
            self._show(lines[-1], worst_rank_loss.item(), seconds, len(steps))
        self._since, self.data_seconds = time.perf_counter(), 0.0

    def close(self) -> None:
        if self._board:
            self._board.close()

    def _keep(self, lines: list[dict[str, Any]]) -> None:
        if self._writes:
            self._plan.run.append_metrics(lines)

    def _show(self, line: dict[str, Any], worst_rank_loss: float, seconds: float, steps: int) -> None:
        memory = self.device_memory_monitor.get_peak_stats()
        self.device_memory_monitor.reset_peak_stats()
        total = self._plan.job["training.steps"]
        log.info(
            f"step {line['step']:>{len(str(total))}}/{total}  loss {line['loss']:7.4f}  lr {line['lr']:.2e}  "
            f"grad_norm {line['grad_norm']:6.3f}  {line['tokens_per_second']:,.0f} tokens/s  "
            f"{memory.max_reserved_gib:.1f} GiB"
        )
        if not self._board:
            return
        rate_per_rank = line["tokens_per_second"] / self._plan.ranks
        # TorchTitan's tags, which existing dashboards use.
        for tag, value in {
            "loss_metrics/global_avg_loss": line["loss"],
            "loss_metrics/global_max_loss": worst_rank_loss,
            "grad_norm": line["grad_norm"],
            "lr": line["lr"],
            "n_tokens_seen": line["tokens"],
            "throughput(tps)": rate_per_rank,
            "tflops": rate_per_rank * self.num_flops_per_token / 1e12,
            "time_metrics/end_to_end(s)": seconds / steps,
            "time_metrics/data_loading(s)": self.data_seconds / steps,
            "time_metrics/data_loading(%)": 100 * self.data_seconds / seconds,
            "memory/max_active(GiB)": memory.max_active_gib,
            "memory/max_active(%)": memory.max_active_pct,
            "memory/max_reserved(GiB)": memory.max_reserved_gib,
            "memory/max_reserved(%)": memory.max_reserved_pct,
            "memory/num_alloc_retries": memory.num_alloc_retries,
            "memory/num_ooms": memory.num_ooms,
        }.items():
            self._board.add_scalar(tag, value, line["step"])
        self._board.flush()
