"""Titan-OELLM's job files, dumps and command lines."""

import copy
import json
import math
import re
from pathlib import Path

import pytest
from click.testing import CliRunner

from oellm.cli import check
from oellm.config.foreign.keys import FOREIGN_KEYS
from oellm.config.foreign.translate import translate
from oellm.config.load import job_from_arguments, load_job
from oellm.config.model_shape import resolve_shape
from oellm.config.overrides import as_flags
from oellm.config.schema import KEYS
from oellm.config.titan_keys import TITAN_KEYS
from oellm.errors import UserError
from oellm.models import torch_free
from oellm.planning.schedule import resolve_learning_rates
from oellm.planning.titan_oellm import warn_of_other_shape
from oellm.run.checkpoint_folder import Progress
from tests.support.jobs import losses, metrics, schedule_of, write_job
from tests.support.ranks import plan_for, train
from tests.support.token_files import write_pair

WIRING = {
    "job.custom_config_module": "titan_oellm.configs.oellm_job_config",
    "experimental.custom_import": "titan_oellm.models",
    "training.dataset": "oellm_dataset",
}
# Every key that Titan-OELLM adds, at its default, as its dumps have them.
DUMP = """
[job]
config_file = "/opt/titan-oellm/user/configs/old.toml"
custom_config_module = "titan_oellm.configs.sci_job_config"
continue_training = false
[training]
dataset = "sci_dataset"
debug_moe_force_load_balance = false
[parallelism]
enable_compiled_autograd = false
[checkpoint]
extra_steps = []
initial_step = -1
[data]
dataloader = "MMapDataset"
data_prefix = [""]
chunks_dir = [""]
min_doc_len = 10
seed = 42
eos_id = -1
mask_eot_loss = false
best_fit_buffer_size = 32
bfp_cache_dir = ""
local_batch_size = 8
seq_len = 2048
[validation]
enable = false
freq = 100
steps = -1
local_batch_size = -1
data_prefix = ""
dataloader = "MMapDataset"
max_eval_samples = -1
data_source = "offline"
split_samples = 0
split_seed = 42
eval_mode = "concatenated"
datasets = []
[benchmarks]
enable = true
wikitext2_path = ""
wikitext103_path = ""
lambada_path = ""
batch_size = 8
[parameter_logging]
enabled = false
log_interval = 100
log_parameters = true
log_gradients = true
log_optimizer_states = true
include_patterns = []
exclude_patterns = []
log_gates = false
[sci_tokenizer]
default_add_bos = true
default_add_eos = false
override_hf_bos_behavior = false
override_hf_eos_behavior = false
[lr_scheduler]
warmup_steps = 200
decay_type = "linear"
scheduler_type = "wsd"
warm_steps = 0
warm_ratio = 0.0
warm_direction = "up"
warm_type = "linear"
warm_start_ratio = 2.0
main_decay_type = "const"
main_decay_ratio = 0.2
cooldown_steps = 0
cooldown_ratio = 0.0
cooldown_type = "cosine"
stable_decay_ratio = 0.0
[model]
hf_assets_path = "./tests/assets/tokenizer"
tokenizer_path = ""
vocab_size = 50432
head_dim = 128
hidden_dim = 3072
enable_weight_tying = false
moe_enabled = false
moe_inter_dim = 768
norm_eps = 1e-6
depth_init = true
use_flex_attn = false
attn_mask_type = "causal"
qk_norm_type = "QKNormPlus"
mlp_layers = 2
mlp_activation = "swiglu"
tie_embedding = false
rope_scaling_factor = 8
rope_low_freq_factor = 1
rope_high_freq_factor = 4
rope_original_max_position_embeddings = 8192
attn_gate_type = "none"
attn_gate_input = "x"
attn_gate_activation = "sigmoid"
attn_gate_lowrank_dim = 64
attn_gate_bias = true
qk_norm_scale_mode = "scalar"
[experimental]
custom_import = "titan_oellm.models"
"""
# Old keys, and our keys' values that follow from them.
TRANSLATED = [
    ({"model.hf_assets_path": "neox"}, {"model.tokenizer_path": "neox"}),
    ({"model.hf_assets_path": "neox", "model.tokenizer_path": "neox"}, {"model.tokenizer_path": "neox"}),
    ({"model.hf_assets_path": "neox", "model.tokenizer_path": ""}, {"model.tokenizer_path": "neox"}),
    ({"data.tokenizer_path": "neox"}, {"model.tokenizer_path": "neox"}),
    ({"data.bfp_cache_dir": "plans"}, {"data.cache_dir": "plans"}),
    ({"training.seed": 3, "training.deterministic": True}, {"debug.seed": 3, "debug.deterministic": True}),
    ({"job.print_args": True}, {"job.print_config": True}),
    ({"job.experiment_folder": "first"}, {"job.dump_folder": "first"}),
    ({"job.experiment_folder": "first", "job.dump_folder": "./runs/"}, {"job.dump_folder": "./runs/first"}),
    ({"job.experiment_folder": "/first", "job.dump_folder": "runs"}, {"job.dump_folder": "/first"}),
    ({"training.dataset_path": "tokens"}, {"data.chunks_dir": ["tokens"]}),
    ({"checkpoint.async_mode": "async_with_pinned_mem"}, {"checkpoint.async_mode": "async"}),
    ({"data.seq_len": 512, "data.local_batch_size": 2}, {"training.seq_len": 512, "training.local_batch_size": 2}),
    ({"data.seq_len": 512, "training.seq_len": 64}, {"training.seq_len": 64}),
    ({"training.compile": False}, {"compile.enable": False}),
    ({"checkpoint.enable_checkpoint": False}, {"checkpoint.enable": False}),
    ({"model.name": "gpt_plus", "model.tie_embedding": True}, {"model.enable_weight_tying": True}),
    ({"data.dataloader": "BestFitPackedDataset"}, {"data.packing": "best_fit"}),
    ({"data.data_prefix": "a", "data.chunks_dir": "b"}, {"data.data_prefix": ["a"], "data.chunks_dir": []}),
    (
        {"data.dataloader": "ChunkedMMapDataset", "data.data_prefix": "a", "data.chunks_dir": "b"},
        {"data.data_prefix": [], "data.chunks_dir": ["b"], "data.packing": "concat"},
    ),
    (
        {"validation.datasets": [{"name": "a", "dataloader": "BestFitPackedDataset", "best_fit_buffer_size": 500}]},
        {"validation.datasets": [{"name": "a"}]},
    ),
]
# Keys of [lr_scheduler], and the rates of five steps at a peak of 1.
SCHEDULES = [
    ({"warmup_steps": 3}, [0, 0.5, 1, 1, 1]),
    ({"warmup_steps": 3, "lr_min_ratio": 0.5}, [0.5, 0.75, 1, 1, 1]),
    ({"warmdown_steps": 3, "warmdown_ratio": 5.0, "warmdown_decay_type": "exp"}, [5, 2, 1, 1, 1]),
    ({"decay_ratio": 0.8, "decay_type": "cosine", "cooldown_steps": 2}, [1, 1, 1, 1, 0]),
    ({"scheduler_type": "wdd", "stable_decay_ratio": 0.5, "main_decay_type": "linear"}, [1, 0.8, 0.6, 0.4, 0.2]),
    ({"scheduler_type": "cosine", "warmup_steps": 0, "cooldown_steps": 0}, [1, 0.8535534, 0.5, 0.1464466, 0]),
    ({"scheduler_type": "cosine", "warmup_steps": 2, "lr_min_absolute": 0.2}, [0.2, 1, 1, 0.6, 0.2]),
    ({"scheduler_type": "cosine", "decay_ratio": 0.6}, [1, 1, 1, 0.75, 0.25]),
    ({"scheduler_type": "cosine", "decay_ratio": 0.6, "cooldown_steps": 2}, [1, 0.6, 0.2, 0.2, 0]),
    ({"scheduler_type": "wsd", "warmup_steps": 2}, [0.5, 1, 1, 2 / 3, 1 / 3]),
    ({"decay_ratio": 0.4, "scheduler_type": "wsd", "warmup_steps": 2}, [0.5, 1, 1, 1, 0.5]),
    ({"decay_ratio": 0.0, "scheduler_type": "wsd"}, [1, 1, 1, 1, 1]),
    ({"decay_type": "sqrt", "warmup_steps": 1, "cooldown_steps": 0}, [1, 1, 0.5, 1 - 0.5**0.5, 1 - 0.75**0.5]),
    ({"stable_decay_ratio": 0.5, "scheduler_type": "wdd", "decay_ratio": 0.4}, [1, 0.75, 0.5, 0.5, 0.25]),
    ({"warmdown_decay_type": "sqrt", "warmdown_steps": 0, "warmup_steps": 3}, [0, 0.5, 1, 1, 1]),
]
# An old key, a value that has no effect, and what the warning must point to.
WARNED = [
    ("training.dataloader.num_workers", 4, "reads ahead"),
    ("validation.dataset", "sci_dataset", "validation.data_prefix"),
    ("validation.seq_len", 512, "training.seq_len"),
    ("validation.dataloader", "ChunkedMMapDataset", "eval_mode"),
    ("validation.split_seed", 1, "fixed"),
    ("parallelism.enable_compiled_autograd", True, "compile.enable"),
    ("compile.mode", "max-autotune", "default mode"),
    ("data.best_fit_buffer_size", 500, "whole corpus"),
    ("parameter_logging.log_gates", True, "every other"),
    ("sci_tokenizer.default_add_bos", False, "--bos"),
    *((f"sci_tokenizer.{key}", True, "--bos") for key in ("default_add_eos", "override_hf_bos_behavior")),
    ("sci_tokenizer.override_hf_eos_behavior", True, "--bos"),
    ("model.use_flex_attn", True, "attn_mask_type"),
    ("model.use_flash_attn", False, "attn_mask_type"),
    ("model.use_complex_rope", True, "model.name"),
    ("model.max_seq_len", 4096, "training.seq_len"),
    *((f"normalizer.{key}", True, "job.plugin") for key in ("out_norm_dim_0", "bounded", "normalize_full_tensor")),
    ("checkpoint.folder", "checkpoints", "job.dump_folder"),
    ("fault_tolerance.group_size", 2, "oellm submit"),
]
REFUSED = [
    ("job.custom_config_module", "mine.config", "job.plugin"),
    ("model.custom_import", "mine", "job.plugin"),
    ("model.name", "olmo3_custom", "qwen3_custom"),
    ("model.tie_embedding", True, "model.enable_weight_tying"),
    ("model.qk_norm_scale_mode", "matrix", "model.qk_norm_type"),
    ("optimizer.name", "muon", "plain Muon"),
    ("optimizer.name", "adam_cpr", "AdamW"),
    ("training.debug_moe_force_load_balance", True, "model.moe_bias_rate"),
    ("data.dataloader", "SynthPregenDataset", "MMapDataset"),
    ("lr_scheduler.scheduler_type", "doud", "universal"),
    ("checkpoint.exclude_from_loading", ["lr_scheduler"], "checkpoint.initial_load_path"),
]


