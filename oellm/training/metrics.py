"""Every step's figures, held on the device until a logging step, so that no other step waits for it."""

from __future__ import annotations

import logging
import math
import time
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from oellm.dashboards.dashboards import Dashboards, DashboardSettings
from oellm.dashboards.tags import batch_tags
from oellm.data.loading.loader import Batch
from oellm.parallel.titan.api import NoColor, build_device_memory_monitor
from oellm.planning.plan import Plan
from oellm.run import evaluation_records
from oellm.run.device import peak_tflops
from oellm.training.guard import Guard

log = logging.getLogger(__name__)


class StepFigures(NamedTuple):
    step: int
    lr: float
    tokens: int  # Of the whole run so far, padding included.
    values: Tensor  # Loss, gradient norm, targets, z-loss, and whether the update applied.
    own: Tensor  # This rank's targets and summed loss.
    routing: Tensor | None  # (layers, experts + 1): the choices of each expert, then the summed balance loss.


class Metrics:
    """Stands where TorchTitan expects its `MetricsProcessor`."""

    color = NoColor()

    def __init__(self, plan: Plan) -> None:
        self.device_memory_monitor = build_device_memory_monitor()
        self.data_seconds = 0.0
        self._plan, self._writes = plan, dist.get_rank() == 0
        self._pending: list[StepFigures] = []
        self.last_batch: Batch | None = None
        self.dashboards: Dashboards | None = None
        self._since = time.perf_counter()

    def start(self, step: int) -> None:
        """Whatever an earlier allocation logged after `step` gives way to what is logged now."""
        plan = self._plan
        if self._writes:
            plan.run.rewind_metrics(step)
            self.dashboards = Dashboards(DashboardSettings.of(plan.job, plan.run.path), step)
        self._since = time.perf_counter()

    def add_aside(self, step: int, tags: dict[str, Any], line: dict[str, Any] | None = None) -> None:
        """The results of work that follows a flush. Its time is not counted as training."""
        if self._writes and line:
            (kind,) = line.keys() & {"validation", "benchmarks"}
            line = {
                **line,
                evaluation_records.SETTINGS: evaluation_records.digest_of_settings(kind, self._plan.job.values),
            }
            self._plan.run.append_metrics([line])
        if self.dashboards:
            self.dashboards.log_scalars(step, tags)
        self._since = time.perf_counter()

    def add(self, figures: StepFigures) -> None:
        self._pending.append(figures)

    def should_log(self, step: int) -> bool:
        return step == 1 or step % self._plan.job["metrics.log_freq"] == 0

    def flush(self, guard: Guard) -> None:
        """All ranks call this together. It precedes every save, so no checkpoint follows a step that ends the run."""
        steps, self._pending = self._pending, []
        if not steps:
            return
        memory = self.device_memory_monitor.get_peak_stats()
        self.device_memory_monitor.reset_peak_stats()
        own_targets, own_loss = steps[-1].own
        worst = torch.stack([own_loss / own_targets.clamp(min=1), own_loss.new_tensor(memory.max_reserved_gib)])
        dist.all_reduce(worst, dist.ReduceOp.MAX)
        worst_rank_loss, memory_gib = worst.tolist()
        seconds = time.perf_counter() - self._since

        lines: list[dict[str, Any]] = []
        try:
            for step, values in zip(steps, torch.stack([step.values for step in steps]).tolist()):
                guard.review(step.step, *values[:3])
                lines.append(self._line(step, *values))
            lines[-1] |= {**self._speed(len(steps) / seconds), "memory_gib": memory_gib, "time": time.time()}
        finally:
            if self._writes:
                self._plan.run.append_metrics([{k: _finite_or_none(v) for k, v in line.items()} for line in lines])
        if self._writes:
            self._show(lines)
        if self.dashboards:
            self._draw(lines, worst_rank_loss, seconds, memory)
            if (routing := steps[-1].routing) is not None:
                self._draw_experts(routing, steps[-1].step)
        self._since, self.data_seconds = time.perf_counter(), 0.0

    def _line(
        self, step: StepFigures, loss: float, grad_norm: float, targets: float, z_loss: float, applied: float
    ) -> dict[str, Any]:
        line = {"step": step.step, "loss": loss, "lr": step.lr, "grad_norm": grad_norm, "tokens": step.tokens}
        line["valid_tokens"] = int(targets)
        if not applied:
            line["skipped"] = True
        if self._plan.job["training.z_loss"]:
            line["z_loss"] = z_loss
        if step.routing is not None and self._writes:
            loads = _loads(step.routing)
            line["balance_loss"] = step.routing[:, -1].sum().item() / max(targets, 1) / max(len(loads), 1)
            line["max_expert_load"] = max((load.max().item() for load in loads.values()), default=0.0)
        return line

    def _speed(self, steps_per_second: float) -> dict[str, float]:
        plan = self._plan
        speed = {"tokens_per_second": steps_per_second * plan.tokens_per_step}
        is_plain_bf16 = plan.job["training.mixed_precision_param"] == "bfloat16" and not plan.job["model.converters"]
        peak = peak_tflops(self.device_memory_monitor.device_name)
        if peak and is_plain_bf16:
            speed["mfu"] = speed["tokens_per_second"] * plan.flops_per_token / (plan.ranks * peak * 1e12)
        return speed

    def close(self) -> None:
        if self.dashboards:
            self.dashboards.close()

    def _show(self, lines: list[dict[str, Any]]) -> None:
        line, total = lines[-1], self._plan.job["training.steps"]
        if skipped := [str(line["step"]) for line in lines if line.get("skipped")]:
            log.warning("Skipped the update of step %s.", ", ".join(skipped))
        log.info(
            f"step {line['step']:>{len(str(total))}}/{total}  loss {line['loss']:7.4f}  lr {line['lr']:.2e}  "
            f"grad_norm {line['grad_norm']:6.3f}  {line['tokens_per_second']:,.0f} tokens/s  "
            f"{line['memory_gib']:.1f} GiB" + (f"  MFU {line['mfu']:.1%}" if "mfu" in line else "")
        )

    def _draw(self, lines: list[dict[str, Any]], worst_rank_loss: float, seconds: float, memory: Any) -> None:
        assert self.dashboards and self.last_batch
        line, steps = lines[-1], len(lines)
        skipped = sum(line.get("skipped", False) for line in lines)
        rate_per_rank = line["tokens_per_second"] / self._plan.ranks
        # TorchTitan's and Titan-OELLM's tags, which existing dashboards use.
        tags = {
            "loss_metrics/global_avg_loss": line["loss"],
            "loss_metrics/global_max_loss": worst_rank_loss,
            "loss_metrics/global/avg_ppl": math.exp(line["loss"]) if line["loss"] < 100 else None,
            "grad_norm": line["grad_norm"],
            "learning_rate": line["lr"],
            "lr": line["lr"],
            "n_tokens_seen": line["tokens"],
            "throughput(tps)": rate_per_rank,
            "tflops": rate_per_rank * self._plan.flops_per_token / 1e12,
            "time_metrics/end_to_end(s)": seconds / steps,
            "time_metrics/data_loading(s)": self.data_seconds / steps,
            "time_metrics/data_loading(%)": 100 * self.data_seconds / seconds,
            "memory/max_active(GiB)": memory.max_active_gib,
            "memory/max_active(%)": memory.max_active_pct,
            "memory/max_reserved(GiB)": memory.max_reserved_gib,
            "memory/max_reserved(%)": memory.max_reserved_pct,
            "memory/num_alloc_retries": memory.num_alloc_retries,
            "memory/num_ooms": memory.num_ooms,
            "mfu(%)": 100 * line["mfu"] if "mfu" in line else None,
            "loss_metrics/z_loss": line.get("z_loss"),
            "moe/balance_loss": line.get("balance_loss"),
            "moe/max_load": line.get("max_expert_load"),
            "skipped_steps": skipped if self._plan.job["training.skip_spikes"] else None,
        }
        self.dashboards.log_scalars(line["step"], {**tags, **batch_tags(self.last_batch, self._plan.dataset)})

    def _draw_experts(self, routing: Tensor, step: int) -> None:
        assert self.dashboards
        tags: dict[str, float] = {}
        for number, load in _loads(routing).items():
            tags |= {
                f"moe/layer_{number}/max_load": load.max().item(),
                f"moe/layer_{number}/min_load": load.min().item(),
            }
            self.dashboards.log_histogram(step, f"moe/layer_{number}/load", load, bins=16)
        self.dashboards.log_scalars(step, tags)


def _loads(routing: Tensor) -> dict[int, Tensor]:
    """For each block that has experts, their tokens over an even share."""
    return {number: choices / choices.mean() for number, choices in enumerate(routing[:, :-1].cpu()) if choices.any()}


def _finite_or_none(value: Any) -> Any:
    """JSON has no NaN."""
    return value if math.isfinite(value) else None
