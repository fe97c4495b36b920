"""TensorBoard, statistics by name, and Weights & Biases."""

import json
import os
import shutil
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

import pytest
import tomllib
import torch
from packaging.requirements import Requirement
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from oellm.dashboards import weights_and_biases
from oellm.dashboards.dashboards import Dashboards, DashboardSettings
from oellm.errors import UserError
from tests.evaluation.support import model_of, results
from tests.support.commands import ROOT
from tests.support.commands import run as run_command
from tests.support.jobs import losses, metrics
from tests.support.ranks import on_ranks, plan_for, train
from tests.training.cases import degrees

LOGGED = {"parameter_logging.enabled": True, "parameter_logging.log_interval": 4}
ONLINE = {"metrics.enable_wandb": True, "metrics.wandb_mode": "online"}
HELD_OUT = {"validation.enable": True, "validation.data_source": "split", "validation.split_samples": 5}
TITAN_OELLM_TAGS = """
loss_metrics/global_avg_loss loss_metrics/global_max_loss loss_metrics/global/avg_ppl grad_norm lr learning_rate
n_tokens_seen throughput(tps) tflops time_metrics/end_to_end(s) memory/max_active(GiB) dataset/real_tokens
dataset/padding_tokens dataset/real_tokens_pct dataset/avg_docs_per_seq dataset/batch_size dataset/truncated_seqs
dataset/truncation_rate_pct model_info/total_parameters model_info/trainable_parameters parameter_count/total
validation/val_loss validation/val_perplexity validation/val_accuracy confidence/val/mean confidence/val/accuracy_auc
"""
WANDB_HISTORY = """
import glob, json, sys
from wandb.proto.wandb_internal_pb2 import Record

def records(path):
    # LevelDB's log format: blocks of 32 KiB, and pieces with a header of seven bytes.
    content, place, whole = open(path, "rb").read(), 7, b""
    while place + 7 <= len(content):
        if (left := -place % 32768) and left < 7:
            place += left
        length, kind = int.from_bytes(content[place + 4 : place + 6], "little"), content[place + 6]
        whole, place = whole + content[place + 7 : place + 7 + length], place + 7 + length
        if kind in (1, 4):
            yield Record.FromString(whole)
            whole = b""

runs, losses = set(), {}
for record in (record for path in glob.glob(sys.argv[1] + "/offline-run-*/*.wandb") for record in records(path)):
    if record.HasField("run"):
        runs.add((record.run.project, record.run.run_id))
    row = {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in record.history.item}
    if "loss_metrics/global_avg_loss" in row:
        losses[row["_step"]] = row["loss_metrics/global_avg_loss"]
print(json.dumps([sorted(runs), sorted(losses.items())]))
"""


def curves(run):
    board = EventAccumulator(str(run / "tb")).Reload()
    return {tag: [(event.step, event.value) for event in board.Scalars(tag)] for tag in board.Tags()["scalars"]}


def test_titan_oellms_tags_are_one_curve_across_a_restart(tiny_job):
    job = tiny_job({**HELD_OUT, "validation.freq": 1, "checkpoint.interval": 2, "training.steps": 4})
    shutil.rmtree(train(job) / "checkpoint/step-4")
    run = train(job, "--training.steps=5")
    drawn = curves(run)
    assert set(TITAN_OELLM_TAGS.split()) - drawn.keys() == set() and "mfu(%)" not in drawn
    assert drawn["loss_metrics/global_avg_loss"] == [(n, pytest.approx(v)) for n, v in enumerate(losses(run), 1)]
    validated = [(step, pytest.approx(found["validation"]["loss"])) for step, found in results(run, "validation")]
    assert drawn["validation/val_loss"] == validated and len(validated) == 5
    assert (drawn["model_info/trainable_parameters"], drawn["dataset/real_tokens"][0]) == ([(0, 35_072)], (1, 12 * 32))


@pytest.mark.parametrize("split", [{}, pytest.param(degrees(pipeline=2), marks=pytest.mark.thorough)])
def test_statistics_are_those_of_whole_tensors(trained, split):
    run = trained({**LOGGED, **split}, ranks=2)
    drawn = {tag: dict(points) for tag, points in curves(run).items()}
    gradient_norms = []
    for name, weight in model_of(run).named_parameters():
        prefix = f"model/{name.replace('.', '/')}"
        expected = {"mean": weight.mean(), "std": weight.std()}
        expected |= {"norm": weight.norm(), "norm_md1": weight.norm(dim=1).mean()} if weight.ndim > 1 else {}
        for suffix, value in expected.items():
            assert drawn[f"params/{prefix}/{suffix}"][4] == pytest.approx(value.item(), rel=1e-4, abs=1e-7)
        assert drawn[f"optimizer/{prefix}/exp_avg_sq/mean"].keys() == {1, 4}
        mean, std = (drawn[f"grads/{prefix}/{suffix}"][4] for suffix in ("mean", "std"))
        gradient_norms.append((weight.numel() * mean**2 + (weight.numel() - 1) * std**2) ** 0.5)
    assert torch.tensor(gradient_norms).norm().item() == pytest.approx(min(metrics(run)[-1]["grad_norm"], 1), rel=1e-4)


@pytest.mark.parametrize("gradients", [True, False])
def test_patterns_and_families_choose_the_statistics(tiny_job, gradients):
    settings = {
        "parameter_logging.include_patterns": ["wq", "typo"],
        "parameter_logging.exclude_patterns": ["layers.0."],
        "parameter_logging.log_parameters": False,
        "parameter_logging.log_gradients": gradients,
        "parameter_logging.log_optimizer_states": not gradients,
    }
    job, name = tiny_job({**LOGGED, **settings, "training.steps": 1}), "model/layers/1/attention/wq/weight"
    assert '"typo", which is part of no' in plan_for(job).warnings[0]
    prefixes = {tag.rpartition("/")[0] for tag in curves(train(job)) if "/model/" in tag}
    assert prefixes == (
        {f"grads/{name}"} if gradients else {f"optimizer/{name}/exp_avg", f"optimizer/{name}/exp_avg_sq"}
    )