@pytest.fixture
def old_job(tmp_path):
    return lambda settings, *flags: load_job(write_job(tmp_path / "old.toml", {**WIRING, **settings}), flags)


@pytest.fixture
def dump(tmp_path, byte_tokenizer, tokens):
    (tmp_path / "dump.toml").write_text(DUMP)
    paths = {"job.dump_folder": tmp_path / "run", "model.tokenizer_path": byte_tokenizer, "data.data_prefix": tokens}
    return [tmp_path / "dump.toml", *(f"--{key}={path}" for key, path in paths.items())]


def checked(*arguments):
    result = CliRunner().invoke(check.command, [*map(str, arguments)], catch_exceptions=False)
    return result.output


@pytest.mark.parametrize(
    ("flags", "head_dim", "hidden_dim", "norm_eps"),
    [
        (["--model.flavor=0.6B"], 128, 3072, 1e-6),
        (["--model.flavor=30BA3B", "--model.moe_enabled"], 128, None, 1e-6),
        (["--model.name=gpt_plus"], 16, 512, 1e-5),  # The keys of qwen3_custom are listed, and did not count.
    ],
)
def test_every_key_is_inert_at_its_default(dump, flags, head_dim, hidden_dim, norm_eps):
    plan = plan_for(*dump, *flags)
    job = plan.job
    assert plan.warnings == []
    assert [job[f"model.{key}"] for key in ("head_dim", "hidden_dim", "norm_eps")] == [head_dim, hidden_dim, norm_eps]
    assert job["lr_scheduler.warm_steps"] == 0


