import html
import json
import re
import shutil
import tracemalloc
from datetime import datetime, timezone
from html.parser import HTMLParser
from xml.etree import ElementTree

import matplotlib
import pytest

from oellm.report.chart import Line, chart
from oellm.report.curve import Curve, Point
from oellm.report.history import History
from oellm.report.page import page, read_histories
from oellm.run.folder import RunFolder
from tests.evaluation.support import here, refused, write_lines
from tests.support.commands import ROOT
from tests.support.jobs import metrics
from tests.support.ranks import train
from tests.test_sides import on_login_node

HOSTILE = '<script>alert("&")'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.texts = set(), set(), []
        markup = path.read_text(encoding="utf-8")
        self.terms = dict(re.findall("<dt>(.*?)</dt><dd>(.*?)</dd>", markup))
        self.feed(markup)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.texts.append(data)


def test_runs_are_shown_together_escaped_and_without_torch(trained, tiny_job, tmp_path):
    settings = {"validation.enable": True, "validation.data_source": "split", "validation.split_samples": 5}
    job = tiny_job({**settings, "job.description": f"note {HOSTILE}"})
    train(job, "--training.steps=2")
    run = train(job, "--training.steps=3").rename(tmp_path / HOSTILE)  # A job would take the name for a placeholder.
    exam = write_lines(tmp_path / "<b>exam.jsonl", [{"context": "the", "choices": ["model", "q"], "answer": 0}])
    here("benchmarks", "run", run, "--multiple-choice", exam, "--all-checkpoints", "--record")
    here("generate", run, "--prompt", f"</pre>{HOSTILE}", "--max-tokens=3", "--record")
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "lo')  # A live run is in the middle of a line.

    on_login_node("report", run, shutil.copytree(trained(), tmp_path / "other"), "--output", tmp_path / "page.html")
    page = Page(tmp_path / "page.html")
    assert not page.tags & {"script", "link", "img"} and not page.attributes & {"src", "href"}
    assert all(link.startswith("#") for link in re.findall('href="(.*?)"', (tmp_path / "page.html").read_text()))
    shown = {"Loss", "Learning rate", "Gradient norm", "Throughput", "Validation loss", "<b>exam: accuracy", "3 of 3"}
    shown |= {HOSTILE, f"</pre>{HOSTILE}", f": note {HOSTILE}", f"{HOSTILE}: restart at 2", "training.steps: 2 to 3"}
    assert shown | {"other", "optimizer.lr", "0.003", "0.02"} <= set(page.texts)
    assert "model.dim" not in page.texts


def test_the_time_lost_to_each_restart_is_counted_once(tmp_path):
    def allocation(second, step):
        started = datetime.fromtimestamp(second, timezone.utc).isoformat()
        return {"started": started, "cursor": {"step": step}, "changed": {}, "settings": {}}

    def steps(*times):
        return [{"step": step, "loss": 1.0, "time": second} for step, second in times]

    # Saved at step 2; killed after step 4; killed again after step 3; then finished.
    allocations = [allocation(1000, 0), allocation(1100, 2), allocation(1300, 2)]
    (tmp_path / "provenance.json").write_text(json.dumps({"format_version": 1, "allocations": allocations}))
    write_lines(tmp_path / "metrics.jsonl", steps((1, 1010), (2, 1020), (3, 1310), (4, 1320)))
    (tmp_path / "logs").mkdir()
    write_lines(tmp_path / "logs/metrics-superseded.jsonl", steps((3, 1030), (4, 1040), (3, 1110)))
    restarts = History(RunFolder(tmp_path), "run").restarts
    assert [(r.repeated_steps, r.repeated_seconds, r.waiting_seconds) for r in restarts] == [(2, 20, 60), (1, 10, 190)]


