"""A new run that starts from another's checkpoint."""

import shutil

import numpy as np
import pytest

from oellm.data.loading.loader import Loader
from oellm.errors import UserError
from tests.support.commands import oellm_json
from tests.support.jobs import losses, metrics
from tests.support.ranks import RankError, plan_for, train
from tests.training.cases import allocations, fingerprint, saved_steps


@pytest.fixture
def parent(one_process):
    return one_process({"checkpoint.interval": 2})


def whole(path):
    return {"checkpoint.initial_load_path": path, "checkpoint.initial_load_model_only": False}


def first_rows(plan):
    return Loader(plan.dataset, plan.timeline()).read(plan.start.cursor.step + 1).inputs


def test_a_cooldown_leaves_its_parent_untouched_and_records_it(tiny_job, parent):
    before = fingerprint(parent)
    cooldown = {"training.steps": 7, "lr_scheduler.cooldown_steps": 3, "lr_scheduler.cooldown_type": "linear"}
    run = train(tiny_job({**whole(parent / "checkpoint/step-2"), **cooldown, "training.global_batch_size": None}))
    lines = metrics(run)
    assert [line["step"] for line in lines] == [3, 4, 5, 6, 7]
    assert [line["lr"] for line in lines] == pytest.approx([3e-3, 3e-3, 3e-3, 1.5e-3, 0])
    assert [(x["loss"], x["tokens"]) for x in lines[:4]] == [(x["loss"], x["tokens"]) for x in metrics(parent)[2:]]
    recorded = allocations(run)[0]["parent"]
    assert (recorded["path"], recorded["step"], recorded["model_only"]) == (str(parent / "checkpoint/step-2"), 2, False)
    assert fingerprint(parent) == before


def test_in_a_branch_known_data_goes_on_and_other_data_starts_afresh(tiny_job, parent, tokens, other_tokens):
    branch = {**whole(parent), "training.steps": 9}
    other = {"data.chunks_dir": other_tokens}
    assert np.array_equal(first_rows(plan_for(tiny_job({**branch, **other}))), first_rows(plan_for(tiny_job(other))))

    sources = [
        {"name": name, "path": str(path), "weight": 1} for name, path in (("train", tokens), ("new", other_tokens))
    ]
    mixed = plan_for(tiny_job({**branch, "data.chunks_dir": None, "data.sources": sources}))
    assert mixed.timeline().cursor_after(7).phase.positions_at(84) == {"train": 78, "new": 6}

    longer = plan_for(tiny_job({**branch, "training.seq_len": 64, "model.rope_theta": 1e5}))
    assert not np.array_equal(first_rows(longer), first_rows(plan_for(tiny_job({"training.seq_len": 64}))))


def test_a_branch_that_went_on_with_unread_data_is_reproduced(tiny_job, parent):
    run = train(tiny_job({"checkpoint.initial_load_path": parent, "training.seq_len": 48, "training.steps": 3}))
    assert oellm_json("reproduce", run, "--steps", 3)["identical"]


def test_initial_weights_and_the_initial_step_apply_once(tiny_job, parent, tmp_path):
    copy = shutil.copytree(parent, tmp_path / "parent")
    settings = {"checkpoint.initial_load_path": copy, "checkpoint.initial_step": 100, "training.steps": 104}
    settings |= {"lr_scheduler.warm_steps": 4, "optimizer.name": "Muon"}
    unbroken = train(tiny_job({**settings, "checkpoint.enable": False}, "unbroken"))
    assert losses(unbroken)[0] < losses(parent)[-1] and not saved_steps(unbroken)

    (tmp_path / "run/checkpoint").mkdir(parents=True)  # An empty folder must not cancel the load.
    (tmp_path / "run/.lock").touch()
    job = tiny_job(settings)
    train(job, "--training.steps=102", "--lr_scheduler.lr_steps=4")
    shutil.rmtree(copy)
    assert not plan_for(job).warnings
    run = train(job)
    assert [(line["step"], line["tokens"]) for line in metrics(run)] == [(100 + n, 384 * n) for n in (1, 2, 3, 4)]
    assert (
        [line["lr"] for line in metrics(run)]
        == oellm_json("schedule", job)["lr"]
        == pytest.approx([0, 1e-3, 2e-3, 3e-3])
    )
    assert losses(run) == losses(unbroken)
    with pytest.raises(UserError, match=r"initial_step is 5, but .* has begun"):
        plan_for(job, "--checkpoint.initial_step=5")


def test_a_branch_into_the_parents_own_folder_is_refused(tiny_job, parent):
    with pytest.raises(UserError, match=r"needs a new job\.dump_folder"):
        plan_for(tiny_job({**whole(parent / "checkpoint/step-2"), "job.dump_folder": parent}))


def test_a_damaged_parent_is_refused_and_not_repaired(tiny_job, parent, tmp_path):
    copy = shutil.copytree(parent, tmp_path / "parent")
    shard = copy / "checkpoint/step-6/__0_0.distcp"
    shard.write_bytes(shard.read_bytes()[::-1])
    before = fingerprint(copy)
    with pytest.raises(RankError, match="initial_load_path is damaged"):
        train(tiny_job({"checkpoint.initial_load_path": copy}))
    assert fingerprint(copy) == before
    shard.write_bytes(b"")
    with pytest.raises(UserError, match="initial_load_path is damaged"):
        plan_for(tiny_job({"checkpoint.initial_load_path": copy}))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"checkpoint.initial_load_path": "/no/such/run"}, "which is missing"),
        ({"checkpoint.initial_load_path": "/"}, "has no sound checkpoint.json"),
        ({"checkpoint.initial_load_path": None, "checkpoint.initial_step": 3}, "needs checkpoint.initial_load_path"),
        ({"checkpoint.initial_step": 3}, "brings its own step"),
        ({"training.steps": 6}, "leaves nothing to train"),
        ({"model.n_layers": 3}, "model.n_layers is 3, but"),
        ({"optimizer.name": "Muon"}, "optimizer.name is"),
    ],
)
def test_a_start_that_cannot_be_made_is_refused(tiny_job, parent, changes, message):
    with pytest.raises(UserError, match=message):
        plan_for(tiny_job({**whole(parent), "training.steps": 9, **changes}))