@pytest.mark.parametrize(("settings", "expected"), TRANSLATED)
def test_an_old_key_takes_its_intended_effect(old_job, settings, expected):
    job = old_job(settings)
    assert {key: job[key] for key in expected} == expected


@pytest.mark.parametrize(("keys", "rates"), SCHEDULES)
def test_older_schedules(old_job, keys, rates):
    job = old_job({"optimizer.lr": 1.0, "training.steps": 5, **{f"lr_scheduler.{k}": v for k, v in keys.items()}})
    assert next(iter(keys)) in " ".join(job.notes)
    assert [schedule_of(job).lr_at(step) for step in range(5)] == pytest.approx(rates, abs=1e-7)


@pytest.mark.parametrize(("key", "value", "replacement"), WARNED)
def test_a_dead_key_draws_one_line(old_job, key, value, replacement):
    job = old_job({key: value})
    (line,) = job.notes
    assert f"old.toml: {key} has no effect" in line and replacement in line
    assert job.values == old_job({}).values


@pytest.mark.parametrize(("key", "value", "replacement"), REFUSED)
def test_what_is_missing_here_is_refused_in_one_line(old_job, key, value, replacement):
    with pytest.raises(UserError, match=rf"^.*old\.toml: {key} .*{replacement}.*$"):
        old_job({key: value})


