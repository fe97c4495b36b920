import json

import pytest

from oellm.config.load import load_job
from oellm.errors import UserError
from oellm.planning.schedule import resolve_learning_rates
from oellm.run.checkpoint_folder import Progress
from tests.support.commands import oellm, oellm_json
from tests.support.jobs import metrics, schedule_of, write_job
from tests.support.ranks import train

# Where Titan-OELLM's curve is not what the user meant: multipliers by finished updates, or a word of the refusal.
MEANT = {
    "one_step_cooldown": {18: 1.0, 19: 0.01},
    "one_step_main": {9: 1.0, 10: 0.1, 20: 0.0},
    "floor_above_base": "lr_min_absolute",
    "legacy_wsd_keys": {0: 0.01, 99: 1.0, 800: 1.0, 900: 0.5},
    "legacy_cosine_keys": {0: 0.01, 1000: 1.0, 4499.5: 0.6, 7999: 0.2, 9999: 0.01},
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
    schedule = schedule_of(load_job(write_job(folder / "job.toml", settings_of(case))))
    return [schedule.lr_at(step) / case["optimizer_lr"] for step in steps]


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


def test_the_plot_of_a_run_that_starts_late_is_labelled_with_its_steps(tmp_path):
    settings = {"training.steps": 150, "checkpoint.initial_step": 100, "checkpoint.initial_load_model_only": True}
    job = write_job(tmp_path / "job.toml", {**settings, "checkpoint.initial_load_path": str(tmp_path / "weights")})
    lines = [line.split() for line in oellm("schedule", job).stdout.splitlines()]
    assert ["step", "101", "150"] in lines


@pytest.fixture
def job_with(tmp_path):
    def load(steps, **keys):
        settings = {f"lr_scheduler.{name}": value for name, value in keys.items()}
        return load_job(write_job(tmp_path / "job.toml", {"training.steps": steps, "optimizer.lr": 1.0, **settings}))

    return load


def rates(job):
    schedule = schedule_of(job)
    return [schedule.lr_at(finished) for finished in range(job["training.steps"])]


def with_warm_up(job):
    """The job as the plan resolves its schedule, and the warnings."""
    warnings = []
    return resolve_learning_rates(job, Progress(), warnings)[0], warnings


def resumed(job, first):
    """As the plan leaves a job that resumes from the checkpoint of `first`."""
    stored, _ = with_warm_up(first)
    return job.with_inherited({key: stored[key] for key in job.keys if not job.wrote(key)})


@pytest.mark.parametrize(("steps", "warm"), [(1, 0), (19, 0), (20, 2), (300, 30), (50_000, 200)])
def test_a_job_without_a_schedule_warms_up_and_wastes_no_update(job_with, steps, warm):
    job = job_with(steps)
    assert rates(job) == pytest.approx([(step + 1) / warm for step in range(warm)] + [1] * (steps - warm))
    resolved, warnings = with_warm_up(job)
    assert (resolved["lr_scheduler.warm_steps"], warnings) == (warm, [])


@pytest.mark.parametrize("keys", [{"warm_steps": 0}, {"scheduler_type": "universal"}, {"cooldown_steps": 5}])
def test_any_key_of_the_schedule_turns_the_default_warm_up_off(job_with, keys):
    assert rates(job_with(100, **keys))[0] == 1


@pytest.mark.parametrize("steps", [10, 100])
def test_a_longer_run_keeps_the_warm_up_that_it_began_with(job_with, steps):
    first = job_with(steps)
    past = rates(first)
    assert rates(resumed(job_with(1000), first))[:steps] == past


def test_a_rate_between_two_phases_stays_inside_them(job_with):
    schedule = schedule_of(job_with(9, warm_steps=3, main_decay_type="sqrt", cooldown_steps=3))
    assert [schedule.lr_at(finished) for finished in (0.5, 2.5, 5.5, 8.5)] == pytest.approx([0.25, 1, 0.2, 0])


@pytest.mark.parametrize(
    ("key", "value", "switch", "off"),
    [
        ("main_decay_ratio", 0.1, "main_decay_type", "const"),
        ("cooldown_type", "cosine", "cooldown_steps", 0),
        ("warm_type", "sqrt", "warm_steps", 0),
        ("warm_direction", "down", "warm_steps", 0),
    ],
)
def test_a_key_of_a_missing_phase_is_refused_unless_the_phase_is_switched_off(job_with, key, value, switch, off):
    with pytest.raises(UserError, match=f"{key} has no effect .* Set lr_scheduler.{switch}"):
        schedule_of(job_with(10, **{key: value}))
    assert rates(job_with(10, **{key: value, switch: off})) == [1] * 10
