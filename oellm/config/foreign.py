"""Keys of TorchTitan and Titan-OELLM that are not ours. None of them is ever silently ignored.

Such a key is inert at its upstream default. Any other value is translated, draws a warning where
the run is still what was meant, or is refused.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from oellm.config.job import Job
from oellm.config.key import Key, show
from oellm.config.schema import KEYS, TITAN_KEYS

_TITAN_OELLM_DEFAULTS: dict[str, dict[str, Any]] = {
    "job": {"continue_training": False},
    "training": {"debug_moe_force_load_balance": False},
    "parallelism": {"enable_compiled_autograd": False},
    "compile": {"mode": "default"},
    "data": {
        "best_fit_buffer_size": 32,
        "bfp_cache_dir": "",
        "local_batch_size": 8,
        "seq_len": 2048,
    },
    "lr_scheduler": {"lr_min_ratio": 0.0, "stable_decay_ratio": 0.0},
    "validation": {"dataloader": "MMapDataset", "split_seed": 42},
    "parameter_logging": {"log_gates": False},
    "model": {"use_flex_attn": False, "tie_embedding": False, "qk_norm_scale_mode": "scalar"},
}
_LOADERS = {
    "MMapDataset": "concat",
    "ChunkedMMapDataset": "concat",
    "DeterministicPackedDataset": "concat",
    "BestFitPackedDataset": "best_fit",
}

FOREIGN_KEYS = {
    **{name: key for name, key in TITAN_KEYS.items() if name not in KEYS},
    **{
        f"{section}.{name}": Key(f"{section}.{name}", type(default).__name__, default)
        for section, defaults in _TITAN_OELLM_DEFAULTS.items()
        for name, default in defaults.items()
    },
    "data.dataloader": Key("data.dataloader", "str", "MMapDataset", choices=tuple(_LOADERS)),
    "lr_scheduler.scheduler_type": Key("lr_scheduler.scheduler_type", "str", "wsd"),
    "model.hf_assets_path": replace(TITAN_KEYS["model.hf_assets_path"], optional=True),
}

# Values that ask for what oellm does anyway.
_ALREADY_SO: dict[str, tuple[Any, ...]] = {
    "job.custom_config_module": (
        "titan_oellm.configs.oellm_job_config",
        "titan_oellm.configs.sci_job_config",
    ),
    "experimental.custom_import": ("titan_oellm.models",),
    "training.dataset": ("oellm_dataset", "sci_dataset"),
    "job.continue_training": (True,),
    "lr_scheduler.scheduler_type": ("universal",),
    "checkpoint.last_save_model_only": (False,),
    "metrics.disable_color_printing": (True,),
}
_RENAMED = {
    "model.hf_assets_path": "model.tokenizer_path",
    "lr_scheduler.warmup_steps": "lr_scheduler.warm_steps",
    "lr_scheduler.lr_min_ratio": "lr_scheduler.min_lr_factor",
    "data.bfp_cache_dir": "data.cache_dir",
}
# By the start of the key's name.
_HARMLESS = {
    "job.save_config_file": "every run writes config.toml",
    "training.dataloader.": "the loader always reads ahead in a thread",
    "data.best_fit_buffer_size": "best fit plans over the whole corpus",
    "data.local_batch_size": "training.local_batch_size decides",
    "data.seq_len": "training.seq_len decides",
    "validation.dataloader": "validation.eval_mode decides how rows are filled",
    "validation.seq_len": "training.seq_len decides",
    "validation.split_seed": "the held-out documents are one fixed random sample",
    "parameter_logging.log_gates": "gates are logged like every other parameter",
    "checkpoint.initial_load_in_hf": "what checkpoint.initial_load_path holds is told from its files",
    "checkpoint.export_dtype": "checkpoints keep float32 weights, and `oellm export --dtype` converts them",
    "quantize.": "only the converter quantize.linear.float8 is supported",
    "model.use_flex_attn": "model.attn_mask_type alone chooses the kernel",
    "parallelism.disable_loss_parallel": "the fused loss always splits the vocabulary",
    "activation_checkpoint.preserve_rng_state": "it is preserved wherever a model can draw random numbers",
}
_REMEDIES = {
    "lr_scheduler.scheduler_type": 'Use "universal", and pick a curve with main_decay_type or cooldown_type.',
    "lr_scheduler.decay_ratio": "Use lr_scheduler.cooldown_ratio.",
    "lr_scheduler.decay_type": "Use lr_scheduler.main_decay_type or cooldown_type.",
    "lr_scheduler.stable_decay_ratio": "Use lr_scheduler.main_decay_ratio.",
    "parallelism.context_parallel_degree": "Context parallelism cannot be shown to be right yet. Remove the key.",
    "checkpoint.load_step": "Branch from that step with checkpoint.initial_load_path and a new job.dump_folder.",
    "checkpoint.enable_first_step_checkpoint": "Add 1 to checkpoint.extra_steps.",
    "checkpoint.last_save_in_hf": "Run `oellm export` afterwards.",
    "validation.dataset": "Run `oellm tokenize` and set validation.data_prefix.",
    "validation.dataset_path": "Run `oellm tokenize` and set validation.data_prefix.",
    "training.dataset": "Run `oellm tokenize` and set data.chunks_dir.",
    "training.dataset_path": "Run `oellm tokenize` and set data.chunks_dir.",
}


def absorb(job: Job, name: str, value: Any) -> None:
    """Settle a foreign key that the user wrote, once all of our own keys are in `job`."""
    is_default = value == FOREIGN_KEYS[name].default
    if name == "data.dataloader":
        _choose_packing(job, value)
    elif name == "model.tie_embedding":
        _tie(job, value)
    elif name == "model.use_flex_attn" and job["model.attn_mask_type"] == "block_causal":
        return
    elif name in _RENAMED:
        _rename(job, name, value, is_default)
    elif is_default or value in _ALREADY_SO.get(name, ()) or name == "job.config_file":
        return
    elif reason := next((why for start, why in _HARMLESS.items() if name.startswith(start)), None):
        job.warn(name, f"has no effect: {reason}.")
    else:
        remedy = _REMEDIES.get(name, "Remove the key.")
        raise job.error(name, f"= {show(value)} is not supported. {remedy}")


def _choose_packing(job: Job, loader: str) -> None:
    if not job.wrote("data.packing"):
        job["data.packing"] = _LOADERS[loader]
    elif job["data.packing"] != _LOADERS[loader] and loader != "MMapDataset":
        raise job.error("data.dataloader", f"= {show(loader)} contradicts data.packing. Keep one of them.")
    # Titan-OELLM's launcher sets both paths, and the loader's name picks the one that is read.
    if job["data.chunks_dir"] and job["data.data_prefix"]:
        job["data.chunks_dir" if loader == "MMapDataset" else "data.data_prefix"] = []


def _tie(job: Job, tied: bool) -> None:
    """Titan-OELLM has this key for gpt_plus, and ours for qwen3_custom. Its dumps list both."""
    if job["model.name"] == "gpt_plus" and not job["model.enable_weight_tying"]:
        job["model.enable_weight_tying"] = tied
    elif tied and job["model.name"] != "gpt_plus":
        raise job.error("model.tie_embedding", "is a key of gpt_plus. Use model.enable_weight_tying.")


def _rename(job: Job, name: str, value: Any, is_default: bool) -> None:
    ours = _RENAMED[name]
    is_warm_up = name == "lr_scheduler.warmup_steps"
    rivals = [ours, "lr_scheduler.warm_ratio"] if is_warm_up else [ours]
    # A dump lists every key, so a default beside our own key says nothing. Alone, `warmup_steps = 200` does.
    if is_default and not (is_warm_up and not any(map(job.wrote, rivals))):
        return
    for rival in rivals:
        if job[rival] and job[rival] != value:
            raise job.error(name, f"= {show(value)} contradicts {rival} = {show(job[rival])}. Remove it.")
    try:
        job[ours] = KEYS[ours].convert(value)
    except ValueError as error:
        raise job.error(name, str(error)) from None
    if name.startswith("lr_scheduler."):
        job.warn(name, f"is read as {ours}. `oellm schedule` shows the resulting curve.")