def test_all_refusals_come_at_once(old_job):
    with pytest.raises(UserError, match=r"training\.dtype.*\n.*load_only"):
        old_job({"training.dtype": "bfloat16", "checkpoint.load_only": True})


@pytest.mark.parametrize(
    "settings",
    [
        {"model.hf_assets_path": "old", "model.tokenizer_path": "neox"},
        {"training.seed": 1, "debug.seed": 2},
        {"training.seed": 1, "debug.seed": 42},
        {"training.compile": True, "compile.enable": False},
        {"checkpoint.enable_checkpoint": False, "checkpoint.enable": True},
        {"training.dataset_path": "c4", "data.data_prefix": "a"},
        {"data.dataloader": "BestFitPackedDataset", "data.packing": "concat"},
        {"lr_scheduler.warmup_steps": 3, "lr_scheduler.warm_steps": 2},
        {"lr_scheduler.warmup_steps": 3, "lr_scheduler.warm_ratio": 0.1},
        {"lr_scheduler.lr_min_ratio": 0.1, "lr_scheduler.min_lr_factor": 0.2},
    ],
)
def test_both_spellings_in_one_place_are_refused_and_a_flag_overrides_either(old_job, settings):
    theirs, ours = settings
    with pytest.raises(UserError, match=rf"old\.toml: {theirs} = .* contradicts {ours} = "):
        old_job(settings)
    with pytest.raises(UserError, match=rf"command line: {theirs} = .* contradicts {ours} = "):
        old_job({}, *as_flags(settings))
    flag = as_flags({theirs: settings[theirs]})
    assert old_job({ours: settings[ours]}, *flag).values == old_job({}, *flag).values


