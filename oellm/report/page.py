"""The report's HTML page. It has no script and loads nothing. Every text is escaped where it is placed."""

from __future__ import annotations

import os
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from html import escape
from pathlib import Path

from oellm import __version__
from oellm.config.key import show
from oellm.evaluation.metrics import UNITS, with_error
from oellm.report.chart import Line, chart, colour_of, is_dotted, short
from oellm.report.curve import Point
from oellm.report.history import History, ScoresByStep, is_number
from oellm.run.folder import RunFolder, now

MARK = '<!doctype html>\n<html lang="en" data-oellm-report'  # A file that begins so may be overwritten.
_VALIDATION_UNITS = {
    "loss": "nats per token",
    "perplexity": "per token",
    "bits_per_byte": "bits per UTF-8 byte",
    "accuracy": "share of the tokens",
}
_DRAWN_FOR_VALIDATION = ("loss", "accuracy")
_DRAWN_FOR_BENCHMARKS = ("accuracy", "accuracy_norm", "perplexity", "word_perplexity", "bits_per_byte")
_UNKNOWN = "\N{EN DASH}"


@dataclass(frozen=True)
class _Row:
    cells: Sequence[object]
    run: int | None = None  # A row about one run begins with that run's colour.


def read_histories(paths: Sequence[Path]) -> list[History]:
    """Read each run once, and name it by as much of its path as tells it from the others."""
    folders = dict.fromkeys(path.expanduser().resolve() for path in paths)
    common = os.path.commonpath([folder.parent for folder in folders])
    return [History(RunFolder(folder), str(folder.relative_to(common))) for folder in folders]


def page(runs: Sequence[History]) -> str:
    title = escape(runs[0].name if len(runs) == 1 else f"{len(runs)} runs")
    validation = [run.validation for run in runs]
    benchmarks = [run.benchmarks for run in runs]
    sections = {
        "Training": _training(runs),
        "Validation": _evaluations(runs, validation, "Set", _VALIDATION_UNITS, _DRAWN_FOR_VALIDATION),
        "Benchmarks": _evaluations(runs, benchmarks, "Benchmark", UNITS, _DRAWN_FOR_BENCHMARKS),
        "Restarts": _restarts(runs),
        "Settings that differ": _differences(runs),
        "Samples": _samples(runs),
    }
    body = "".join(f"<h2>{heading}</h2>\n{content}\n" for heading, content in sections.items() if content)
    return (
        f'{MARK}="1"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
        f"<title>{title}</title><style>{Path(__file__).with_name('page.css').read_text()}</style>\n"
        f"<h1>{title}</h1><p>As of {now()}, by oellm {__version__}.</p>\n{_summary(runs)}\n{body}</html>\n"
    )


def _summary(runs: Sequence[History]) -> str:
    header = ["Run", "State", "Step", "Tokens", "Last loss", "Median tokens/s", "Ranks", "Restarts", "Lost to them"]
    rows = [_Row(_summary_cells(run), number) for number, run in enumerate(runs)]
    notes = []
    for run in runs:
        description = run.settings.get("job.description")
        error = run.status.get("error", {}).get("message")
        for note in (description, error):
            if note and note != "default job":  # That is TorchTitan's default description.
                notes.append(f"<p><b>{escape(run.name)}</b>: {escape(note)}</p>")
    return _table(header, rows) + "".join(notes)


def _summary_cells(run: History) -> list[object]:
    last = run.last_step
    state = run.status.get("state", _UNKNOWN)
    if run.status.get("reason"):
        state += f" ({run.status['reason']})"
    steps = run.settings.get("training.steps", run.status.get("steps", 0))
    loss = _UNKNOWN
    if is_number(last.get("loss")):
        loss = f"{last['loss']:.4f}"
    elif last:
        loss = "not finite"
    speeds = [point.value for point in run.curves["tokens_per_second"].points]
    speed = short(statistics.median(speeds)) if speeds else _UNKNOWN
    ranks = _UNKNOWN
    if run.allocations:
        hardware = run.allocations[-1]["hardware"]
        ranks = f"{hardware['ranks']} \N{MULTIPLICATION SIGN} {hardware['device']}"
    progress = f"{last.get('step', 0):,} of {steps:,}"
    lost = _duration(sum(restart.lost_seconds for restart in run.restarts))
    return [run.name, state, progress, short(last.get("tokens", 0)), loss, speed, ranks, len(run.restarts), lost]


def _training(runs: Sequence[History]) -> str:
    def lines(metric: str) -> list[Line]:
        return [
            Line(number, run.name, run.curves[metric].points, [restart.step for restart in run.restarts])
            for number, run in enumerate(runs)
        ]

    charts = [
        chart("Loss", "nats per token", lines("loss"), may_be_log=True),
        _later_loss(lines("loss")),
        chart("Learning rate", "", lines("lr"), from_zero=True),
        chart("Gradient norm", "before clipping", lines("grad_norm"), may_be_log=True),
        chart("Throughput", "tokens per second", lines("tokens_per_second"), from_zero=True),
        chart("MFU", "share of the GPUs' peak", lines("mfu"), from_zero=True),
    ]
    if not any(charts):
        return "<p>No step has been logged yet.</p>"
    caption = "<p>A dashed line marks a restart. A long curve is averaged, inside a band of its extremes.</p>"
    return _grid(charts) + caption


