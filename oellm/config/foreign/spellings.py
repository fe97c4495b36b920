"""Other projects' names for our keys and values. A file, or a command line, that has both names is refused."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from oellm.config.foreign.draft import Draft
from oellm.config.foreign.keys import LOADERS, VALIDATION_SET_KEYS
from oellm.config.foreign.schedules import WARM_LENGTH, note_meaning
from oellm.config.job import Source
from oellm.config.key import show, show_keys
from oellm.config.schema import FLOAT8, KEYS
from oellm.errors import UserError

_RENAMED = {
    "job.print_args": "job.print_config",
    "model.hf_assets_path": "model.tokenizer_path",
    "data.tokenizer_path": "model.tokenizer_path",
    "data.bfp_cache_dir": "data.cache_dir",
    "training.compile": "compile.enable",
    "training.seed": "debug.seed",
    "training.deterministic": "debug.deterministic",
    "checkpoint.enable_checkpoint": "checkpoint.enable",
}
# TorchTitan's path, and the keys of ours that name the same data. It is read as the first.
_DATA_PATHS = {
    "training.dataset_path": ("data.chunks_dir", "data.data_prefix", "data.sources"),
    "validation.dataset_path": ("validation.data_prefix", "validation.datasets", "validation.split_samples"),
}
_WARMDOWN = {
    "lr_scheduler.warmdown_ratio": "lr_scheduler.warm_start_ratio",
    "lr_scheduler.warmdown_decay_type": "lr_scheduler.warm_type",
}


def respell(draft: Draft, model: str, source: Source) -> None:
    """Rewrite the keys of the job file alone, or of the flags alone. `model` is the job's architecture."""
    for theirs, ours in _RENAMED.items():
        # That key's default is a real folder of TorchTitan's repository, and its debug files name it.
        is_meant_at_default = source.has_stock_model and theirs == "model.hf_assets_path" and theirs in draft
        is_meant = draft.is_changed(theirs) or is_meant_at_default
        if is_meant and draft[theirs] not in (None, ""):
            _rename(draft, theirs, {ours: draft[theirs]})
        draft.take(theirs)

    for theirs, names in _DATA_PATHS.items():
        if draft[theirs]:
            _rename(draft, theirs, {names[0]: [draft[theirs]]}, also=names[1:])

    if model == "gpt_plus" and "model.tie_embedding" in draft:
        _rename_unless_listed(draft, "model.tie_embedding", "model.enable_weight_tying", draft["model.tie_embedding"])
    if "data.dataloader" in draft:
        loader = draft["data.dataloader"]
        _rename_unless_listed(draft, "data.dataloader", "data.packing", LOADERS[loader])
        draft.written["data.dataloader"] = loader  # It also picks one of two paths.
    _respell_schedule(draft, source)
    _respell_values(draft, source)


def _rename(draft: Draft, theirs: str, ours: Mapping[str, Any], also: Sequence[str] = ()) -> None:
    """Replace the key `theirs` by `ours`. The keys in `also` are further ways to say the same thing."""
    for name in (*ours, *also):
        if _is_set(draft, name) and draft[name] != ours.get(name):
            raise _both_spellings(draft, theirs, name)
    if draft.is_flag(theirs):  # It overrides those keys in the file too.
        draft.read_as(theirs, {name: KEYS[name].default for name in also})
    draft.take(theirs)
    draft.read_as(theirs, ours)


def _is_set(draft: Draft, name: str) -> bool:
    """Complete lists of keys have an empty value, or a default of 0, for one that is not used."""
    if name not in draft or draft[name] in (None, "", []):
        return False
    return draft.is_changed(name) or KEYS[name].kind == "bool" or draft[name] != 0


def _rename_unless_listed(draft: Draft, theirs: str, ours: str, value: Any) -> None:
    """Rename a key that counts at its default too. If that default contradicts our key, ours wins without an error."""
    if ours not in draft or draft[ours] == value:
        draft.read_as(theirs, {ours: value})
    elif draft.is_changed(theirs):
        raise _both_spellings(draft, theirs, ours)
    draft.take(theirs)


def _both_spellings(draft: Draft, theirs: str, ours: str) -> UserError:
    return draft.error(theirs, f"= {show(draft[theirs])} contradicts {ours} = {show(draft[ours])}. Keep one of them.")


def _respell_schedule(draft: Draft, source: Source) -> None:
    def rename(theirs: str, ours: dict[str, Any], also: Sequence[str] = ()) -> None:
        _rename(draft, theirs, ours, also)
        note_meaning(draft, source, theirs, f"is read as {show_keys(ours)}")

    warmdown = "lr_scheduler.warmdown_steps"
    if draft[warmdown]:
        falling = {"lr_scheduler.warm_steps": draft[warmdown], "lr_scheduler.warm_direction": "down"}
        rename(warmdown, falling, also=WARM_LENGTH)
    for theirs, ours in _WARMDOWN.items():
        if draft[theirs] is None:
            continue
        if draft["lr_scheduler.warm_direction"] == "down":
            rename(theirs, {ours: draft[theirs]})
        else:
            draft.note(theirs, f"has no effect without {warmdown}.")
            draft.take(theirs)

    # Beside our own keys, its default is only part of a complete list, and its 0 says that there is no warm-up.
    warmup = "lr_scheduler.warmup_steps"
    has_our_keys = any(name in draft for name in WARM_LENGTH)
    is_listed = has_our_keys and not (draft.is_changed(warmup) and draft[warmup])
    if warmup in draft and not is_listed:
        rename(warmup, {"lr_scheduler.warm_steps": draft[warmup]}, also=WARM_LENGTH)
    draft.take(warmup)

    floor = "lr_scheduler.lr_min_ratio"
    if draft[floor]:
        rename(floor, {"lr_scheduler.min_lr_factor": draft[floor]})
    draft.take(floor)


def _respell_values(draft: Draft, source: Source) -> None:
    if draft["checkpoint.async_mode"] == "async_with_pinned_mem":
        draft.note("checkpoint.async_mode", 'is read as "async": the copy goes to ordinary memory.')
        draft.written["checkpoint.async_mode"] = "async"

    if draft["optimizer.name"] == "muon":
        if source.is_titan_oellm:
            problem = (
                '= "muon" bounds the weights in Titan-OELLM. Write "Muon" for plain Muon, '
                'and add optimizer.constraint = "fixed_rows" for rows of length 1.'
            )
            raise draft.error("optimizer.name", problem)
        draft.written["optimizer.name"] = "Muon"

    converters = draft["model.converters"]
    if "float8" in converters:  # TorchTitan's file for Llama 3 405B has the converter's earlier name.
        converters[converters.index("float8")] = FLOAT8

    for number, entry in enumerate(draft["validation.datasets"], 1):
        for key in VALIDATION_SET_KEYS:
            if entry.pop(key.name, key.default) != key.default:
                problem = f"entry {number}: {key.name} has no effect: eval_mode decides how sequences are filled."
                draft.note("validation.datasets", problem)
