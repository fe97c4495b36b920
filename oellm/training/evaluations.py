"""Validation and benchmarks between the steps of a run."""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from oellm.data.store.markers import markers_of
from oellm.data.tokenizer.text_bytes import TextBytes
from oellm.evaluation.metrics import UNITS, with_error
from oellm.evaluation.scorer import Scorer
from oellm.evaluation.validation import validate
from oellm.evaluation.validation_set import ValidationSequences
from oellm.models.decoder import Decoder
from oellm.models.rope import rope_table
from oellm.planning.data.validation_keys import SOLE_SET
from oellm.planning.plan import Plan
from oellm.training.metrics import Metrics
from oellm.weights.usage import Usage

VALIDATION, BENCHMARKS = "validation", "benchmarks"
log = logging.getLogger(__name__)


class Evaluations:
    """Built before the first step, so that nothing here can fail for a reason that was there all along."""

    def __init__(self, plan: Plan, parts: Sequence[nn.Module], scorer: Scorer, metrics: Metrics) -> None:
        job, seq_len = plan.job, plan.job["training.seq_len"]
        self._plan, self._parts, self._scorer, self._metrics = plan, parts, scorer, metrics
        self._rows = [ValidationSequences(found, seq_len, job["data.mask_eot_loss"]) for found in plan.validation_sets]
        self._intervals = {}
        if plan.validation_sets:
            self._intervals[VALIDATION] = job["validation.freq"]
            sources = [source for found in plan.validation_sets for source in found.sources]
            markers = [source.eos_id for source in sources]
            markers += [marker for source in sources for marker in markers_of(source.corpus, plan.tokenizer)]
            self._text_bytes = TextBytes(plan.tokenizer, plan.shape.vocab_size, markers)
        if plan.tasks:
            from oellm.evaluation.protocols import Benchmark, Prompts

            self._intervals[BENCHMARKS] = job["benchmarks.freq"] or job["validation.freq"]
            prompts = Prompts(plan.tokenizer, plan.shape.vocab_size)
            self._benchmarks = [Benchmark(task, prompts, _benchmark_context(plan)) for task in plan.tasks]

    def due(self, step: int) -> list[str]:
        is_last = step == self._plan.job["training.steps"]
        return [kind for kind, interval in self._intervals.items() if is_last or step % interval == 0]

    def run(self, kind: str, step: int) -> None:
        began = time.perf_counter()
        modes = {module: module.training for part in self._parts for module in part.modules()}
        for part in self._parts:
            part.eval()
        with torch.no_grad():
            results = self._validate() if kind == VALIDATION else self._score()
        for module, was_training in modes.items():
            module.training = was_training
            if isinstance(module, FSDPModule):  # Some stay gathered for a backward pass, which never comes.
                module.reshard()
        tags: dict[str, Any] = {}
        for number, (name, found) in enumerate(results.items()):
            if kind == VALIDATION:
                tags |= _validation_tags(found, f"{name}/") if name != SOLE_SET else {}
                tags |= _validation_tags(found, "") if number == 0 else {}
                shown = ["loss", "perplexity", "bits_per_byte", "accuracy"]
            else:
                tags |= {f"benchmark/{name}/{key}": value for key, value in found.items() if key != "items"}
                shown = [key for key in UNITS if key in found]
            log.info("step %d  %s: %s", step, name, "  ".join(f"{key} {with_error(found, key)}" for key in shown))
        self._metrics.add_aside(step, tags, {"step": step, kind: results, "seconds": time.perf_counter() - began})

    def _validate(self) -> dict[str, dict[str, Any]]:
        return {
            found.name: validate(rows, found.batch_size, self._scorer, self._text_bytes)
            for found, rows in zip(self._plan.validation_sets, self._rows)
        }

    def _score(self) -> dict[str, dict[str, Any]]:
        job = self._plan.job
        batch_tokens = (job["benchmarks.batch_size"] or job["training.local_batch_size"]) * job["training.seq_len"]
        # Each batch has a size of its own, and would be compiled anew.
        with torch.compiler.set_stance("force_eager"), _reaching(self._parts, _benchmark_context(self._plan)):
            return {
                benchmark.task.name: benchmark.scores(self._scorer.likelihoods(benchmark.requests, batch_tokens))
                for benchmark in self._benchmarks
            }


def _benchmark_context(plan: Plan) -> int:
    """The model's, which a parent may have made longer than the sequences of this run."""
    usage = Usage(**plan.identity["usage"])
    has_fixed_length = plan.degrees.pipeline > 1 or bool(plan.plugin and plan.plugin.get("build_model"))
    # A run of the first release goes on with the context of its earlier scores.
    return plan.job["training.seq_len"] if has_fixed_length or usage.began_unchecked else usage.context


@contextlib.contextmanager
def _reaching(parts: Sequence[nn.Module], context: int) -> Iterator[None]:
    """Gives the model rotary tables for `context` tokens, and then its own again, which compiled blocks expect."""
    tables = {part: part.rope for part in parts if isinstance(part, Decoder) and len(part.rope) < context}
    for part, table in tables.items():
        part.rope = rope_table(part.shape, context).to(table)
    try:
        yield
    finally:
        for part, table in tables.items():
            part.rope = table


def _validation_tags(found: dict[str, Any], prefix: str) -> dict[str, Any]:
    """Titan-OELLM's, which existing dashboards use."""
    tags = {f"validation/{prefix}val_{key}": found[key] for key in ("loss", "perplexity", "bits_per_byte", "accuracy")}
    return {**tags, **{f"confidence/val/{prefix}{key}": value for key, value in found["confidence"].items()}}
