"""A run folder that was moved, copied, purged or finished, and a job that has changed since its run began."""

import copy
import json
import os
import shlex
import shutil
from dataclasses import replace

import pytest

from oellm.config.load import load_job
from oellm.errors import UserError
from oellm.planning.choices import Machine, choose, for_device
from oellm.planning.plan import check_settings, make_plan
from oellm.run.branching import secure_parent
from oellm.run.folder import RunFolder
from tests.support.jobs import TINY, losses, metrics, write_job
from tests.support.ranks import plan_for, train
from tests.training.cases import allocations, saved_steps

PARENTS = {
    "optimizer.lr": 5e-3,
    "optimizer.beta2": 0.99,
    "optimizer.weight_decay": 0.5,
    "optimizer.decay_norms": True,
    "training.max_norm": 0.5,
    "training.z_loss": 1e-3,
    "model.rope_theta": 500.0,
    "model.attn_mask_type": "block_causal",
    "lr_scheduler.warm_steps": 2,
    "checkpoint.interval": 2,
}


@pytest.fixture
def run(one_process, tmp_path):
    """A finished run with checkpoints of the steps 2, 4 and 6, where `tiny_job` will find it."""
    return shutil.copytree(one_process({"checkpoint.interval": 2}), tmp_path / "run")


def rates(run):
    return [line["lr"] for line in metrics(run) if "lr" in line]


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def test_a_branch_that_names_only_its_parent_goes_on_as_the_parent_did(one_process, tmp_path):
    parent = one_process(PARENTS)
    start = {"checkpoint.initial_load_path": parent / "checkpoint/step-2", "checkpoint.initial_load_model_only": False}
    branch = train(write_job(tmp_path / "branch.toml", {"job.dump_folder": tmp_path / "branch", **start}))
    assert (losses(branch), rates(branch)) == (losses(parent)[2:], rates(parent)[2:])


def test_weights_alone_bring_their_settings_and_the_job_beats_them(one_process, tmp_path):
    settings = {"job.dump_folder": tmp_path / "branch", "checkpoint.initial_load_path": one_process(PARENTS)}
    job = write_job(tmp_path / "branch.toml", settings)
    assert {key: plan_for(job).job[key] for key in {**TINY, **PARENTS}} == {**TINY, **PARENTS}
    changed = plan_for(job, "--optimizer.lr=1e-4", "--lr_scheduler.warm_ratio=0.5").job
    assert (changed["optimizer.lr"], changed["optimizer.beta2"], changed["lr_scheduler.warm_steps"]) == (1e-4, 0.99, 0)
    assert "too short for the schedule" in plan_for(job, "--training.steps=1").warnings[0]


def test_a_job_that_is_frozen_before_its_plan_keeps_its_keys_open(one_process, tmp_path):
    settings = {"job.dump_folder": tmp_path / "branch", "checkpoint.initial_load_path": one_process(PARENTS)}
    job = write_job(tmp_path / "branch.toml", settings)
    (tmp_path / "frozen.toml").write_text(load_job(job).to_toml())
    assert plan_for(tmp_path / "frozen.toml").job.values == plan_for(job).job.values


def test_a_resumed_run_keeps_what_its_job_leaves_open(tiny_job, one_process, tmp_path):
    shutil.copytree(one_process(PARENTS), tmp_path / "run")
    job = plan_for(tiny_job({"optimizer.lr": None, "training.steps": 8})).job
    assert {key: job[key] for key in PARENTS} == PARENTS


def test_a_queued_branch_outlives_the_pruning_of_its_parent(tiny_job, run, tmp_path):
    start = {"checkpoint.initial_load_path": run / "checkpoint/step-2", "checkpoint.initial_load_model_only": False}
    job, expected = tiny_job(start, "branch"), losses(run)[2:]
    secure_parent(plan_for(job).job)
    shutil.rmtree(run)
    branch = train(job)
    assert losses(branch) == expected
    assert allocations(branch)[0]["parent"]["path"] == str(run / "checkpoint/step-2")
    assert not (branch / "parent/checkpoint").exists()