def test_a_missing_wandb_shows_at_check(tiny_job, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(UserError, match="needs the package wandb"):
        plan_for(tiny_job({"metrics.enable_wandb": True}))


def test_wandb_is_offline_and_one_run_across_a_restart(tiny_job):
    job = tiny_job(
        {"metrics.enable_wandb": True, "metrics.wandb_project": "trial", "metrics.enable_tensorboard": False}
    )
    for steps in (2, 4):
        run = train(job, f"--training.steps={steps}")
    runs, logged = json.loads(run_command([sys.executable, "-c", WANDB_HISTORY, run / "wandb"]).stdout)
    assert runs == [["trial", json.loads((run / "wandb/id.json").read_text())["id"]]]
    assert logged == [[step, loss] for step, loss in enumerate(losses(run), 1)]


class Server(BaseHTTPRequestHandler):
    """W&B during an outage."""

    def do_POST(self):
        self.send_error(503)

    def log_message(self, *_):
        pass


def log_two_steps(plan, variables):
    os.environ.update(variables)
    weights_and_biases.START_SECONDS = 0.5
    dashboards = Dashboards(DashboardSettings.of(plan.job, plan.run.path), 0)
    for step in (1, 2):
        dashboards.log_scalars(step, {"loss_metrics/global_avg_loss": 1 / step})
    dashboards.close()


@pytest.mark.parametrize("key", ["", "k" * 40], ids=["no key", "no server"])
def test_online_wandb_that_cannot_start_logs_offline(tiny_job, tmp_path, key):
    plan = plan_for(tiny_job({**ONLINE, "metrics.enable_tensorboard": False}))
    plan.run.path.mkdir()
    with ThreadingHTTPServer(("127.0.0.1", 0), Server) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        variables = {"WANDB_BASE_URL": f"http://127.0.0.1:{server.server_port}", "WANDB_API_KEY": key}
        variables |= {"HOME": str(tmp_path), "WANDB_ERROR_REPORTING": "false", "no_proxy": "127.0.0.1"}
        on_ranks(1, log_two_steps, plan, variables)
        server.shutdown()
    _, logged = json.loads(run_command([sys.executable, "-c", WANDB_HISTORY, plan.run.path / "wandb"]).stdout)
    assert logged == [[1, 1.0], [2, 0.5]]


@pytest.fixture
def wandb(monkeypatch):
    """In place of the package, whose real run needs a server to hang or to fail half way."""
    package = mock.Mock(Settings=dict, __spec__=mock.Mock())
    monkeypatch.setitem(sys.modules, "wandb", package)
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.delenv("WANDB_MODE", raising=False)
    return package


def draw_two_steps(job):
    plan = plan_for(job)
    plan.run.path.mkdir(exist_ok=True)
    dashboards = Dashboards(DashboardSettings.of(plan.job, plan.run.path), 0)
    for step in (1, 2):
        dashboards.log_scalars(step, {"loss": 1 / step})
    dashboards.close()
    return plan.run.path


@pytest.mark.parametrize(
    ("written", "variable", "modes"),
    [
        ("online", "", ["online"]),
        ("online", "offline", ["offline"]),
        ("online", "disabled", []),
        ("offline", "online", ["offline"]),
        (None, "online", ["online"]),
    ],
)
def test_wandb_mode_of_the_shell_counts(tiny_job, wandb, monkeypatch, written, variable, modes):
    monkeypatch.setenv("WANDB_MODE", variable)
    draw_two_steps(tiny_job({**ONLINE, "metrics.wandb_mode": written}))
    started = [(call.kwargs["mode"], call.kwargs["resume"]) for call in wandb.init.call_args_list]
    assert started == [(mode, "allow" if mode == "online" else None) for mode in modes]


@pytest.mark.parametrize("hangs", [False, True], ids=["fails", "hangs"])
@pytest.mark.parametrize("place", ["init", "log", "finish"])
def test_wandb_neither_ends_nor_holds_a_run(tiny_job, wandb, monkeypatch, caplog, place, hangs):
    released = threading.Event()
    call = getattr(wandb if place == "init" else wandb.init.return_value, place)
    call.side_effect = (lambda *_, **__: released.wait()) if hangs else RuntimeError("The service is gone.")
    if hangs:
        monkeypatch.setattr("oellm.dashboards.dashboards.WANDB_CLOSE_SECONDS", 0.05)
    run = draw_two_steps(tiny_job(ONLINE))
    released.set()
    reason = "it did not finish" if hangs else "The service is gone."
    assert f"Weights & Biases gets nothing more from this allocation: {reason}" in caplog.text
    assert curves(run) == {"loss": [(1, 1.0), (2, 0.5)]}


def test_a_tensorboard_that_cannot_be_written_is_given_up(tiny_job, wandb, tmp_path, caplog):
    (tmp_path / "taken").write_text("A file, and no folder")
    draw_two_steps(tiny_job({**ONLINE, "metrics.save_tb_folder": tmp_path / "taken/tb"}))
    assert "TensorBoard gets nothing more from this allocation: Not a directory." in caplog.text
    assert wandb.init.return_value.log.call_count == 2


def test_every_extra_has_a_wandb_whose_sync_appends():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    wanted = [need for needs in extras.values() for need in map(Requirement, needs) if need.name == "wandb"]
    assert [("0.28.0" in need.specifier, "0.32.0" in need.specifier) for need in wanted] == [(False, True)] * 2
