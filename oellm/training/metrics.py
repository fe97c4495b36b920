"""Logging each step's metrics. They stay on the device until a logging step, so that no other step waits for it."""

from __future__ import annotations

import contextlib
import logging
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from oellm.dashboards.dashboards import Dashboards, DashboardSettings
from oellm.dashboards.tags import batch_tags, log_model
from oellm.data.loading.dataset import Dataset
from oellm.data.loading.loader import Batch
from oellm.parallel.model import ParallelModel
from oellm.parallel.titan import api as titan
from oellm.run.device import peak_tflops
from oellm.run.folder import RunFolder
from oellm.training.guard import Guard
from oellm.training.step import StepResult
from oellm.training.sums import Sums
from oellm.training.watching.layer_figures import Figures
from oellm.training.watching.loss_watch import LossWatch

log = logging.getLogger(__name__)
Line = dict[str, Any]  # Of metrics.jsonl.


@dataclass(frozen=True)
class MetricsSettings:
    log_freq: int
    steps: int
    tokens_per_step: int
    flops_per_token: int
    has_z_loss: bool
    skips_spikes: bool
    is_plain_bf16: bool  # Otherwise the card's peak says nothing, and there is no MFU.
    dashboards: DashboardSettings


class Metrics:
    """Writes metrics.jsonl, the lines on the screen and the dashboards. Only rank 0 writes."""

    def __init__(self, settings: MetricsSettings, run: RunFolder, dataset: Dataset, model: ParallelModel) -> None:
        self._settings = settings
        self._run = run
        self._dataset = dataset
        self._declared = model.declared
        self._blocks_with_experts = model.blocks_with_experts
        self._writes = dist.get_rank() == 0
        self._memory_monitor = titan.build_device_memory_monitor()
        self.device_name: str = self._memory_monitor.device_name
        self._dashboards: Dashboards | None = None
        # Of the steps since the last flush:
        self._pending: list[tuple[StepResult, int]] = []
        self._figures: dict[int, Figures] = {}  # By step.
        self._last_batch: Batch | None = None
        self._since = time.perf_counter()
        self._data_seconds = 0.0

    def start(self, step: int, is_resume: bool) -> None:
        """Begin to log. What an earlier allocation logged after `step` gives way, and all of it if none saved."""
        if self._writes:
            self._run.rewind_metrics(step if is_resume else -1)
            self._dashboards = Dashboards(self._settings.dashboards, step)
        self._since = time.perf_counter()

    def close(self) -> None:
        if self._dashboards:
            self._dashboards.close()

    @contextlib.contextmanager
    def waiting_for_data(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._data_seconds += time.perf_counter() - began

    def add(self, result: StepResult, batch: Batch, tokens: int, figures: Figures | None) -> None:
        """Keep a step for the next flush. `tokens` are those of the whole run so far."""
        self._pending.append((result, tokens))
        self._last_batch = batch
        if figures:
            self._figures[result.step] = figures

    def is_due(self, step: int) -> bool:
        return step == 1 or step % self._settings.log_freq == 0

    def log_model(self, step: int, sizes: Mapping[str, Sequence[int]], trainable: int) -> None:
        if self._dashboards:
            log_model(self._dashboards, step, sizes, trainable)

    def log_aside(self, step: int, tags: dict[str, Any], line: Line | None = None) -> None:
        """Log the results of work that follows a flush. Its time is not counted as training."""
        if self._writes and line:
            self._run.append_metrics([line])
        if self._dashboards:
            self._dashboards.log_scalars(step, tags)
        self._since = time.perf_counter()

    def flush(self, guard: Guard, loss_watch: LossWatch) -> None:
        """Read the pending steps from the device, have them reviewed, and log them. All ranks call this."""
        pending = self._pending
        self._pending = []
        results = [result for result, _ in pending]
        memory = self._memory_monitor.get_peak_stats()
        self._memory_monitor.reset_peak_stats()
        worst_rank_loss, memory_gib = self._worst_of_ranks(results[-1], memory.max_reserved_gib)
        seconds = time.perf_counter() - self._since

        outcomes = torch.stack([torch.stack([each.loss, each.grad_norm, each.applied.double()]) for each in results])
        vectors = torch.stack([result.sums for result in results]).cpu()
        lines: list[Line] = []
        try:
            for (result, tokens), (loss, grad_norm, applied), vector in zip(pending, outcomes.tolist(), vectors):
                sums = Sums.over(vector, self._declared)
                guard.review(result.step, loss, grad_norm, sums.targets.item())
                line = {"step": result.step, "loss": loss, "lr": result.learning_rate, "grad_norm": grad_norm}
                line |= {"tokens": tokens, "valid_tokens": int(sums.targets)}
                if not applied:
                    line["skipped"] = True
                if result.was_replayed:
                    line["cuda_graph"] = True
                if self._writes:
                    line |= self._further_means(sums)
                if result.step in self._figures:
                    line["layers"] = self._figures.pop(result.step)
                lines.append(line)
                if math.isfinite(loss) and line["valid_tokens"] and loss_watch.add(result.step, loss):
                    line["spike"] = True
                loss_watch.require_no_divergence(result.step)
            if "metrics" in line:
                line["metrics_by_layer"] = self._by_layer(sums)
            line |= {**self._speed(len(lines) / seconds), "memory_gib": memory_gib, "time": time.time()}
        finally:  # The steps before one that fails the run are logged too.
            if self._writes:
                self._run.append_metrics([_without_non_finite(line) for line in lines])
            self._draw_figures(lines)

        if self._writes:
            self._show(lines)
        if self._dashboards:
            tags = self._training_tags(lines, worst_rank_loss) | self._machine_tags(lines, seconds, memory)
            self._dashboards.log_scalars(line["step"], tags | _layer_tags(line))
            self._draw_experts(self._dashboards, sums, line["step"])
        self._since = time.perf_counter()
        self._data_seconds = 0.0

    def _worst_of_ranks(self, result: StepResult, memory_gib: float) -> list[float]:
        """The highest mean loss of any rank, and the most memory."""
        own = Sums.over(result.own_sums, {})
        worst = torch.stack([own.loss / own.targets.clamp(min=1), own.loss.new_tensor(memory_gib)])
        dist.all_reduce(worst, dist.ReduceOp.MAX)
        return worst.tolist()

    def _further_means(self, sums: Sums) -> Line:
        """The fields that only some jobs have."""
        fields: Line = {}
        targets = max(sums.targets.item(), 1)
        if self._settings.has_z_loss:
            fields["z_loss"] = sums.z_loss.item() / targets
        if self._blocks_with_experts:
            loads = self._expert_loads(sums)
            balance = sum(sums.reported[block]["balance_loss"][0].item() for block in loads)
            fields["balance_loss"] = balance / targets / max(len(loads), 1)
            fields["max_expert_load"] = max((load.max().item() for load in loads.values()), default=0.0)
        by_layer = self._by_layer(sums)
        if by_layer:
            fields["metrics"] = {name: _mean(list(by_block.values())) for name, by_block in by_layer.items()}
        return fields

    def _expert_loads(self, sums: Sums) -> dict[str, Tensor]:
        """For each block with experts, their tokens over an even share."""
        loads = {}
        for block in self._blocks_with_experts:
            choices = sums.reported[block]["expert_load"][:-1]
            if choices.any():
                loads[block] = choices / choices.mean()
        return loads

    def _by_layer(self, sums: Sums) -> dict[str, dict[str, float]]:
        """The mean of each named scalar, by name and then by the blocks that reported it in this step."""
        means: dict[str, dict[str, float]] = {}
        for block, by_name in self._declared.items():
            for name, metric in by_name.items():
                has_own_field = block in self._blocks_with_experts and name in ("balance_loss", "expert_load")
                if metric.size > 1 or has_own_field:
                    continue
                by_block = means.setdefault(name, {})
                total, count = sums.reported[block][name].tolist()
                if count:
                    by_block[block] = total / count
        return means

    def _speed(self, steps_per_second: float) -> dict[str, float]:
        tokens_per_second = steps_per_second * self._settings.tokens_per_step
        speed = {"tokens_per_second": tokens_per_second}
        peak = peak_tflops(self.device_name)
        if peak and self._settings.is_plain_bf16:
            speed["mfu"] = tokens_per_second * self._settings.flops_per_token / (dist.get_world_size() * peak * 1e12)
        return speed

    def _show(self, lines: list[Line]) -> None:
        skipped = [str(line["step"]) for line in lines if line.get("skipped")]
        if skipped:
            log.warning("Skipped the update of step %s.", ", ".join(skipped))
        line = lines[-1]
        total = self._settings.steps
        text = (
            f"step {line['step']:>{len(str(total))}}/{total}  loss {line['loss']:7.4f}  lr {line['lr']:.2e}  "
            f"grad_norm {line['grad_norm']:6.3f}  {line['tokens_per_second']:,.0f} tokens/s  "
            f"{line['memory_gib']:.1f} GiB"
        )
        if "mfu" in line:
            text += f"  MFU {line['mfu']:.1%}"
        log.info(text)

    def _training_tags(self, lines: list[Line], worst_rank_loss: float) -> dict[str, Any]:
        """The tags are TorchTitan's and Titan-OELLM's, which existing dashboards use. None is not drawn."""
        assert self._last_batch
        line = lines[-1]
        tags = {
            "loss_metrics/global_avg_loss": line["loss"],
            "loss_metrics/global_max_loss": worst_rank_loss,
            "loss_metrics/z_loss": line.get("z_loss"),
            "grad_norm": line["grad_norm"],
            "learning_rate": line["lr"],
            "lr": line["lr"],
            "n_tokens_seen": line["tokens"],
            "moe/balance_loss": line.get("balance_loss"),
            "moe/max_load": line.get("max_expert_load"),
        }
        if line["loss"] < 100:
            tags["loss_metrics/global/avg_ppl"] = math.exp(line["loss"])
        if self._settings.skips_spikes:
            tags["skipped_steps"] = sum(line.get("skipped", False) for line in lines)
        return tags | batch_tags(self._last_batch, self._dataset)

    def _machine_tags(self, lines: list[Line], seconds: float, memory: titan.DeviceMemStats) -> dict[str, Any]:
        line = lines[-1]
        tokens_per_second_and_rank = line["tokens_per_second"] / dist.get_world_size()
        tags = {
            "throughput(tps)": tokens_per_second_and_rank,
            "tflops": tokens_per_second_and_rank * self._settings.flops_per_token / 1e12,
            "time_metrics/end_to_end(s)": seconds / len(lines),
            "time_metrics/data_loading(s)": self._data_seconds / len(lines),
            "time_metrics/data_loading(%)": 100 * self._data_seconds / seconds,
            "memory/max_active(GiB)": memory.max_active_gib,
            "memory/max_active(%)": memory.max_active_pct,
            "memory/max_reserved(GiB)": memory.max_reserved_gib,
            "memory/max_reserved(%)": memory.max_reserved_pct,
            "memory/num_alloc_retries": memory.num_alloc_retries,
            "memory/num_ooms": memory.num_ooms,
        }
        if "mfu" in line:
            tags["mfu(%)"] = 100 * line["mfu"]
        return tags

    def _draw_figures(self, lines: list[Line]) -> None:
        for line in lines:
            if self._dashboards and "layers" in line:
                self._dashboards.log_scalars(line["step"], _figure_tags(line["layers"]))

    def _draw_experts(self, dashboards: Dashboards, sums: Sums, step: int) -> None:
        tags = {}
        for block, load in self._expert_loads(sums).items():
            tags[f"moe/layer_{block}/max_load"] = load.max().item()
            tags[f"moe/layer_{block}/min_load"] = load.min().item()
            dashboards.log_histogram(step, f"moe/layer_{block}/load", load, bins=16)
        if tags:
            dashboards.log_scalars(step, tags)


def _layer_tags(line: Line) -> dict[str, Any]:
    tags = {f"layers/{name}": mean for name, mean in line.get("metrics", {}).items()}
    for name, by_block in line.get("metrics_by_layer", {}).items():
        tags |= {f"layers/{name}/{block}": mean for block, mean in by_block.items()}
    return tags


def _figure_tags(figures: Figures) -> dict[str, Any]:
    return {f"{figure}_by_layer/{layer}": value for figure in figures for layer, value in figures[figure].items()}


def _mean(values: list[float]) -> float | None:
    return sum(values) / len(values) if values else None


def _without_non_finite(value: Any) -> Any:
    """JSON has no NaN and no infinity, so they become null."""
    if isinstance(value, dict):
        return {key: _without_non_finite(each) for key, each in value.items()}
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value
