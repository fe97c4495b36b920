"""Settle the keys of TorchTitan and Titan-OELLM that are not ours. None of them is ever silently ignored.

Such a key is inert at its upstream default. Any other value is translated, draws a warning where
the run is still what was meant, or is refused.
"""

from __future__ import annotations

from typing import Any

from oellm.config.foreign_keys import ALREADY_SO, ENTRY_KEYS, FOREIGN_KEYS, HARMLESS, LOADERS, REFUSED, optimizer_table
from oellm.config.job import Job
from oellm.config.key import show
from oellm.errors import UserError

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
_WIRING = ("job.custom_config_module", "experimental.custom_import", "model.custom_import")
_RENAMED = {
    "model.hf_assets_path": "model.tokenizer_path",
    "data.tokenizer_path": "model.tokenizer_path",
    "data.bfp_cache_dir": "data.cache_dir",
    "training.compile": "compile.enable",
    "checkpoint.enable_checkpoint": "checkpoint.enable",
}
_LR = "lr_scheduler."
_WARM = ("warm_steps", "warm_ratio")
_DECAY = ("main_decay_type", "cooldown_steps", "cooldown_ratio")


def absorb(job: Job, foreign: dict[str, Any]) -> None:
    """`foreign` has what the user wrote of these keys. All of our own are in `job` already."""
    wiring = [name for name in _WIRING if foreign.get(name, "").split(".")[0] == "titan_oellm"]
    job.is_titan_oellms = bool(wiring)
    if wiring:
        _drop_idle_defaults(job)
    _drop_entry_keys(job)
    for table in sorted({table for name in foreign if (table := optimizer_table(name))}):
        job.warn(table, f"has no effect on {job['optimizer.name']}.")
    # A dump names the file that it was made from.
    left = {n: value for n, value in foreign.items() if n in FOREIGN_KEYS and n not in (*wiring, "job.config_file")}

    if "data.dataloader" in left or wiring:
        _choose_loader(job, left.pop("data.dataloader", FOREIGN_KEYS["data.dataloader"].default))
    if "model.tie_embedding" in left:
        _tie(job, left.pop("model.tie_embedding"))
    if job["model.attn_mask_type"] == "block_causal" and left.get("model.use_flex_attn"):
        del left["model.use_flex_attn"]
    if left.pop("job.continue_training", False) and not job["checkpoint.enable"]:
        job.warn("job.continue_training", "has no effect: a run always resumes, and checkpoint.enable makes it save.")
    left = {name: value for name, value in left.items() if not _is_inert(job, name, value)}
    _translate_schedule(job, left)
    for name in [name for name in _RENAMED if name in left]:
        ours = _RENAMED[name]
        _read_as(job, name, {ours: left.pop(name)}, rivals=[ours] if job.wrote(ours) and job[ours] != "" else [])
    _report(job, left)


def _is_inert(job: Job, name: str, value: Any) -> bool:
    # A dump lists every key, so a default beside our own key says nothing. Alone, `warmup_steps = 200` does.
    if name == f"{_LR}warmup_steps" and not any(job.wrote(_LR + key) for key in (*_WARM, "warmdown_steps")):
        return False
    return value == FOREIGN_KEYS[name].default or value in ALREADY_SO.get(name, ())


def _report(job: Job, left: dict[str, Any]) -> None:
    """All refusals at once, a line each, so that one round of edits is enough."""
    refusals = []
    for name, value in left.items():
        reason = next((why for start, why in HARMLESS.items() if name.startswith(start)), None)
        if reason and name not in REFUSED:
            job.warn(name, f"has no effect: {reason}.")
        else:
            remedy = REFUSED.get(name, "Remove the key.")
            refusals.append(str(job.error(name, f"= {show(value)} is not supported. {remedy}")))
    if refusals:
        raise UserError("\n".join(refusals))


def _drop_idle_defaults(job: Job) -> None:
    """Keys of ours that Titan-OELLM's dumps list at their defaults even where they do not apply."""
    idle: dict[str, Any] = {}
    if job["model.name"] == "gpt_plus":
        idle |= {f"model.{name}": default for name, default in QWEN3_DEFAULTS.items()}
    elif job["model.moe_enabled"]:
        idle["model.hidden_dim"] = QWEN3_DEFAULTS["hidden_dim"]
    named = (value for name, value in job.section("benchmarks").items() if name.endswith(("tasks", "path", "choice")))
    if not any(named):
        idle["benchmarks.batch_size"] = 8
    for name, default in idle.items():
        if job[name] == default and not job.is_flag(name):
            job[name] = job.keys[name].default
            job.origins.pop(name, None)