def test_translating_changes_neither_the_file_nor_the_flags():
    file = {**WIRING, "model.converters": ["float8"], "validation.datasets": [{"dataloader": "MMapDataset"}]}
    flags = {"training.seed": 3}
    before = copy.deepcopy((file, flags))
    values = translate(Path("old.toml"), file, flags).values
    assert (file, flags) == before
    assert values.keys() <= KEYS.keys() and (values["validation.datasets"], values["debug.seed"]) == ([{}], 3)


def test_a_key_of_a_side_branch_is_unknown(old_job):
    with pytest.raises(UserError, match=r"unknown key lr_scheduler\.use_ou_process"):
        old_job({"lr_scheduler.use_ou_process": True})


def test_keys_that_count_only_beside_others(old_job):
    assert not old_job({"job.continue_training": True}).notes
    assert "checkpoint.enable" in old_job({"job.continue_training": True, "checkpoint.enable": False}).notes[0]
    assert not old_job({"model.use_flex_attn": True, "model.attn_mask_type": "block_causal"}).notes


def test_no_old_key_is_left_out():
    tried = {key for settings, _ in TRANSLATED for key in settings} | {case[0] for case in WARNED + REFUSED}
    tried |= {f"lr_scheduler.{key}" for keys, _ in SCHEDULES for key in keys} | {"job.continue_training"}
    assert FOREIGN_KEYS.keys() - TITAN_KEYS.keys() - tried == set()


@pytest.mark.parametrize(
    ("settings", "flags", "key", "value"),
    [
        ({}, "--data.mask-eot-loss", "data.mask_eot_loss", True),
        ({}, "--parameter-logging.no-log-gradients", "parameter_logging.log_gradients", False),
        ({}, "--parameter_logging.no_log_gradients", "parameter_logging.log_gradients", False),
        ({}, "--training.no-compile --training.dataloader.no-pin-memory", "compile.enable", False),
        ({}, "--lr-scheduler.warm-steps 1e2", "lr_scheduler.warm_steps", 100),
        ({}, "--checkpoint.extra-steps 5 1e3 --training.steps 9", "checkpoint.extra_steps", [5, 1000]),
        ({}, "--parameter-logging.include-patterns wq,wk", "parameter_logging.include_patterns", ["wq", "wk"]),
        ({}, "--data.eos-id None --compile.mode None --lr-scheduler.lr-min-ratio None", "data.eos_id", None),
        ({}, "--data.eos-id -1", "data.eos_id", -1),
        ({"model.qk_norm": True}, "--model.qk-norm None", "model.qk_norm", None),
        ({}, "--model.qk-norm False", "model.qk_norm", False),
        ({}, "--model.hf_assets_path=a -- --model.tokenizer_path=a", "model.tokenizer_path", "a"),
        ({"model.hf_assets_path": "old"}, "--model.tokenizer_path=a", "model.tokenizer_path", "a"),
        ({"model.tokenizer_path": "old"}, "--model.hf-assets-path a", "model.tokenizer_path", "a"),
        ({"data.dataloader": "BestFitPackedDataset"}, "--data.packing=concat", "data.packing", "concat"),
        ({"data.packing": "best_fit"}, "--data.dataloader=MMapDataset", "data.packing", "concat"),
    ],
)
def test_flags_in_every_spelling_beat_the_file(old_job, settings, flags, key, value):
    job = old_job(settings, *flags.split())
    assert (job[key], job.notes) == (value, ())


def test_a_flag_names_the_job_file(tmp_path):
    path = str(write_job(tmp_path / "a.toml", {"training.steps": 3}))
    for arguments in (["--job.config_file", path], [f"--job.config-file={path}"]):
        assert job_from_arguments(arguments)["training.steps"] == 3
    with pytest.raises(UserError, match="Give one job file"):
        load_job(path, ["--job.config_file=b.toml"])


