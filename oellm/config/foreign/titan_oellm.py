"""Titan-OELLM's job files, and the dumps of all settings that its runs write.

A job file means what it says. A dump means what ran, so the keys that Titan-OELLM never read do not count in it.
"""

from __future__ import annotations

from typing import Any

from oellm.config.foreign.draft import Draft
from oellm.config.foreign.keys import FOREIGN_KEYS
from oellm.config.job import Source
from oellm.config.key import show
from oellm.config.schema import KEYS

# With these keys a file has TorchTitan import one of the packages. The second is the project's earlier name.
_IMPORT_KEYS = ("job.custom_config_module", "experimental.custom_import", "model.custom_import")
_PACKAGES = ("titan_oellm", "titan_sci")

_VOCAB_SIZE = 50432
# Its defaults, where ours would give another result.
_DEFAULTS = {"data.min_doc_len": 10, "optimizer.decay_norms": True, "model.vocab_size": _VOCAB_SIZE}
# Titan-OELLM lays these over every flavor of qwen3_custom, unless the file has its own. Its dumps list them.
QWEN3_DEFAULTS = {
    "head_dim": 128,
    "hidden_dim": 3072,
    "enable_weight_tying": False,
    "moe_enabled": False,
    "moe_inter_dim": 768,
    "norm_eps": 1e-6,
    "depth_init": True,
}
# The keys that it reads for one architecture only, at their defaults. Its files list them for both.
_QWEN3_KEYS = {f"model.{name}": default for name, default in {**QWEN3_DEFAULTS, "qk_norm": True}.items()}
_GATE_KEYS = {name: key.default for name, key in KEYS.items() if name.startswith("model.attn_gate_")}
_GPT_PLUS_KEYS = {name: key.default for name, key in KEYS.items() if key.model == "gpt_plus"} | _GATE_KEYS
_OLDER_ROPE_THETA = 1e6
_BENCHMARKS = ("tasks", "wikitext2_path", "wikitext103_path", "lambada_path", "multiple_choice")
_BENCHMARK_BATCH_SIZE = 8

# Foreign keys that it accepts and never reads, and that would count or be refused in a job file.
_NEVER_READ = (
    "data.seq_len",
    "data.local_batch_size",
    "training.dataset_path",
    "training.debug_moe_force_load_balance",
    "validation.dataset_path",
    "model.qk_norm_scale_mode",
)
_OLDER_SCHEDULE = ("scheduler_type", "warmup_steps", "decay_ratio", "decay_type", "stable_decay_ratio", "lr_min_ratio")
# Older keys of a dump that our first release read, and the keys of ours that it set from each.
_ONCE_READ_AS = {
    "lr_scheduler.warmup_steps": ("lr_scheduler.warm_steps", "lr_scheduler.warm_ratio"),
    "lr_scheduler.lr_min_ratio": ("lr_scheduler.min_lr_factor", "lr_scheduler.lr_min_absolute"),
}


def import_keys(draft: Draft) -> list[str]:
    """The keys that make TorchTitan import Titan-OELLM. They mark a file as that project's."""
    return [name for name in _IMPORT_KEYS if draft[name].split(".")[0] in _PACKAGES]


def drop_unread_keys(file: Draft, whole: Draft, source: Source) -> None:
    """Take out of the file what it lists without meaning it. `whole` is the file with the flags."""
    if source.is_dump:
        _reopen_keys_once_overridden(file)
        for name, neutral in _unread_in_the_run(whole, source).items():
            # As `scheduler_type`, "universal" names the scheduler that did run.
            if name in file and file[name] not in (neutral, "universal"):
                problem = "is left out: Titan-OELLM ignored it in the run that this dump records."
                file.note(name, f"= {show(file[name])} {problem}")
            if name in KEYS:
                file.forget(name)
            else:
                file.take(name)
    for name, default in _listed_in_vain(whole).items():
        if file[name] == default:
            file.forget(name)


def _reopen_keys_once_overridden(dump: Draft) -> None:
    """Leave open the keys that our first release set from older ones, so that a run which it began keeps its curve."""
    for theirs, ours in _ONCE_READ_AS.items():
        if dump.is_changed(theirs) and not any(dump.is_changed(name) for name in ours):
            for name in ours:
                dump.forget(name)


def set_defaults(draft: Draft, source: Source) -> None:
    """Give the open keys Titan-OELLM's defaults, and take out the keys that import it."""
    for name in import_keys(draft):
        draft.take(name)
    if not source.has_stock_model:
        draft.defaults |= _DEFAULTS
    if source.is_dump and draft["model.name"] == "gpt_plus" and not draft["model.use_flex_attn"]:
        draft.defaults["model.attn_mask_type"] = "causal"


def _unread_in_the_run(dump: Draft, source: Source) -> dict[str, Any]:
    """The keys that had no effect on a dump's run, each with the value that says nothing."""
    model = dump["model.name"]
    theirs = list(_NEVER_READ)
    if not source.has_stock_model:  # A stock model has TorchTitan's scheduler there.
        theirs += [f"lr_scheduler.{name}" for name in _OLDER_SCHEDULE]
    if model != "gpt_plus":
        theirs.append("model.tie_embedding")

    unread: dict[str, Any] = {name: FOREIGN_KEYS[name].default for name in theirs}
    unread["validation.datasets"] = []
    unread |= _GATE_KEYS
    if model != "qwen3_custom":
        unread |= {**_QWEN3_KEYS, "model.rope_theta": _OLDER_ROPE_THETA}
    if model != "gpt_plus":
        unread |= _GPT_PLUS_KEYS
    if model != "gpt_plus" or not dump["model.use_flex_attn"]:
        unread["model.attn_mask_type"] = "causal"
    if dump["validation.max_eval_samples"] != -1:
        unread["validation.steps"] = -1
    if source.has_stock_model:
        unread["model.vocab_size"] = _VOCAB_SIZE
    return unread


def _listed_in_vain(draft: Draft) -> dict[str, Any]:
    """Keys of ours that Titan-OELLM's files list at its defaults even where they do not apply."""
    listed: dict[str, Any] = {}
    if draft["model.name"] == "gpt_plus":
        listed |= _QWEN3_KEYS
    elif draft["model.name"] == "qwen3_custom":
        listed |= _GPT_PLUS_KEYS
    if not any(draft[f"benchmarks.{name}"] for name in _BENCHMARKS):
        listed["benchmarks.batch_size"] = _BENCHMARK_BATCH_SIZE
    return listed
