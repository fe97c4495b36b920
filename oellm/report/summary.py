"""The top of the page: how each run stands, led by its validation loss, and what went wrong."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from html import escape
from typing import Any

from oellm.report.chart import short
from oellm.report.curve import is_number
from oellm.report.history import History
from oellm.report.markup import UNKNOWN, Row, folded, paragraph, run_name, table

_VALIDATION_LOSS = "Validation loss"
_TITAN_DESCRIPTION = "default job"  # TorchTitan's default.


def summary(runs: Sequence[History]) -> str:
    figures = [_figures(run) for run in runs]
    terms = [term for term in figures[0] if any(own[term] != UNKNOWN for own in figures)]
    notes = "".join(_notes(number, run) for number, run in enumerate(runs))
    if len(runs) == 1:
        tiles = "".join(f"<div><dt>{term}</dt><dd>{escape(figures[0][term])}</dd></div>" for term in terms)
        return f'<dl class="tiles">{tiles}</dl>{notes}'

    numbers = list(range(len(runs)))
    if len({_what_was_validated(run) for run in runs if run.validation}) > 1:
        notes = (
            paragraph("These runs differ in their validation sets or tokenizers, so their losses do not compare.")
            + notes
        )
    else:
        numbers.sort(key=lambda number: _rank(runs[number]))
    rows = [Row([runs[number].name, *(figures[number][term] for term in terms)], number) for number in numbers]
    return table(["Run", *terms], rows, "summary") + notes


def _figures(run: History) -> dict[str, str]:
    step = run.last_step.get("step", run.start_step)
    steps = run.settings.get("training.steps", run.status.get("steps", 0))
    speeds = [point.value for point in run.curves["tokens_per_second"].points]
    figures = {
        _VALIDATION_LOSS: UNKNOWN,
        "Before": UNKNOWN,
        "Lower earlier": UNKNOWN,
        "Training loss": _loss(run.training_loss) if run.last_step else UNKNOWN,
        "State": _state(run),
        "Step": f"{step:,} of {steps:,}",
        "Tokens": short(run.last_step.get("tokens", 0)),
        "Tokens/s": short(round(statistics.median(speeds))) if speeds else UNKNOWN,
        "GPU hours": _hours(run.gpu_seconds),
        "CPU rank hours": _hours(run.cpu_seconds),
    }
    by_step = run.first_validation_set
    if by_step:
        latest = max(by_step)
        figures[_VALIDATION_LOSS] = _loss(by_step[latest]["loss"])
        if latest != step:
            figures[_VALIDATION_LOSS] += f" at step {latest:,}"
        best = min(by_step, key=lambda step: _as_rank(by_step[step]["loss"]))
        if best != run.start_step and _as_rank(by_step[best]["loss"]) < _as_rank(by_step[latest]["loss"]):
            figures["Lower earlier"] = f"{_loss(by_step[best]['loss'])} at step {best:,}"
    if run.start_step in by_step:
        figures["Before"] = _loss(by_step[run.start_step]["loss"])
    return figures


def _loss(value: Any) -> str:
    return f"{value:.4f}" if is_number(value) else "not finite"


def _hours(seconds: float) -> str:
    if not seconds:
        return UNKNOWN
    hours = seconds / 3600
    return f"{hours:,.0f}" if hours >= 10 else f"{hours:.2g}"


def _state(run: History) -> str:
    if run.divergence:
        return "diverged"
    state = run.status.get("state", UNKNOWN)
    if run.status.get("reason"):
        state += f" ({run.status['reason']})"
    return state


def _what_was_validated(run: History) -> tuple[object, ...]:
    by_step = run.first_validation_set
    return next(iter(run.validation)), by_step[max(by_step)]["tokens"], run.inputs.get("the tokenizer")


def _rank(run: History) -> float:
    """The latest validation loss. That of a diverged run may be from before the damage, so it comes last."""
    by_step = run.first_validation_set
    if run.divergence or not by_step:
        return math.inf
    return _as_rank(by_step[max(by_step)]["loss"])


def _as_rank(loss: Any) -> float:
    return loss if is_number(loss) else math.inf


def _notes(number: int, run: History) -> str:
    name = f"<b>{run_name(number, run.name)}</b>"
    notes = ""
    description = run.settings.get("job.description")
    if description and description != _TITAN_DESCRIPTION:
        notes += f"<p>{name}: {escape(description)}</p>"
    if message := run.status.get("error", {}).get("message"):
        notes += f'<div class="alert">{_failure(name, message, run)}</div>'
    return notes


def _failure(name_markup: str, message: str, run: History) -> str:
    """What happened stands first. The rest, which for a divergence has the commands that roll back, is folded."""
    lines = message.splitlines()
    shown = 1
    if run.divergence:
        shown += bool(run.divergence["first_layer"]) + bool(run.divergence["first_non_finite"])
    markup = f"<p>{name_markup}: {escape(' '.join(lines[:shown]))}</p>"
    if rest := "\n".join(lines[shown:]):
        markup += folded("How to go on" if run.divergence else "More", f"<pre>{escape(rest)}</pre>")
    return markup