# In millions, at a vocabulary of 151,936: as Titan-OELLM declares them, and as it was seen to build them.
@pytest.mark.parametrize(
    ("flavor", "declared", "built"),
    [("125M768", 222.9, 360.8), ("1.7B", 1777.0, 1017.3), ("8B", 9479.0, 3335.4), ("30BA3B", 30532.1, 2434.5)],
)
def test_both_sizes_are_told_and_the_keys_for_the_old_one_build_it(old_job, flavor, declared, built):
    def told(settings, *flags):
        job = old_job({"model.flavor": flavor, "model.vocab_size": 151936, **settings}, *flags)
        resolved = resolve_shape(job, 257)
        warnings = resolved.warnings + warn_of_other_shape(resolved.job, resolved.shape)
        return round(torch_free.describe(resolved.shape).parameter_count / 1e6, 1), " ".join(warnings)

    def sizes(warning):
        return [round(int(size.replace(",", "")) / 1e6, 1) for size in re.findall(r"\d+(?:,\d{3}){2,}", warning)]

    size, warning = told({})
    assert [size, *sizes(warning)] == [declared, declared, built]
    keys = {f"model.{key}": json.loads(value) for key, value in re.findall(r"(\w+) = (\w+)", warning)}
    assert told(keys) == (built, "")
    size, warning = told({**keys, "job.config_file": "old.toml"})
    assert [size, *sizes(warning)] == [built, declared, built]


@pytest.mark.parametrize("wiring", [WIRING, {"experimental.custom_import": "titan_sci.models"}])
def test_open_keys_have_titan_oellms_defaults(tmp_path, wiring):
    keys = ("data.min_doc_len", "optimizer.decay_norms", "model.vocab_size", "lr_scheduler.warm_steps")
    keys += ("model.moe_bias_rate", "model.moe_aux_loss_coeff")

    def settled(settings, vocabulary=257):
        job = load_job(write_job(tmp_path / "job.toml", {"model.flavor": "debugmodel_moe", **settings}))
        job, _ = resolve_learning_rates(resolve_shape(job, vocabulary).job, Progress(), warnings=[])
        return [job[key] for key in keys], [key for key in keys if job.wrote(key)]

    assert settled(wiring) == ([10, True, 50432, 0, 0.001, 0], [])
    assert settled({}) == ([1, False, 257, 200, 0, 0.001], [])
    written = {"data.min_doc_len": 1, "optimizer.decay_norms": False, "model.moe_aux_loss_coeff": 0.01}
    assert settled({**wiring, **written}, 60_000)[0] == [1, False, 60_000, 0, 0, 0.01]


def test_a_branch_has_the_vocabulary_and_the_balancing_of_its_parents_weights(old_job):
    job = old_job({"model.flavor": "debugmodel_moe", "checkpoint.initial_load_path": "parent"})
    job = job.with_checkpoint(Path("parent"), {"model.vocab_size": 257, "model.moe_bias_rate": 0.0}, is_resuming=False)
    shape = resolve_shape(job, 257).shape
    assert (shape.vocab_size, shape.moe_bias_rate) == (257, 0)


def test_a_translated_key_counts_as_written(old_job):
    job = old_job({"model.hf_assets_path": "a", "data.dataloader": "MMapDataset"}, "--lr_scheduler.warmup_steps=5")
    assert job.wrote("model.tokenizer_path") and job.wrote("data.packing") and job.is_flag("lr_scheduler.warm_steps")
    assert old_job({}).is_open("data.packing")


def test_the_flag_of_the_run_folder_is_not_added_to(old_job):
    job = old_job({"job.experiment_folder": "first"}, "--job.dump_folder=elsewhere")
    assert job["job.dump_folder"] == "elsewhere" and "experiment_folder" in job.notes[0]


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("qwen3_custom", "lr_scheduler.scheduler_type", "cosine"),
        ("qwen3_custom", "lr_scheduler.warmup_steps", 1000),
        ("qwen3_custom", "lr_scheduler.decay_ratio", 0.3),
        ("qwen3_custom", "lr_scheduler.lr_min_ratio", 0.1),
        ("qwen3_custom", "data.seq_len", 512),
        ("qwen3_custom", "model.attn_mask_type", "block_causal"),
        ("qwen3_custom", "model.qk_norm_type", "RMSNorm"),
        ("qwen3_custom", "model.tie_embedding", True),
        ("qwen3_custom", "validation.datasets", [{"name": "other"}]),
        ("gpt_plus", "model.attn_mask_type", "block_causal"),
        ("gpt_plus", "model.attn_gate_type", "scalar"),
        ("gpt_plus", "model.hidden_dim", 1024),
        ("gpt_plus", "model.rope_theta", 1e4),
        ("gpt_plus", "model.enable_weight_tying", True),
    ],
)
def test_a_dump_leaves_out_what_its_run_ignored_and_says_so(old_job, name, key, value):
    dumped = {"job.config_file": "old.toml", "model.name": name}
    job = old_job({**dumped, key: value})
    (line,) = job.notes
    assert f"{key} = " in line and "Titan-OELLM ignored it" in line
    assert job.values == old_job(dumped).values


