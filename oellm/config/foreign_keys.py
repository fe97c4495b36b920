"""Keys of TorchTitan and Titan-OELLM that are not ours: their upstream defaults, and what to say of other values."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from oellm.config.key import Key
from oellm.config.schema import CURVES, KEYS
from oellm.config.titan_keys import TITAN_KEYS

LOADERS = {
    "MMapDataset": "concat",
    "ChunkedMMapDataset": "concat",
    "DeterministicPackedDataset": "concat",
    "BestFitPackedDataset": "best_fit",
}
# Of Titan-OELLM's side branches. Each has a table of the same name.
OPTIMIZERS = ("adam_cpr", "constrained_adam", "bounded_spherical_adam", "shared_bound_muon", "bounded_muon", "muon")

# Titan-OELLM's, with those of its older files, its side branches and the TorchTitan that it began with.
# A type stands for a key that is unset by default.
# fmt: off
_DEFAULTS: dict[str, dict[str, Any]] = {
    "job": {"continue_training": False, "experiment_folder": "", "print_args": False},
    "training": {
        "debug_moe_force_load_balance": False, "compile": bool, "mask_prompt": True, "seed": int, "deterministic": bool,
    },
    "parallelism": {"enable_compiled_autograd": False},
    "compile": {"mode": str},
    "checkpoint": {"enable_checkpoint": bool},
    "data": {
        "best_fit_buffer_size": 32, "bfp_cache_dir": "", "local_batch_size": 8, "seq_len": 2048, "tokenizer_path": "",
        "instruction_format": "auto", "dataset_split": "train", "hf_dataset_name": str, "hf_dataset_config": str,
        "text_field": str, "prepacked_dataset": False, "sequential_index_cache_path": str, "packing_strategy": "none",
    },
    "validation": {"dataloader": "MMapDataset", "split_seed": 42},
    "parameter_logging": {"log_gates": False},
    "sci_tokenizer": {
        "default_add_bos": True, "default_add_eos": False,
        "override_hf_bos_behavior": False, "override_hf_eos_behavior": False,
    },
    "lr_scheduler": {
        "lr_min_ratio": float, "stable_decay_ratio": 0.0,
        "warmdown_steps": 0, "warmdown_ratio": float,
        "use_ou_process": False, "ou_theta": 0.008, "ou_sigma": 0.1, "ou_max_change": 0.05, "ema_alpha": 0.99,
        "ou_seed": 1, "ou_decay_type": "const", "ou_min_ratio": 0.2,
    },
    "model": {
        "use_flex_attn": False, "tie_embedding": False, "qk_norm_scale_mode": "scalar",
        "use_flash_attn": bool, "use_complex_rope": False, "custom_import": "", "max_seq_len": int,
        "fp8_activations": False, "attn_type": "", "eos_id": 100257,
        "rope_old_context_len": 8192, "use_liger_kernels": False,
    },
    "normalizer": {"out_norm_dim_0": False, "bounded": False, "normalize_full_tensor": False},
}
# fmt: on


def _key(name: str, default: Any) -> Key:
    if isinstance(default, type):
        return Key(name, default.__name__, None, optional=True)
    return Key(name, type(default).__name__, default)


_KEYS = (
    *TITAN_KEYS.values(),
    *(_key(f"{section}.{name}", default) for section, keys in _DEFAULTS.items() for name, default in keys.items()),
    Key("data.dataloader", "str", "MMapDataset", choices=tuple(LOADERS)),
    Key(
        "lr_scheduler.scheduler_type",
        "str",
        "wsd",
        choices=("universal", "universal_ou", "wsd", "wdd", "cosine"),  # The noise of the second needs use_ou_process.
    ),
    Key("lr_scheduler.warmdown_decay_type", "str", None, optional=True, choices=CURVES),
    replace(TITAN_KEYS["model.hf_assets_path"], optional=True),
)
FOREIGN_KEYS = {key.name: key for key in _KEYS if key.name not in KEYS}

# What an entry of `validation.datasets` may hold besides our keys.
ENTRY_KEYS = (
    Key("dataloader", "str", "MMapDataset", optional=True),
    Key("best_fit_buffer_size", "int", 500, optional=True),
)
_SETS = KEYS["validation.datasets"]
_BY_PLUGIN = "A plug-in can add it: see docs/extending.md."
# Our keys, as far as another project gives them values that we lack.
WIDER_KEYS = {
    key.name: key
    for key in (
        replace(_SETS, columns=(*_SETS.columns, *ENTRY_KEYS)),
        replace(
            KEYS["model.name"],
            choices=(*KEYS["model.name"].choices, "qwen3", "llama3"),
            refused={"olmo3_custom": f"Use qwen3_custom or gpt_plus. {_BY_PLUGIN}"},
        ),
        replace(
            KEYS["optimizer.name"],
            refused={
                **dict.fromkeys(OPTIMIZERS, f'Use "AdamW", or "Muon", which bounds no weights. {_BY_PLUGIN}'),
                "muon": 'Titan-OELLM\'s caps the norm of each row. Write "Muon" for plain Muon.',
            },
        ),
    )
}

# Values that ask for what oellm does anyway.
ALREADY_SO: dict[str, tuple[Any, ...]] = {
    "training.dataset": ("oellm_dataset", "sci_dataset"),
    "checkpoint.last_save_model_only": (False,),
    "metrics.disable_color_printing": (True,),
    "compile.mode": ("default",),
    "model.use_flash_attn": (True,),
    "model.attn_type": ("sdpa",),
    "model.hf_assets_path": ("", None),
    "data.hf_dataset_name": ("",),
    "data.hf_dataset_config": ("",),
    "data.text_field": ("", "text"),
    "data.sequential_index_cache_path": ("",),
}

_TOKENIZE = "`oellm tokenize` reads text, and data.chunks_dir names its output"
_NO_NOISE = "the rate has no noise, so main_decay_type alone shapes it"
# Why the run is still what was meant. By the start of the key's name; `REFUSED` comes first.
HARMLESS = {
    "job.save_config_file": "every run writes config.toml",
    "profiling.": "oellm records no profiles, and metrics.jsonl has the speed and the memory of each step",
    "metrics.save_for_all_ranks": "one rank writes the figures of all",
    "model.print_after_conversion": "`oellm check` describes the model",
    "model.use_flex_attn": "model.attn_mask_type alone chooses the kernel",
    "model.use_flash_attn": "model.attn_mask_type alone chooses the kernel",
    "model.attn_type": "model.attn_mask_type alone chooses the kernel",
    "model.use_liger_kernels": "the loss is always fused, and compile.enable fuses the rest",
    "model.use_complex_rope": "model.name decides which pairs RoPE rotates, and from scratch both learn alike",
    "model.max_seq_len": "training.seq_len decides",
    "model.eos_id": "data.eos_id decides",
    "normalizer.": "neither model normalises its weights, though an optimiser in job.plugin can",
    "sci_tokenizer.": "training encodes no text, and `oellm tokenize --bos` adds a BOS",
    "training.dataset": _TOKENIZE,
    "training.dataloader.": "the loader always reads ahead in a thread",
    "training.gc_debug": "training.gc_freq alone steers the garbage collector",
    "data.best_fit_buffer_size": "best fit plans over the whole corpus",
    "data.local_batch_size": "training.local_batch_size decides",
    "data.seq_len": "training.seq_len decides",
    "data.dataset_split": "`oellm tokenize --split` chooses it",
    "data.hf_dataset_": _TOKENIZE,
    "data.text_field": "`oellm tokenize --text-key` chooses it",
    "data.sequential_index_cache_path": "data.cache_dir holds the indexes",
    "lr_scheduler.ou_": _NO_NOISE,
    "lr_scheduler.ema_alpha": _NO_NOISE,
    "validation.dataset": "`oellm tokenize` reads text, and validation.data_prefix names its output",
    "validation.dataloader": "validation.eval_mode decides how rows are filled",
    "validation.seq_len": "training.seq_len decides",
    "validation.split_seed": "the held-out documents are one fixed random sample",
    "parameter_logging.log_gates": "gates are logged like every other parameter",
    "checkpoint.folder": "checkpoints lie in checkpoint/ in job.dump_folder",
    "checkpoint.initial_load_in_hf": "what checkpoint.initial_load_path holds is told from its files",
    "checkpoint.export_dtype": "checkpoints keep float32 weights, and `oellm export --dtype` converts them",
    "checkpoint.enable_ft_dataloader_checkpoints": "a checkpoint always holds the place in the data",
    "compile.mode": "compile.enable uses torch's default mode",
    "quantize.": "only the converter quantize.linear.float8 is supported",
    "parallelism.enable_compiled_autograd": "compile.enable compiles each block's backward pass too",
    "parallelism.enable_async_tensor_parallel": "tensor ranks compute the same, but do not overlap their collectives",
    "parallelism.disable_loss_parallel": "the fused loss always splits the vocabulary",
    "parallelism.context_parallel_rotate_method": "there is no context parallelism",
    "activation_checkpoint.preserve_rng_state": "it is preserved wherever a model can draw random numbers",
    "activation_checkpoint.": "only mode and selective_ac_option steer the recomputation",
    "comm.save_traces_": "NCCL's traces go to logs/ in job.dump_folder",
    "memory_estimation.": "`oellm check` estimates the memory",
    "fault_tolerance.": "`oellm submit` continues a run that fails",
}

_OWN_CODE = "Name your own code in job.plugin: see docs/extending.md."
_FINE_TUNING = "oellm pre-trains on whole documents. Remove the key, and run `oellm tokenize` on plain text."
_NO_FORCING = "Remove the key: model.moe_aux_loss_coeff or model.moe_bias_rate balances the experts."
# What to do instead. A key that is in no table is refused too.
REFUSED = {
    "job.custom_config_module": _OWN_CODE,
    "experimental.custom_import": _OWN_CODE,
    "experimental.custom_args_module": _OWN_CODE,
    "model.custom_import": _OWN_CODE,
    "model.qk_norm_scale_mode": "model.qk_norm_type alone chooses the norm. Remove the key.",
    "model.fp8_activations": 'Use model.converters = ["quantize.linear.float8"].',
    "model.rope_old_context_len": "It belongs to olmo3_custom. Use model.rope_original_max_position_embeddings.",
    "data.instruction_format": _FINE_TUNING,
    "data.prepacked_dataset": _FINE_TUNING,
    "data.packing_strategy": 'Use data.packing = "best_fit".',
    "training.mask_prompt": _FINE_TUNING,
    "training.dtype": "Weights are kept in float32. Use training.mixed_precision_param.",
    "training.debug_moe_force_load_balance": _NO_FORCING,
    "debug.moe_force_load_balance": _NO_FORCING,
    "lr_scheduler.use_ou_process": "The rate has no noise here. Remove the key, and use lr_scheduler.main_decay_type.",
    "parallelism.context_parallel_degree": "Context parallelism cannot be shown to be right yet. Remove the key.",
    "checkpoint.load_step": "Branch from that step with checkpoint.initial_load_path and a new job.dump_folder.",
    "checkpoint.exclude_from_loading": (
        "An edited schedule takes effect by itself. For the weights alone, use checkpoint.initial_load_path."
    ),
    "checkpoint.enable_first_step_checkpoint": "Add 1 to checkpoint.extra_steps.",
    "checkpoint.create_seed_checkpoint": "Remove the key: debug.seed gives the same weights on any number of ranks.",
    "checkpoint.load_only": "Use checkpoint.enable = false, which still resumes.",
    "checkpoint.last_save_in_hf": "Run `oellm export` afterwards.",
    "memory_estimation.enable": "Run `oellm check`.",
}


def optimizer_table(name: str) -> str | None:
    """The table of one of `OPTIMIZERS` that this key lies in."""
    table = name.rpartition(".")[0]
    return table if table.removeprefix("optimizer.") in OPTIMIZERS else None
