"""TensorBoard and Weights & Biases behind one interface. The first rank alone has it.

Neither can end or hold a run. One that fails is given up, and the run goes on: metrics.jsonl is the record.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from oellm.dashboards.background import Background
from oellm.dashboards.event_file import EventFile
from oellm.dashboards.weights_and_biases import FINISH_SECONDS, START_SECONDS, WandbRun
from oellm.data.loading.loader import Batch
from oellm.models.shape import count
from oellm.planning.dashboards import wandb_mode
from oellm.planning.plan import Plan

TENSORBOARD_CLOSE_SECONDS = 20
WANDB_CLOSE_SECONDS = START_SECONDS + FINISH_SECONDS + 20  # A short run may end before it has started.


class Boards:
    def __init__(self, plan: Plan, step: int) -> None:
        """What an earlier allocation drew after `step` gives way to what is drawn now."""
        job = plan.job
        self._tensorboard_calls: Background | None = None
        if job["metrics.enable_tensorboard"]:
            self._events = EventFile(plan.run.path / job["metrics.save_tb_folder"], step + 1)
            self._tensorboard_calls = Background("TensorBoard")
            self._tensorboard_calls.call(self._events.flush)
        self._wandb_calls: Background | None = None
        if job["metrics.enable_wandb"] and wandb_mode(job) != "disabled":
            self._wandb = WandbRun(plan, is_online=wandb_mode(job) == "online")
            self._wandb_calls = Background("Weights & Biases")
            self._wandb_calls.call(self._wandb.start)

    def draw(self, step: int, tags: Mapping[str, Any]) -> None:
        """A value of None is left out."""
        known = {tag: value for tag, value in tags.items() if value is not None}
        self._to_tensorboard(lambda events: events.add_scalars(known, step))
        if self._wandb_calls:
            self._wandb_calls.call(lambda: self._wandb.log(known, step))

    def draw_histogram(self, step: int, tag: str, values: Any, bins: int) -> None:
        self._to_tensorboard(lambda events: events.add_histogram(tag, values, step, bins))

    def _to_tensorboard(self, add: Callable[[EventFile], None]) -> None:
        def write() -> None:
            add(self._events)
            self._events.flush()

        if self._tensorboard_calls:
            self._tensorboard_calls.call(write)

    def describe_model(self, plan: Plan, trainable: int, step: int) -> None:
        totals = {"total": plan.parameters, "trainable": trainable}
        self.draw(step, {f"model_info/{kind}_parameters": number for kind, number in totals.items()})
        self.draw(step, {f"parameter_count/{kind}": number for kind, number in totals.items()})
        parts: Counter[str] = Counter()
        for name, size in plan.weights.items():
            parts[name.split(".")[2 if name.startswith("layers.") else 0]] += count({name: size})
        rows = "".join(f"\n| {part} | {number:,} |" for part, number in parts.items())
        table = f"| Part | Parameters |\n|---|---|{rows}"
        self._to_tensorboard(lambda events: events.add_text("model/param_breakdown", table, step))

    def close(self) -> None:
        if self._tensorboard_calls:
            self._tensorboard_calls.close(TENSORBOARD_CLOSE_SECONDS)
        if self._wandb_calls:
            self._wandb_calls.call(self._wandb.finish)
            self._wandb_calls.close(WANDB_CLOSE_SECONDS)


def batch_tags(batch: Batch, plan: Plan) -> dict[str, float]:
    """Titan-OELLM's figures on one rank's rows of a step."""
    (rows, width), is_target = batch.labels.shape, batch.labels >= 0
    filled = np.where(is_target.any(axis=1), width - is_target[:, ::-1].argmax(axis=1), 0)
    eos_ids = [source.eos_id for source in plan.dataset.sources.values() if source.eos_id is not None]
    ends_well = np.isin(batch.labels[np.arange(rows), filled - 1], eos_ids)
    if plan.dataset.mask_eot_loss:  # The last label, an EOS, is hidden.
        ends_well, filled = filled < width, np.minimum(filled + 1, width)
    documents = ((batch.positions == 0) & (np.arange(width) < filled[:, None])).sum()
    figures = {
        "real_tokens": filled.sum(),
        "padding_tokens": rows * width - filled.sum(),
        "real_tokens_pct": 100 * filled.mean() / width,
        "avg_docs_per_seq": documents / rows,
        "batch_size": rows,
        "truncated_seqs": (~ends_well).sum(),
        "truncation_rate_pct": 100 * (~ends_well).mean(),
    }
    return {f"dataset/{name}": float(value) for name, value in figures.items()}