def _later_loss(lines: Sequence[Line]) -> str:
    """The loss's first fall hides the differences that matter. This leaves out a fifth of the shortest run."""
    last_steps = [line.points[-1].step for line in lines if line.points]
    cut = int(min(last_steps, default=0)) // 5
    if cut < 10:
        return ""
    later = []
    for line in lines:
        points = [point for point in line.points if point.step > cut]
        restarts = [step for step in line.restarts if step > cut]
        later.append(replace(line, points=points, restarts=restarts))
    return chart(f"Loss after step {cut:,}", "nats per token", later)


def _evaluations(
    runs: Sequence[History],
    results: Sequence[dict[str, ScoresByStep]],
    noun: str,
    units: dict[str, str],
    drawn: Sequence[str],
) -> str:
    """`results` has an entry for each run: its scores by the name of a validation set or benchmark."""
    rows = []
    charts = []
    for name in dict.fromkeys(name for by_name in results for name in by_name):
        by_run = {number: by_name[name] for number, by_name in enumerate(results) if name in by_name}
        for number, by_step in by_run.items():
            rows.append(_Row([runs[number].name, name, *_latest_scores(by_step, units)], number))
        for metric in drawn:
            lines = [Line(number, runs[number].name, _points(by_step, metric)) for number, by_step in by_run.items()]
            charts.append(chart(f"{name}: {metric}", units[metric], lines, may_be_log="perplexity" in metric))
    return _table(["Run", noun, "Step", "Size", "Latest scores"], rows) + _grid(charts)


def _latest_scores(by_step: ScoresByStep, units: dict[str, str]) -> list[str]:
    step = max(by_step)
    scores = by_step[step]
    counted = "items" if "items" in scores else "tokens"
    values = ", ".join(f"{metric} {with_error(scores, metric)}" for metric in units if metric in scores)
    return [f"{step:,}", f"{scores[counted]:,} {counted}", values]


def _points(by_step: ScoresByStep, metric: str) -> list[Point]:
    points = []
    for step, scores in by_step.items():
        value = scores.get(metric, float("nan"))
        if not is_number(value):
            continue
        error = scores.get(f"{metric}_stderr") or 0.0
        if error >= value:  # A bar down to zero says only that the score is unsure, and fits no logarithmic axis.
            error = 0.0
        points.append(Point(step, value, value - error, value + error))
    return points


def _restarts(runs: Sequence[History]) -> str:
    rows = []
    for number, run in enumerate(runs):
        for restart in run.restarts:
            changes = "; ".join(f"{key}: {show(old)} to {show(new)}" for key, (old, new) in restart.changed.items())
            times = [_duration(restart.repeated_seconds), _duration(restart.waiting_seconds)]
            cells = [run.name, f"{restart.step:,}", restart.started, restart.repeated_steps, *times, changes]
            rows.append(_Row(cells, number))
    return _table(["Run", "After step", "Resumed at", "Steps lost", "Their time", "Not training", "Changed"], rows)


def _differences(runs: Sequence[History]) -> str:
    if len(runs) == 1:
        return ""
    inputs = [run.inputs for run in runs]
    rows = []
    for key in dict.fromkeys(key for own in inputs for key in own):
        values = [show(own.get(key)) if own else _UNKNOWN for own in inputs]
        if key != "job.dump_folder" and len(set(values) - {_UNKNOWN}) > 1:
            rows.append(_Row([key, *values]))
    return _table(["Key", *(run.name for run in runs)], rows) or "<p>None.</p>"


def _samples(runs: Sequence[History]) -> str:
    parts = []
    for number, run in enumerate(runs):
        for record in run.samples:
            for sample in record["samples"]:
                parts.append(f"<p>{_swatch(number)}{escape(run.name)}, step {record['step']:,}</p>")
                parts.append(f"<pre><b>{escape(record['prompt'])}</b>{escape(sample['text'])}</pre>")
    return "".join(parts)


def _table(header: Sequence[str], rows: Sequence[_Row]) -> str:
    if not rows:
        return ""
    lines = ["".join(f"<th>{escape(cell)}</th>" for cell in header)]
    for row in rows:
        texts = [escape(str(cell)) for cell in row.cells]
        if row.run is not None:
            texts[0] = _swatch(row.run) + texts[0]
        lines.append("".join(f"<td>{text}</td>" for text in texts))
    body = "".join(f"<tr>{line}</tr>" for line in lines)
    return f'<div class="wide"><table>{body}</table></div>'


def _swatch(run: int) -> str:
    """A short line in the colour of a run."""
    pattern = "dotted" if is_dotted(run) else "solid"
    return f'<i style="border-top: 3px {pattern} {colour_of(run)}"></i>'


def _grid(charts: Sequence[str]) -> str:
    if not any(charts):
        return ""
    return f'<div class="charts">{"".join(charts)}</div>'


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return _UNKNOWN
    if seconds < 120:
        return f"{seconds:.0f} s"
    if seconds < 7200:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"
