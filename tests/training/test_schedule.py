import json

import pytest

from oellm.config.load import load_job
from oellm.errors import UserError
from oellm.training.schedule import build_schedule
from tests.support.commands import oellm, oellm_json
from tests.support.jobs import metrics, write_job
from tests.support.ranks import train

# Where Titan-OELLM's curve is not what the user meant: multipliers by finished updates, or a word of the refusal.
MEANT = {
    "one_step_cooldown": {18: 1.0, 19: 0.01},
    "one_step_main": {9: 1.0, 10: 0.1, 20: 0.0},
    "floor_above_base": "lr_min_absolute",
    "legacy_wsd_keys": "decay_ratio",
    "legacy_cosine_keys": "scheduler_type",
    "universal_with_warmup_steps": {0: 0.0, 99: 1.0, 999: 0.1},
    "lr_min_ratio_dead": {0: 0.1, 500: 1.0, 999: 0.1},
    "negative_warm_steps": "at least 0",
    "single_step_run": {0: 1.0},
    "first_step_is_last_main_step": {0: 1.0, 1: 1.0, 10: 0.0},
}


@pytest.fixture
def golden(public_data):
    return json.loads((public_data / "lr_golden.json").read_text())


def settings_of(case):
    keys = {f"lr_scheduler.{name}": value for name, value in case["lr_scheduler"].items()}
    return {"training.steps": case["training_steps"], "optimizer.lr": case["optimizer_lr"], **keys}


def multipliers(case, steps, folder):
    schedule = build_schedule(load_job(write_job(folder / "job.toml", settings_of(case))))
    return [schedule.rate(step) / case["optimizer_lr"] for step in steps]


def test_sound_cases_match_titan_oellm(golden, tmp_path):
    cases = [case for case in golden["cases"] if not case["looks_like_bug"]]
    assert len(cases) > 20
    for case in cases:
        assert multipliers(case, case["steps"], tmp_path) == pytest.approx(case["multipliers"], abs=1e-12), case["name"]


def test_faulty_cases_do_what_was_meant_or_are_refused(golden, tmp_path):
    for case in golden["cases"] + golden["rejected"]:
        if not case["looks_like_bug"]:
            continue
        meant = MEANT[case["name"]]
        if isinstance(meant, str):
            with pytest.raises(UserError, match=meant):
                multipliers(case, [], tmp_path)
        else:
            assert multipliers(case, meant, tmp_path) == pytest.approx(list(meant.values()), abs=1e-12), case["name"]


def test_what_titan_oellm_rightly_rejects_is_refused(golden, tmp_path):
    cases = [case for case in golden["rejected"] if not case["looks_like_bug"]]
    assert cases
    for case in cases:
        with pytest.raises(UserError, match=r"job\.toml: (lr_scheduler|training)\."):
            multipliers(case, [], tmp_path)


def test_the_command_needs_no_data_and_shows_the_rates_that_training_uses(tiny_job, tmp_path):
    settings = {"lr_scheduler.warm_steps": 2, "lr_scheduler.cooldown_steps": 3, "lr_scheduler.min_lr_factor": 0.1}
    bare = write_job(tmp_path / "bare.toml", {**settings, "training.steps": 6, "optimizer.lr": 3e-3})
    assert oellm_json("schedule", bare)["lr"] == [line["lr"] for line in metrics(train(tiny_job(settings)))]
    assert "cooldown  steps 4 to 6" in oellm("schedule", bare).stdout