def _drop_entry_keys(job: Job) -> None:
    for number, entry in enumerate(job["validation.datasets"], 1):
        for key in ENTRY_KEYS:
            if entry.pop(key.name, key.default) != key.default:
                job.warn("validation.datasets", f"entry {number}: {key.name} has no effect: eval_mode fills the rows.")


def _choose_loader(job: Job, loader: str) -> None:
    old, ours = "data.dataloader", "data.packing"
    if not job.wrote(ours) or _beats(job, old, ours):
        job[ours] = LOADERS[loader]
    elif job[ours] != LOADERS[loader] and loader != "MMapDataset" and not _beats(job, ours, old):
        raise job.error(old, f"= {show(loader)} contradicts {ours}. Keep one of them.")
    # Titan-OELLM's launcher sets both paths, and the loader's name picks the one that is read.
    paths = ["data.data_prefix", "data.chunks_dir"]
    read, unread = paths if loader == "MMapDataset" else reversed(paths)
    if job[read] and job[unread]:
        if _beats(job, unread, read) or not job.wrote(old):
            job.warn(unread, f"has no effect: {old} = {show(loader)} reads {read}. Keep one of the two.")
        job[unread] = []


def _tie(job: Job, tied: bool) -> None:
    """Titan-OELLM has this key for gpt_plus, and ours for qwen3_custom. Its dumps list both."""
    old, ours = "model.tie_embedding", "model.enable_weight_tying"
    if job["model.name"] != "gpt_plus":
        if tied and not job[ours]:
            raise job.error(old, f"is a key of gpt_plus. Use {ours}.")
    elif _beats(job, old, ours) or not (job[ours] or _beats(job, ours, old)):
        job[ours] = tied


def _translate_schedule(job: Job, left: dict[str, Any]) -> None:
    """Takes the older schedulers' keys out of `left`. They shape only a phase that our own keys leave open."""
    old = {name.removeprefix(_LR): value for name, value in left.items() if name.startswith(_LR)}
    is_set = {name for name, value in job.section("lr_scheduler").items() if value != job.keys[_LR + name].default}

    def read(name: str, rivals: tuple[str, ...], **ours: Any) -> None:
        if _LR + name in left:
            del left[_LR + name]
            values = {_LR + key: value for key, value in ours.items()}
            if _read_as(job, _LR + name, values, [_LR + rival for rival in rivals if rival in is_set]):
                is_set.update(ours)
                settings = ", ".join(f"{key} = {show(value)}" for key, value in values.items())
                job.warn(_LR + name, f"is read as {settings}. `oellm schedule` shows the resulting curve.")

    read("warmdown_steps", _WARM, warm_steps=old.get("warmdown_steps"), warm_direction="down")
    read("warmdown_ratio", ("warm_start_ratio",), warm_start_ratio=old.get("warmdown_ratio"))
    read("warmdown_decay_type", ("warm_type",), warm_type=old.get("warmdown_decay_type"))
    read("warmup_steps", _WARM, warm_steps=old.get("warmup_steps"))
    read("lr_min_ratio", ("min_lr_factor",), min_lr_factor=old.get("lr_min_ratio"))

    # The curves of these differ from ours. They are refused, unless our keys already say how the rate falls.
    for name in ("scheduler_type", "decay_ratio", "decay_type", "stable_decay_ratio"):
        rivals = [rival for rival in (_DECAY[:1] if name == "scheduler_type" else _DECAY) if rival in is_set]
        if rivals and _LR + name in left:
            del left[_LR + name]
            job.warn(_LR + name, f"has no effect beside {_LR}{rivals[0]}.")


def _read_as(job: Job, name: str, ours: dict[str, Any], rivals: list[str]) -> bool:
    """Whether the older key took effect. It yields to `rivals`, our keys that are set, unless it alone is a flag."""
    for rival in rivals:
        if not _beats(job, name, rival):
            if job[rival] != ours.get(rival) and not _beats(job, rival, name):
                job.warn(name, f"has no effect beside {rival} = {show(job[rival])}.")
            return False
    for rival in rivals:
        job[rival] = job.keys[rival].default
    try:
        job.values.update({key: job.keys[key].convert(value) for key, value in ours.items()})
    except ValueError as error:
        raise job.error(name, str(error)) from None
    return True


def _beats(job: Job, name: str, other: str) -> bool:
    """A flag beats the file, under whichever name."""
    return job.is_flag(name) and not job.is_flag(other)
