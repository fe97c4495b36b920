"""A run that has begun keeps its values, also where a new run of its job file would get others or be refused."""

import json

import pytest

from oellm.config.load import load_job
from oellm.errors import UserError
from oellm.planning.plan import make_plan
from tests.cluster.in_process import in_process
from tests.support.lineage import Lineage, branch_of, save, sources, split

WEB = sources(web="web")
# A dump lists the universal scheduler's keys at their defaults, beside older ones that Titan-OELLM ignored.
DUMP = {
    "job.custom_config_module": "titan_oellm.configs.oellm_job_config",
    "job.config_file": "old.toml",
    "lr_scheduler.scheduler_type": "universal",
    "lr_scheduler.warm_steps": 0,
    "lr_scheduler.warm_ratio": 0.0,
    "lr_scheduler.min_lr_factor": 0.0,
    "lr_scheduler.cooldown_steps": 100,
}


@pytest.fixture
def runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Lineage(tmp_path)


@pytest.mark.parametrize(
    ("theirs", "ours", "value"), [("warmup_steps", "warm_steps", 50), ("lr_min_ratio", "min_lr_factor", 0.1)]
)
def test_a_dump_keeps_the_schedule_that_the_first_release_read_in_it(runs, tmp_path, theirs, ours, value):
    dump = runs.job("run", WEB, DUMP, {f"lr_scheduler.{theirs}": value})
    key = f"lr_scheduler.{ours}"
    assert make_plan(load_job(dump)).job[key] == 0
    began = make_plan(load_job(dump, [f"--{key}={value}"]))  # As that release read the older key.
    save(began, 5)

    frozen = tmp_path / "frozen.toml"
    frozen.write_text(load_job(dump).to_toml())
    for job_file in (dump, frozen):
        assert make_plan(load_job(job_file)).schedule == began.schedule
    assert make_plan(load_job(dump, [f"--{key}=0"])).job[key] == 0


def test_another_validation_length_is_refused_only_before_the_run_begins(runs):
    validating = {**WEB, **split(5), "validation.enable": True}
    other_length = {**validating, "validation.seq_len": 8}
    with pytest.raises(UserError, match=r"validation\.seq_len must equal"):
        runs.plan("run", other_length)

    save(runs.plan("run", validating), 5)
    (warning,) = runs.plan("run", other_length).warnings
    assert "validation.seq_len" in warning
    with pytest.raises(UserError, match=r"validation\.seq_len must equal"):
        runs.plan("branch", other_length, branch_of("run"))


def test_check_lists_the_values_that_come_from_the_checkpoint(runs):
    job = runs.job("run", WEB, {"optimizer.beta2": 0.9, "training.max_norm": 0.5})
    assert json.loads(in_process("check", job, "--json").stdout)["kept"] == {}
    save(make_plan(load_job(job)), 5)

    job = runs.job("run", WEB, {"training.max_norm": 0.5})
    kept = json.loads(in_process("check", job, "--json").stdout)["kept"]
    assert kept["optimizer.beta2"] == 0.9
    assert not {"training.max_norm", "optimizer.beta1"} & kept.keys()  # One is written, and one at its default.
    assert "optimizer.beta2 = 0.9\n" in in_process("check", job).stdout
