"""The page. It has no script and loads nothing. Every text is escaped, by `_table` or where it is placed."""

from __future__ import annotations

import os
import statistics
from collections.abc import Sequence
from dataclasses import replace
from html import escape
from pathlib import Path
from typing import Any

from oellm import __version__
from oellm.config.key import show
from oellm.evaluation.metrics import UNITS, with_error
from oellm.report.chart import Line, chart, run_class, short
from oellm.report.history import History, is_number
from oellm.run.folder import RunFolder, now

MARK = '<!doctype html>\n<html lang="en" data-oellm-report'
_VALIDATION_UNITS = {
    "loss": "nats per token",
    "perplexity": "per token",
    "bits_per_byte": "bits per UTF-8 byte",
    "accuracy": "share of the tokens",
}
_NONE = "\N{EN DASH}"


def read_histories(paths: Sequence[Path]) -> list[History]:
    """Each run is named by as much of its path as tells it from the others."""
    runs = [RunFolder(path) for path in dict.fromkeys(path.expanduser().resolve() for path in paths)]
    common = os.path.commonpath([run.path.parent for run in runs])
    return [History(run, str(run.path.relative_to(common))) for run in runs]


def page(runs: Sequence[History]) -> str:
    title = escape(runs[0].name if len(runs) == 1 else f"{len(runs)} runs")
    sections = {
        "Training": _training(runs),
        "Validation": _evaluations(runs, "validation", "Set", _VALIDATION_UNITS, ("loss", "accuracy")),
        "Benchmarks": _evaluations(runs, "benchmarks", "Benchmark", UNITS, tuple(UNITS.keys() - {"byte_perplexity"})),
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


def _table(header: Sequence[str], rows: Sequence[tuple[int | None, Sequence[Any]]]) -> str:
    """A row of a run begins with that run's colour."""
    lines = ["".join(f"<th>{escape(cell)}</th>" for cell in header)]
    for number, cells in rows:
        texts = [escape(str(cell)) for cell in cells]
        texts[0] = ("" if number is None else f'<i class="{run_class(number)}"></i>') + texts[0]
        lines.append("".join(f"<td>{text}</td>" for text in texts))
    return f'<div class="wide"><table>{"".join(f"<tr>{line}</tr>" for line in lines)}</table></div>' if rows else ""


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return _NONE
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def _summary(runs: Sequence[History]) -> str:
    rows, notes = [], []
    for number, run in enumerate(runs):
        last, speeds = run.last_step, [speed for _, speed in run.curves["tokens_per_second"].points]
        hardware = run.allocations[-1]["hardware"] if run.allocations else None
        cells = [
            run.name,
            run.status.get("state", _NONE) + (f" ({run.status['reason']})" if run.status.get("reason") else ""),
            f"{last.get('step', 0):,} of {run.settings.get('training.steps', run.status.get('steps', 0)):,}",
            short(last.get("tokens", 0)),
            f"{last['loss']:.4f}" if is_number(last.get("loss")) else "not finite" if last else _NONE,
            short(statistics.median(speeds)) if speeds else _NONE,
            f"{hardware['ranks']} \N{MULTIPLICATION SIGN} {hardware['device']}" if hardware else _NONE,
            len(run.restarts),
            _duration(sum(restart.lost_seconds for restart in run.restarts)),
        ]
        rows.append((number, cells))
        for note in (run.settings.get("job.description"), run.status.get("error", {}).get("message")):
            notes += [f"<p><b>{escape(run.name)}</b>: {escape(note)}</p>"] if note and note != "default job" else []
    header = ["Run", "State", "Step", "Tokens", "Last loss", "Median tokens/s", "Ranks", "Restarts", "Lost to them"]
    return _table(header, rows) + "".join(notes)


def _grid(charts: Sequence[str]) -> str:
    return f'<div class="charts">{"".join(charts)}</div>' if any(charts) else ""


def _training(runs: Sequence[History]) -> str:
    def curves(key: str) -> list[Line]:
        lines = []
        for number, run in enumerate(runs):
            curve, restarts = run.curves[key], [each.step for each in run.restarts]
            lines.append(Line(number, run.name, curve.points, restarts, extremes=curve.extremes))
        return lines

    # The first fall hides the differences that matter. All runs are cut at the same step.
    cut = int(min((line.points[-1][0] for line in curves("loss") if line.points), default=0)) // 5
    later = [replace(line, points=[point for point in line.points if point[0] > cut]) for line in curves("loss")]
    charts = [
        chart("Loss", "nats per token", curves("loss"), may_be_log=True),
        chart(f"Loss after step {cut:,}", "nats per token", later) if cut >= 10 else "",
        chart("Learning rate", "", curves("lr"), from_zero=True),
        chart("Gradient norm", "before clipping", curves("grad_norm"), may_be_log=True),
        chart("Throughput", "tokens per second", curves("tokens_per_second"), from_zero=True),
        chart("MFU", "share of the cards' peak", curves("mfu"), from_zero=True),
    ]
    key = "<p>A dashed line marks a restart. A long curve is averaged, inside a band of its extremes.</p>"
    return _grid(charts) + key if any(charts) else "<p>No step has been logged yet.</p>"


def _evaluations(runs: Sequence[History], kind: str, noun: str, units: dict[str, str], drawn: Sequence[str]) -> str:
    rows, charts = [], []
    for name in dict.fromkeys(name for run in runs for name in getattr(run, kind)):
        results = {number: found for number, run in enumerate(runs) if (found := getattr(run, kind).get(name))}
        for number, by_step in results.items():
            step, scores = max(by_step.items(), key=lambda pair: pair[0])
            measures = ", ".join(f"{key} {with_error(scores, key)}" for key in units if key in scores)
            size = f"{scores['items']:,} items" if "items" in scores else f"{scores['tokens']:,} tokens"
            rows.append((number, [runs[number].name, name, f"{step:,}", size, measures]))
        for key in (key for key in units if key in drawn):
            lines = [_scores_line(number, runs[number].name, by_step, key) for number, by_step in results.items()]
            charts.append(chart(f"{name}: {key}", units[key], lines, may_be_log="perplexity" in key))
    return _table(["Run", noun, "Step", "Size", "Latest scores"], rows) + _grid(charts)


def _scores_line(number: int, name: str, by_step: dict[int, dict[str, Any]], key: str) -> Line:
    points = [(float(step), scores[key]) for step, scores in by_step.items() if is_number(scores.get(key))]
    errors = {step: by_step[int(step)].get(f"{key}_stderr") or 0.0 for step, _ in points}
    # A bar that reaches below zero says only that the score is unsure, and would not fit a logarithmic axis.
    return Line(number, name, points, errors={step: errors[step] for step, value in points if errors[step] < value})


def _restarts(runs: Sequence[History]) -> str:
    rows = []
    for number, run in enumerate(runs):
        for each in run.restarts:
            changes = "; ".join(f"{key}: {show(old)} to {show(new)}" for key, (old, new) in each.changed.items())
            times = map(_duration, (each.repeated_seconds, each.idle_seconds))
            rows.append((number, [run.name, f"{each.step:,}", each.started, each.repeated_steps, *times, changes]))
    return _table(["Run", "After step", "Went on at", "Steps lost", "Their time", "Not training", "Changed"], rows)


def _differences(runs: Sequence[History]) -> str:
    rows, inputs = [], [run.inputs for run in runs]
    for key in dict.fromkeys(key for own in inputs for key in own if key != "job.dump_folder"):
        values = [show(own.get(key)) if own else _NONE for own in inputs]
        if len(set(values) - {_NONE}) > 1:
            rows.append((None, [key, *values]))
    return _table(["Key", *(run.name for run in runs)], rows) or ("<p>None.</p>" if len(runs) > 1 else "")


def _samples(runs: Sequence[History]) -> str:
    return "".join(
        f'<p><i class="{run_class(number)}"></i>{escape(run.name)}, step {record["step"]:,}</p>'
        f"<pre><b>{escape(record['prompt'])}</b>{escape(sample['text'])}</pre>"
        for number, run in enumerate(runs)
        for record in run.samples
        for sample in record["samples"]
    )
