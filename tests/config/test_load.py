import os
from dataclasses import replace

import pytest

from oellm.config.foreign.keys import FOREIGN_KEYS
from oellm.config.job_paths import paths_of
from oellm.config.load import job_from_arguments, load_job
from oellm.config.schema import KEYS
from oellm.config.titan_keys import TITAN_KEYS
from oellm.errors import UserError
from tests.support.jobs import write_job
from tests.support.ranks import plan_for
from tests.training.cases import GPT_PLUS, MOE


@pytest.fixture
def job_file(tmp_path):
    return write_job(tmp_path / "job.toml", {"training.steps": 7, "model.rope_theta": 5.0})


@pytest.mark.parametrize(
    ("flags", "key", "value"),
    [
        ([], "training.steps", 7),
        (["--training.steps=1e4"], "training.steps", 10_000),
        (["--training.seq-len", "64"], "training.seq_len", 64),
        (["--compile.enable"], "compile.enable", True),
        (["--checkpoint.no-enable"], "checkpoint.enable", False),
        (["--checkpoint.enable", "False"], "checkpoint.enable", False),
        (["--checkpoint.extra_steps", "3", "5"], "checkpoint.extra_steps", [3, 5]),
        (["--compile.components=model,loss"], "compile.components", ["model", "loss"]),
        (["--model.rope_theta=None"], "model.rope_theta", None),
    ],
)
def test_flags_beat_the_file_wherever_they_stand(job_file, flags, key, value):
    assert load_job(job_file, flags)[key] == job_from_arguments([*flags, str(job_file)])[key] == value


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"[training\n", "not valid TOML.*line 1"),
        (b"training = 3\n", r"must be a table, headed \[training\]"),
        (b"steps = 3\n", "Did you mean training.steps"),
        (b"[training]\nseq_len = 2\nseq-len = 3\n", "set twice"),
        (b"[training]\nsteps = true\n", "must be a whole number"),
        (b"[optimizer]\nlr = nan\n", "must be a number"),
        (b"[job]\ndescription = '\xe9'\n", "line 2: this is not UTF-8"),
        (b"format_version = 99\n", "newer oellm"),
    ],
)
def test_a_faulty_file_is_refused(job_file, text, message):
    job_file.write_bytes(text)
    with pytest.raises(UserError, match=message):
        load_job(job_file)


@pytest.mark.parametrize("settings", [{"data.eos_id": "None"}, MOE, GPT_PLUS, {"training.tokens": 6 * 12 * 32}])
def test_a_resolved_job_reads_back_as_itself(tiny_job, tmp_path, settings):
    job = plan_for(tiny_job(settings)).job
    (tmp_path / "frozen.toml").write_text(job.to_toml())
    again = plan_for(tmp_path / "frozen.toml")
    assert (again.job.values, again.warnings) == (job.values, [])


def test_a_planned_job_lists_its_paths_and_all_are_absolute(tiny_job, tmp_path, byte_tokenizer, tokens, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text("def build_model(model, job): return model")
    sources = [{"name": "a", "path": os.path.relpath(tokens / "chunk_0000")}]
    relative = {"job.dump_folder": "out", "job.plugin": "mine.py", "data.cache_dir": "cache", "data.sources": sources}
    job = plan_for(tiny_job({**relative, "data.chunks_dir": None})).job
    monkeypatch.chdir("/")
    own = {tmp_path / name for name in ("out", "mine.py", "cache")}
    assert {path.resolve() for path in paths_of(job)} == {*own, byte_tokenizer, tokens}


def other_value(key):
    if key.choices:
        return next(choice for choice in key.choices if choice != key.default)
    others = {"bool": not key.default, "int": 37, "float": 0.37, "str": "other", "list[str]": ["other"]}
    return others.get(key.kind, [["other"]])


def test_a_bypassed_key_of_torchtitan_is_inert_at_its_default_and_reported_otherwise(tmp_path):
    asks_for_what_we_do = {"job.config_file", "metrics.disable_color_printing", "checkpoint.last_save_model_only"}
    read_as_ours = {"model.hf_assets_path", "lr_scheduler.warmup_steps", "lr_scheduler.decay_type"}
    read_as_ours |= {"training.dataset_path", "validation.dataset_path"}
    defaults = load_job(write_job(tmp_path / "job.toml", {})).values
    for name in TITAN_KEYS.keys() - KEYS.keys() - read_as_ours:
        key = FOREIGN_KEYS[name]
        job = load_job(write_job(tmp_path / "job.toml", {name: key.default}))
        assert (job.values, job.notes) == (defaults, ()), name
        if name not in asks_for_what_we_do and len(key.choices) != 1:
            try:
                told = " ".join(load_job(write_job(tmp_path / "job.toml", {name: other_value(key)})).notes)
            except UserError as error:
                told = str(error)
            assert name in told


@pytest.mark.parametrize(
    ("path", "title"),
    [("/hf/hub/models--Qwen--Qwen3-0.6B/snapshots/c1899de", "Qwen/Qwen3-0.6B"), ("/models/mine", "/models/mine")],
)
def test_imported_weights_name_the_model_in_place_of_a_flavor(tiny_job, path, title):
    plan = plan_for(tiny_job())
    imported = replace(plan, start=replace(plan.start, parent={"path": path, "model": {}}))
    assert (plan.model_title, imported.model_title) == ("qwen3_custom debugmodel", f"qwen3_custom from {title}")