def test_scores_on_fewer_items_get_a_curve_of_their_own(tmp_path):
    RunFolder(tmp_path).write_status("running", 2)
    lines = [{"step": step, "benchmarks": {"piqa": {"items": items}}} for step, items in ((1, 9), (2, 9), (2, 1838))]
    write_lines(tmp_path / "metrics.jsonl", lines)
    found = History(RunFolder(tmp_path), "run").benchmarks
    assert {name: list(steps) for name, steps in found.items()} == {"piqa (9 items)": [1, 2], "piqa (1,838 items)": [2]}


def line_of(values, name="run", number=0):
    return Line(number, name, [Point(step, value, value, value) for step, value in enumerate(values, 1)])


def texts_in(picture):
    return [element.text for element in ElementTree.fromstring(picture).iterfind(".//{*}text")]


def test_a_long_curve_stays_small_and_keeps_its_spike():
    curve = Curve()
    for step in range(1, 100_001):
        curve.add(step, 9.0 if step == 31_337 else 2.0 + step % 7 / 100)
    picture = chart("Loss", "", [Line(0, "run", curve.points)])
    assert max(point.value for point in curve.points) < 2.1
    assert len(picture) < 40_000 and "9" in texts_in(picture)  # The axis reaches up to the spike.


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("options", [{"may_be_log": True}, {"from_zero": True}])
@pytest.mark.parametrize("values", [[0.0], [5.0, 5.0], [1e-12, 1e300], [-1.0, 1.0], [1.0, 1.0 + 1e-15]])
def test_odd_curves_are_drawn_inside_the_picture(values, options):
    root = ElementTree.fromstring(chart("Odd", "", [line_of(values)], **options))
    height = float(root.get("viewBox").split()[3])
    markers = root.findall(".//{*}use[{*}title]")
    assert [0 < float(marker.get("y")) < height for marker in markers] == [True] * len(values)
    assert [marker[0].text for marker in markers] == [f"run, step {n}: {v:.6g}" for n, v in enumerate(values, 1)]


@pytest.mark.filterwarnings("error")
def test_a_chart_stands_alone_and_keeps_names_as_text():
    names = ["$\\frac$ and $x^2$", "_hidden", "学習率", HOSTILE, "bell\a"]
    lines = [line_of([1.0, 2.0], name, number) for number, name in enumerate(names)]
    with matplotlib.rc_context({"text.usetex": True, "svg.fonttype": "path"}):  # As a user's matplotlibrc may say.
        picture = chart("$5 or $6", "", lines)
    assert {"$5 or $6", *names[:-1], "bell\N{REPLACEMENT CHARACTER}"} <= set(texts_in(picture))


def test_a_run_that_has_just_begun_is_shown_and_other_files_are_spared(tmp_path):
    assert "holds no run" in refused("report", tmp_path, "--output", tmp_path / "page.html")
    RunFolder(tmp_path).write_status("running", 0, steps=9)
    for _ in range(2):
        here("report", tmp_path, "--output", tmp_path / "page.html")
    assert {"0 of 9", "No step has been logged yet."} <= set(Page(tmp_path / "page.html").texts)
    assert "is not a report" in refused("report", tmp_path, "--output", tmp_path / "status.json")


def test_an_edited_plug_in_and_other_data_count_as_settings(tiny_job, tmp_path):
    plugin = tmp_path / "idea.py"
    for name in ("first", "second"):
        plugin.write_text(f"def build_model(model, job): return model  # The {name} idea.")
        train(tiny_job({"job.plugin": plugin, "training.steps": 1}, name))
    record = json.loads((tmp_path / "second/provenance.json").read_text())
    record["allocations"][0]["code"]["sha256"] = record["allocations"][0]["data"]["train"]["digest"] = "0" * 64
    (tmp_path / "second/provenance.json").write_text(json.dumps(record))
    table = page(read_histories([tmp_path / "first", tmp_path / "second"])).partition("Settings that differ")[2]
    assert re.findall("<tr><td>(.*?)</td>", html.unescape(table)) == [
        "the plug-in's text",
        "oellm's sources",
        'the data "train"',
    ]


