"""The keys of TorchTitan and Titan-OELLM that are not ours, with their kinds and their defaults there."""

from __future__ import annotations

from dataclasses import replace

from oellm.config.key import Key
from oellm.config.schema import CURVES, KEYS
from oellm.config.titan_keys import TITAN_KEYS

# Titan-OELLM's loaders, and the `data.packing` of each.
LOADERS = {
    "MMapDataset": "concat",
    "ChunkedMMapDataset": "concat",
    "DeterministicPackedDataset": "concat",
    "BestFitPackedDataset": "best_fit",
}

# What Titan-OELLM's main branch adds to TorchTitan's keys.
_ADDED = (
    Key("job.continue_training", "bool", False),
    Key("model.use_flex_attn", "bool", False),
    Key("model.tie_embedding", "bool", False),
    Key("model.qk_norm_scale_mode", "str", "scalar"),
    Key("data.dataloader", "str", "MMapDataset", choices=tuple(LOADERS)),
    Key("data.best_fit_buffer_size", "int", 32),
    Key("data.bfp_cache_dir", "str", ""),
    Key("data.local_batch_size", "int", 8),
    Key("data.seq_len", "int", 2048),
    Key("training.debug_moe_force_load_balance", "bool", False),
    Key("lr_scheduler.scheduler_type", "str", "wsd", choices=("universal", "wsd", "wdd", "cosine")),
    Key("lr_scheduler.lr_min_ratio", "float", None, optional=True),
    Key("lr_scheduler.stable_decay_ratio", "float", 0.0),
    Key("parallelism.enable_compiled_autograd", "bool", False),
    Key("compile.mode", "str", None, optional=True),
    Key("validation.dataloader", "str", "MMapDataset"),
    Key("validation.split_seed", "int", 42),
    Key("parameter_logging.log_gates", "bool", False),
    Key("sci_tokenizer.default_add_bos", "bool", True),
    Key("sci_tokenizer.default_add_eos", "bool", False),
    Key("sci_tokenizer.override_hf_bos_behavior", "bool", False),
    Key("sci_tokenizer.override_hf_eos_behavior", "bool", False),
    replace(TITAN_KEYS["model.hf_assets_path"], optional=True),
)
# What its older job files and dumps have, some of which are still on that branch.
_OLDER = (
    Key("job.experiment_folder", "str", ""),
    Key("job.print_args", "bool", False),
    Key("model.custom_import", "str", ""),
    Key("model.max_seq_len", "int", None, optional=True),
    Key("model.use_complex_rope", "bool", False),
    Key("model.use_flash_attn", "bool", None, optional=True),
    Key("data.tokenizer_path", "str", ""),
    Key("training.compile", "bool", None, optional=True),
    Key("training.deterministic", "bool", None, optional=True),
    Key("training.seed", "int", None, optional=True),
    Key("lr_scheduler.warmdown_steps", "int", 0),
    Key("lr_scheduler.warmdown_ratio", "float", None, optional=True),
    Key("lr_scheduler.warmdown_decay_type", "str", None, optional=True, choices=CURVES),
    Key("checkpoint.enable_checkpoint", "bool", None, optional=True),
    Key("normalizer.out_norm_dim_0", "bool", False),
    Key("normalizer.bounded", "bool", False),
    Key("normalizer.normalize_full_tensor", "bool", False),
)
FOREIGN_KEYS = {key.name: key for key in (*TITAN_KEYS.values(), *_ADDED, *_OLDER) if key.name not in KEYS}

# What an entry of `validation.datasets` may hold besides our keys.
VALIDATION_SET_KEYS = (
    Key("dataloader", "str", "MMapDataset", optional=True),
    Key("best_fit_buffer_size", "int", 500, optional=True),
)


def _with_choices(name: str, *choices: str) -> Key:
    return replace(KEYS[name], choices=(*KEYS[name].choices, *choices))


# Our keys, with the further values that another project gives them.
_WIDER = (
    _with_choices("model.name", "qwen3", "llama3"),
    _with_choices("optimizer.name", "muon"),
    _with_choices("checkpoint.async_mode", "async_with_pinned_mem"),
    replace(KEYS["validation.datasets"], columns=(*KEYS["validation.datasets"].columns, *VALIDATION_SET_KEYS)),
)

# Every key as a user may write it.
ALL_KEYS = {**FOREIGN_KEYS, **KEYS, **{key.name: key for key in _WIDER}}
