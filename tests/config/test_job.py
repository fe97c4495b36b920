"""A job never changes, and each key carries its own rules."""

import dataclasses
import pickle
from pathlib import Path

import pytest

from oellm.config.job import Job
from oellm.config.key import Affects, Key, MayChange
from oellm.config.load import load_job
from oellm.config.schema import KEYS
from oellm.config.titan_keys import TITAN_KEYS
from tests.support.jobs import write_job

GROUPS = [{"match": ["wq"], "lr_factor": 2.0}]


@pytest.fixture
def job(tmp_path):
    return load_job(write_job(tmp_path / "job.toml", {"optimizer.groups": GROUPS, "plugin.width": 3}))


def test_a_job_cannot_be_changed(job):
    before = pickle.loads(pickle.dumps(job))
    with pytest.raises(TypeError):
        job["training.steps"] = 1
    with pytest.raises(TypeError):
        job.origins["training.steps"] = "elsewhere"
    with pytest.raises(TypeError):
        job.keys["training.steps"] = None
    for field in dataclasses.fields(job):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(job, field.name, None)
    assert job == before


def test_what_a_job_hands_out_or_is_given_is_a_copy(job):
    groups = dataclasses.make_dataclass("Groups", ["groups"])
    job["optimizer.groups"][0]["match"].append("wk")
    job["compile.components"].clear()
    job.values["optimizer.groups"].clear()
    job.section("optimizer")["groups"].clear()
    job.tables()["optimizer"]["groups"].clear()
    job.settings(groups, "optimizer").groups.clear()
    assert job["optimizer.groups"] == GROUPS
    assert job["compile.components"] == Job(Path())["compile.components"] == ["model", "loss"]

    steps = [1]
    other = job.with_values({"checkpoint.extra_steps": steps})
    steps.append(2)
    assert other["checkpoint.extra_steps"] == [1]


def test_making_another_job_leaves_the_first_as_it_was(job):
    before = pickle.loads(pickle.dumps(job))
    others = [
        job.with_values({"training.steps": 1}),
        job.with_defaults(["optimizer.groups"]),
        job.with_checkpoint(Path("step-1"), {"data.seed": 1}, is_resuming=True),
        job.with_inherited({"data.seed": 1}),
        job.with_keys([Key("plugin.width", "int", 1)]),
        job.without(["plugin.width"]),
        job.as_planned(),
    ]
    assert job == before and job not in others


def test_a_key_that_states_no_rules_has_the_strictest():
    key = Key("model.new", "int", 1)
    assert key.decides_result and key.may_change is MayChange.NEVER
    assert key.shapes_compiled_code and key.is_replayed


def test_the_rules_of_every_key_agree_with_each_other():
    for name, key in KEYS.items():
        named = [*key.replaced_by, *(other for switch in key.needs for other in (switch.key, *switch.set_by))]
        assert set(named) <= KEYS.keys(), name
        assert key.convert(key.default) == key.default, name
        if key.affects in (Affects.MACHINE, Affects.RECORDS, Affects.LENGTH):
            assert key.may_change is MayChange.ON_RESUME, name


def test_a_key_that_torchtitan_has_too_is_of_its_kind():
    assert [name for name in KEYS.keys() & TITAN_KEYS.keys() if KEYS[name].kind != TITAN_KEYS[name].kind] == []