def test_a_run_that_has_begun_refuses_another_start(tiny_job, run, one_process):
    with pytest.raises(UserError, match=r"initial_load_path is .* has begun, and it started otherwise"):
        plan_for(tiny_job({"checkpoint.initial_load_path": one_process(PARENTS), "training.steps": 8}))


def test_a_run_that_starts_from_a_member_of_its_own_sweep_resumes(tiny_job, one_process, tmp_path):
    member = shutil.copytree(one_process(), tmp_path / "run/sweep/member")
    job = tiny_job({"checkpoint.initial_load_path": member, "training.steps": 1})
    train(job)
    assert plan_for(job, "--training.steps=2").origin.own_checkpoint.cursor.step == 1


@pytest.mark.parametrize("has_note", [True, False])
@pytest.mark.parametrize("left", ["nothing", "folder", "link"])
def test_a_run_whose_checkpoints_are_gone_is_refused(tiny_job, run, left, has_note):
    shutil.rmtree(run / "checkpoint")
    if left == "folder":
        (run / "checkpoint").mkdir()
    elif left == "link":
        (run / "checkpoint").symlink_to("../unmounted")
    if not has_note:
        (run / "last_save.json").unlink()
    with pytest.raises(UserError, match=r"checkpoints.*give a new job\.dump_folder"):
        plan_for(tiny_job({"training.steps": 8}))


def test_a_run_that_never_saved_starts_again_and_says_so(tiny_job):
    job = tiny_job({"checkpoint.enable": False, "training.steps": 1})
    train(job)
    assert "trained again from its start" in plan_for(job).warnings[0]


def test_a_moved_or_copied_run_resumes_where_its_config_lies(run, tmp_path):
    plan = plan_for(run / "config.toml", "--training.steps=8")
    assert (plan.run.path, plan.origin.own_checkpoint.path) == (run, run / "checkpoint/step-6")
    assert plan_for(run / "config.toml", f"--job.dump_folder={tmp_path}/other").run.path == tmp_path / "other"


def test_a_copy_never_writes_into_the_original(tiny_job, one_process, tmp_path):
    original = train(tiny_job({"training.steps": 1}, "original"))
    before = metrics(original)
    shutil.copytree(original, tmp_path / "run", copy_function=os.link)
    assert len(losses(train(tiny_job({"training.steps": 2})))) == 2 and metrics(original) == before

    shutil.rmtree(tmp_path / "run/checkpoint")
    (tmp_path / "run/checkpoint").symlink_to(original / "checkpoint")
    with pytest.raises(UserError, match="leads to the checkpoints of another run"):
        plan_for(tiny_job())


def test_a_colleagues_run_can_be_planned_but_not_trained(tiny_job, run, monkeypatch):
    job, access = tiny_job({"training.steps": 8}), os.access
    monkeypatch.setattr(os, "access", lambda path, mode: path != run and access(path, mode))  # root may write anywhere.
    assert make_plan(load_job(job), will_train=False).origin.own_checkpoint
    with pytest.raises(UserError, match="is not writable"):
        make_plan(load_job(job))