def test_a_long_curve_keeps_its_mean_and_its_spike_in_few_points():
    curve = Curve()
    for step in range(1, 64_001):
        curve.add(step, 1000.0 if step == 12_345 else step % 2)
    assert len(curve.points) == 500 and curve.points[0] == Point(step=64.5, value=0.5, low=0, high=1)
    assert max(point.high for point in curve.points) == 1000


def report_of(*runs):
    output = runs[0].parent / "page.html"
    here("report", *runs, "--output", output)
    return Page(output)


def test_the_page_and_the_status_lead_with_validation_and_the_page_says_what_was_trained(tiny_job, tmp_path):
    settings = {"validation.data_source": "split", "validation.split_samples": 5, "metrics.layer_freq": 2}
    settings |= {"job.plugin": ROOT / "examples/value_residual.py", "model.layer_types": ["value_residual"]}
    run = train(tiny_job(settings))
    loss = f"{metrics(run)[-1]['validation']['validation']['loss']:.4f}"
    assert here("status", run).splitlines()[1] == f"  validation loss {loss} at step 6"

    shown = report_of(run)
    assert next(iter(shown.terms.items())) == ("Validation loss", loss)
    assert "2 blocks, dim 32, 4 heads (2 KV) of 8, MLP 64" in shown.terms["Model"]
    assert shown.terms["Layers"] == "2 \N{MULTIPLICATION SIGN} value_residual"
    assert shown.terms["Batch"].endswith("= 384 tokens a step") and shown.terms["Tokens"] == "2.304k"
    assert "GPU hours" not in shown.terms and "Before" not in shown.terms
    assert {"Activation size", "Relative update", "block 1", "value_mix", "value_mix by layer"} <= set(shown.texts)

    # The release recorded no count, so it comes from the shapes in the checkpoint.
    record = json.loads((run / "provenance.json").read_text())
    count = record["allocations"][0].pop("parameters")
    (run / "provenance.json").write_text(json.dumps(record))
    assert shown.terms["Parameters"] == report_of(run).terms["Parameters"] == f"{count:,}"


def stored_run(tmp_path, name, lines=None):
    """A copy of a run of the first release, without its checkpoints."""
    source = ROOT / "tests/stored/version-1" / name
    run = shutil.copytree(source, tmp_path / name, ignore=shutil.ignore_patterns("checkpoint"))
    if lines is not None:
        write_lines(run / "metrics.jsonl", lines)
    return run


def validated(step, loss, tokens=9):
    return {"step": step, "validation": {"validation": {"loss": loss, "tokens": tokens}}}


def test_runs_of_the_release_are_described_with_their_parents(tmp_path):
    shown = report_of(*(stored_run(tmp_path, name) for name in ("outputs", "branch", "mixed")))
    assert {"the weights of outputs at step 12", "branch: leaves its parent at 0"} <= set(shown.texts)
    assert shown.terms["Parameters"] == "not recorded" and "5c9605266d06" in shown.terms["Code"]
    assert "By layer" not in shown.texts


def test_scores_from_before_the_first_step_are_shown(tmp_path):
    exam = {"step": 0, "benchmarks": {"exam": {"items": 4, "accuracy": 0.25}}}
    run = stored_run(tmp_path, "branch", [validated(0, 3.5), exam])
    assert report_of(run).terms["Before"] == "3.5000"
    steps = [{"step": 1, "loss": 3.0}, validated(1, 2.5), {"step": 2, "loss": 2.0}]
    write_lines(run / "metrics.jsonl", [validated(0, 3.5), exam, *steps])
    shown = report_of(run)
    assert (shown.terms["Validation loss"], shown.terms["Before"]) == ("2.5000 at step 1", "3.5000")
    assert shown.texts.count("0 (before)") == 2 and "branch, before: 3.5" in shown.texts
    assert "Lower earlier" not in shown.terms
    write_lines(run / "metrics.jsonl", [*steps, validated(2, None)])
    terms = report_of(run).terms
    assert (terms["Validation loss"], terms["Lower earlier"]) == ("not finite", "2.5000 at step 1")