def test_a_dump_of_gpt_plus_builds_the_model_that_ran_and_flags_still_count(old_job):
    listed = {"qk_norm": True, "head_dim": 128, "hidden_dim": 3072, "norm_eps": 1e-6, "rope_theta": 1e6}
    listed |= {"name": "gpt_plus", "attn_mask_type": "block_causal", "use_flex_attn": True}
    dumped = {"job.config_file": "old.toml", **{f"model.{key}": value for key, value in listed.items()}}
    job = old_job(dumped)
    shape = resolve_shape(job, 257).shape
    assert (shape.head_dim, shape.hidden_dim, shape.norm_eps, shape.rope_theta) == (16, 512, 1e-5, 5e5)
    assert (shape.attn_mask_type, job.notes) == ("block_causal", ())
    job = old_job(dumped, "--model.head_dim=128", "--lr_scheduler.warmup_steps=7")
    assert (resolve_shape(job, 257).shape.head_dim, job["lr_scheduler.warm_steps"]) == (128, 7)


def test_check_links_to_the_differences_for_an_old_job_only(dump, tiny_job):
    assert "docs/titan-oellm.md#where-we-differ" in checked(*dump)
    assert "Titan-OELLM" not in checked(tiny_job())


def test_an_old_run_is_left_alone(dump, tmp_path):
    (tmp_path / "run/checkpoint/step-5").mkdir(parents=True)
    with pytest.raises(UserError, match=r"no oellm run wrote it.*checkpoint\.initial_load_path"):
        plan_for(*dump)


@pytest.mark.parametrize(
    ("name", "parameters"),
    [("qwen3_custom", 543_752_192), ("gpt_plus", 505_994_240), ("run-dump-130m", 124_623_936)],
)
def test_its_own_files_are_checked_and_train(public_data, byte_tokenizer, tmp_path, name, parameters):
    documents = [[97 + (n + i) % 5 for i in range(130 + n)] for n in range(20)]
    paths = {
        "job.dump_folder": tmp_path / "run",
        "model.tokenizer_path": byte_tokenizer,
        "data.data_prefix": write_pair(tmp_path / "train", documents, style="titan"),
        "data.chunks_dir": write_pair(tmp_path / "chunks/chunk_0003", documents, style="titan").parent,
        "validation.data_prefix": write_pair(
            tmp_path / "valid", [[*reversed(text)] for text in documents[:2]], style="titan"
        ),
    }
    job = [public_data / f"titan-oellm-configs/{name}.toml", *(f"--{key}={path}" for key, path in paths.items())]
    assert f"{parameters:,} parameters" in checked(*job)
    small = "--model.dim=32 --model.n-layers=1 --model.n-heads=2 --model.n-kv-heads=2 --model.vocab-size=257"
    short = "--training.seq-len=32 --training.steps=10 --compile.no-enable --optimizer.lr=1e-2"
    run = train(*job, *small.split(), "--model.hidden-dim=32", *short.split())
    first, *_, last = losses(run)
    assert first == pytest.approx(math.log(257), abs=1.5) and last < first - 1
    assert any("validation" in json.dumps(line) for line in metrics(run)) == (name != "run-dump-130m")