def test_a_job_without_a_folder_gets_one_of_its_own_name(tiny_job, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = tiny_job({"job.dump_folder": None}, "first")
    second = tiny_job({"job.dump_folder": None, "optimizer.lr": 1e-2}, "second")
    assert [plan_for(job).run.path for job in (first, second)] == [
        tmp_path / "outputs/first",
        tmp_path / "outputs/second",
    ]

    run.rename(tmp_path / "outputs")
    assert plan_for(first, "--training.steps=8").origin.own_checkpoint.path == tmp_path / "outputs/checkpoint/step-6"
    other = plan_for(second)
    assert other.run.path == tmp_path / "outputs/second" and "another optimizer.lr" in other.warnings[0]

    train(second, "--training.steps=1")
    (tmp_path / "elsewhere").mkdir()
    with pytest.raises(UserError, match=r"holds the run of .*second\.toml"):
        load_job(shutil.copy(second, tmp_path / "elsewhere"))


@pytest.mark.parametrize("change", [{"debug.seed": 7}, {"model.depth_init": False}])
def test_other_initial_weights_ask_for_a_new_run(tiny_job, run, change):
    with pytest.raises(UserError, match=rf"{next(iter(change))} is .* new job\.dump_folder"):
        plan_for(tiny_job({**change, "training.steps": 8}))


@pytest.mark.parametrize(
    "change",
    [
        {"optimizer.lr": 0.01},
        {"training.global_batch_size": 6},
        {"lr_scheduler.cooldown_steps": 2},
        {"data.mask_eot_loss": True},
        {"training.steps": 4},
    ],
)
def test_a_finished_run_refuses_a_setting_that_can_no_longer_take_effect(tiny_job, run, change):
    with pytest.raises(UserError, match=rf"{next(iter(change))} (is .* the run is finished|= 4 lies behind)"):
        plan_for(tiny_job(change))


def test_finished_means_that_all_is_done(tiny_job, run, other_tokens, tokens, tmp_path):
    moved = shutil.copytree(tokens, tmp_path / "moved")
    assert plan_for(tiny_job({"metrics.log_freq": 5, "data.chunks_dir": moved})).is_finished

    validated = {"validation.enable": True, "validation.data_prefix": other_tokens, "validation.max_eval_samples": 4}
    for settings in (validated, {**validated, "validation.max_eval_samples": 8}):
        assert not plan_for(tiny_job(settings)).is_finished
        train(tiny_job(settings))
        assert plan_for(tiny_job(settings)).is_finished
    assert [line["step"] for line in metrics(run) if "validation" in line] == [6, 6]

    flip_a_byte(run / "checkpoint/step-6/__0_0.distcp")
    assert not plan_for(tiny_job()).is_finished


def test_a_token_budget_is_counted_from_the_checkpoint_that_is_whole(tiny_job, run):
    flip_a_byte(run / "checkpoint/step-6/__0_0.distcp")
    budget = 4 * 384 + 2 * 768
    train(tiny_job({"training.steps": None, "training.tokens": budget, "training.global_batch_size": 24}))
    assert [(line["step"], line["tokens"]) for line in metrics(run)][-2:] == [(5, budget - 768), (6, budget)]


@pytest.mark.parametrize("batch", [4, 24])
def test_under_a_token_budget_the_rate_follows_the_tokens(tiny_job, batch):
    budget = {"training.steps": None, "training.tokens": 8 * 384, "checkpoint.interval": 4, "optimizer.lr": 7e-3}
    job = tiny_job({**budget, "lr_scheduler.main_decay_type": "linear", "lr_scheduler.main_decay_ratio": 0.0})
    shutil.rmtree(train(job) / "checkpoint/step-8")
    lines = metrics(train(job, f"--training.global_batch_size={batch}"))
    assert [line["lr"] for line in lines] == pytest.approx([1e-3 * (8 - line["tokens"] / 384) for line in lines])
    assert lines[-1]["tokens"] == 8 * 384


def test_a_cooled_run_is_extended_by_the_branch_that_the_refusal_gives(tiny_job, one_process):
    cooled = {"lr_scheduler.cooldown_steps": 3, "checkpoint.interval": 1, "checkpoint.keep_latest_k": 1}
    job = tiny_job(cooled)
    run = train(job)
    assert saved_steps(run) == [3, 6]
    with pytest.raises(UserError, match="would change learning rates that the run has used") as refusal:
        plan_for(job, "--training.steps=9")
    _, _, *arguments = shlex.split(str(refusal.value).splitlines()[-1])
    assert losses(train(*arguments)) == losses(one_process({**cooled, "training.steps": 9}))[3:]

    train(job, "--training.steps=9", "--lr_scheduler.cooldown_steps=0")
    assert saved_steps(run) == [3, 6, 9]


@pytest.mark.parametrize(
    ("schedule", "advice"),
    [
        ({"lr_scheduler.warm_ratio": 0.5}, "--lr_scheduler.warm_steps=3"),
        ({"lr_scheduler.main_decay_type": "cosine"}, "No checkpoint lies before the decay"),
    ],
)
def test_a_length_that_changes_past_rates_is_refused_with_a_way_on(tiny_job, one_process, tmp_path, schedule, advice):
    shutil.copytree(one_process(schedule), tmp_path / "run")
    with pytest.raises(UserError, match=advice):
        plan_for(tiny_job({**schedule, "training.steps": 12}))
    assert plan_for(tiny_job({**schedule, "training.steps": 12, "lr_scheduler.lr_steps": 6})).origin.own_checkpoint


def test_a_plug_in_that_a_run_names_needs_consent_and_ones_own_does_not(tiny_job, tmp_path, monkeypatch):
    plugin = tmp_path / "theirs.py"
    plugin.write_text("def build_model(model, job):\n    return model  # Somebody else's.\n")
    run = train(tiny_job({"job.plugin": plugin, "training.steps": 1}))
    monkeypatch.setenv("OELLM_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "frozen.toml").write_text(load_job(run / "config.toml").to_toml())
    branch = tiny_job({"checkpoint.initial_load_path": run}, "branch")
    for job in (run / "config.toml", tmp_path / "frozen.toml", branch):
        with pytest.raises(UserError, match="OELLM_TRUST_PLUGIN"):
            plan_for(job)
    assert plan_for(tmp_path / "run.toml").plugin

    monkeypatch.setenv("OELLM_TRUST_PLUGIN", allocations(run)[0]["plugin"]["sha256"])
    source = plugin.read_bytes()
    plugin.unlink()
    assert [plan_for(job).plugin.source for job in (run / "config.toml", branch)] == [source, source]


def test_settings_are_checked_without_tokenizer_and_data(tiny_job):
    away = {"model.tokenizer_path": "/no/tokenizer", "data.chunks_dir": "/no/tokens"}
    check_settings(load_job(tiny_job(away)))
    with pytest.raises(UserError, match="nonsense"):
        check_settings(load_job(tiny_job({**away, "model.flavor": "nonsense"})))
    with pytest.raises(UserError, match="tokenizer_path"):
        make_plan(load_job(tiny_job(away)))


def test_a_long_history_is_rewound_without_holding_it(tmp_path):
    import tracemalloc

    run = RunFolder(tmp_path)
    run.logs.mkdir()
    run.metrics.write_text(
        "".join(json.dumps({"step": n, "loss": 1.0}) + "\n" for n in range(1, 60_001)) + '{"step": 6'
    )
    tracemalloc.start()
    run.rewind_metrics(50_000)
    newest, peak = next(run.read_latest_metrics()), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert newest["step"] == 50_000 and peak < 1_000_000
    assert [line["step"] for line in run.read_latest_metrics()] == list(range(50_000, 0, -1))
    assert [line["step"] for line in run.read_superseded_metrics()] == list(range(50_001, 60_001))


def test_planning_leaves_the_given_job_as_it_was(tiny_job):
    job = load_job(tiny_job({"training.steps": 100, "validation.data_source": "split", "validation.split_samples": 2}))
    before = copy.deepcopy(job.values)
    plan = make_plan(job)
    check_settings(job)
    choose(replace(plan, job=for_device(plan.job, on_gpus=False)), Machine())
    assert plan.asked is job and job.values == before
    assert (plan.job["lr_scheduler.warm_steps"], plan.job["validation.enable"]) == (10, True)
    assert plan.job["activation_checkpoint.mode"] is None