def test_runs_are_ranked_only_on_the_same_validation(tmp_path):
    worse = stored_run(tmp_path, "outputs", [validated(5, 3.0)])
    better = stored_run(tmp_path, "branch", [validated(5, 2.0)])
    texts = report_of(worse, better).texts
    assert texts.index("branch") < texts.index("outputs")
    write_lines(better / "metrics.jsonl", [validated(5, 2.0, tokens=8)])
    texts = report_of(worse, better).texts
    assert texts.index("outputs") < texts.index("branch") and any("differ in their validation" in t for t in texts)


def test_a_divergence_is_told_with_its_first_layer_and_apart_from_spikes(tmp_path):
    lines = [{"step": step, "loss": 2.0, "spike": step in (2, 3, 5, 8, 9)} for step in range(1, 10)]
    for line in lines:
        line["layers"] = {"activation": {"0": 1.0, "1": 10.0 ** line["step"]}, "update": {"0": 0.0, "head": None}}
    lines[-1] |= {"loss": None, "layers": {"activation": {"0": 1.0, "1": None}}}
    run = stored_run(tmp_path, "outputs", lines)
    divergence = {"onset": 7, "first_layer": {"block": "1"}, "first_non_finite": None}
    message = f"Training diverged.\nBlock 1 went first.\n  oellm train {HOSTILE}"
    RunFolder(run).write_status("failed", 9, error={"message": message, "divergence": divergence})
    shown = report_of(run)
    assert (shown.terms["State"], shown.terms["Training loss"]) == ("diverged", "not finite")
    assert {": Training diverged. Block 1 went first.", f"  oellm train {HOSTILE}", "2 to 3; 5"} <= set(shown.texts)
    assert {"block 1 went first", "block 1: not finite at step 9", "outputs: diverges from 7"} <= set(shown.texts)
    assert "outputs: spike at 2 to 3" in shown.texts and not shown.tags & {"script", "image"}


def test_gpu_hours_count_lost_steps_and_not_the_queue(tmp_path):
    def allocation(hour, ranks):
        started = datetime.fromtimestamp(hour * 3600, timezone.utc).isoformat()
        hardware = {"device": "NVIDIA H100", "ranks": ranks}
        return {"started": started, "cursor": {"step": 0}, "changed": {}, "settings": {}, "hardware": hardware}

    allocations = [allocation(0, ranks=8), allocation(10, ranks=4)]
    (tmp_path / "provenance.json").write_text(json.dumps({"format_version": 1, "allocations": allocations}))
    write_lines(tmp_path / "metrics.jsonl", [{"step": n, "loss": 1.0, "time": h * 3600} for n, h in ((1, 1), (2, 13))])
    (tmp_path / "logs").mkdir()
    write_lines(tmp_path / "logs/metrics-superseded.jsonl", [{"step": 2, "loss": 1.0, "time": 2 * 3600}])
    assert History(RunFolder(tmp_path), "run").gpu_seconds == (8 * 2 + 4 * 3) * 3600


def test_memory_does_not_grow_with_the_length_of_a_run(tmp_path):
    def peak_bytes(steps):
        lines = []
        for step in range(1, steps + 1):
            figures = {"layers": {"gradient": {"0": 1.0}}, "metrics": {"gate": 0.5}, "spike": step % 2}
            lines += [{"step": step, "loss": 1.0, **figures}, validated(step, 1 / step)]
        write_lines(tmp_path / "metrics.jsonl", lines)
        tracemalloc.start()
        history = History(RunFolder(tmp_path), "run")
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert history.spike_count == steps // 2 and {1, steps} <= set(history.first_validation_set)
        return peak

    RunFolder(tmp_path).write_status("running", 1)
    assert peak_bytes(8000) < 1.5 * peak_bytes(2000)
