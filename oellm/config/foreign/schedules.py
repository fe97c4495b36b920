"""The decay of TorchTitan's scheduler, and of those that Titan-OELLM had before its universal one, in our keys.

These keys shape only a phase that our own keys leave open.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from oellm.config.foreign.draft import Draft
from oellm.config.foreign.keys import FOREIGN_KEYS
from oellm.config.job import Source
from oellm.config.key import show, show_keys

_TYPE = "lr_scheduler.scheduler_type"
_DECAY_RATIO = "lr_scheduler.decay_ratio"
_DECAY_TYPE = "lr_scheduler.decay_type"
_STABLE_DECAY = "lr_scheduler.stable_decay_ratio"

_MAIN_CURVE = "lr_scheduler.main_decay_type"
_MAIN_END = "lr_scheduler.main_decay_ratio"
_COOLDOWN_CURVE = "lr_scheduler.cooldown_type"
_COOLDOWN_RATIO = "lr_scheduler.cooldown_ratio"
_CONVENTION = "lr_scheduler.convention"
WARM_LENGTH = ("lr_scheduler.warm_steps", "lr_scheduler.warm_ratio")
_COOLDOWN_LENGTH = ("lr_scheduler.cooldown_steps", _COOLDOWN_RATIO)
_OUR_DECAY = (_MAIN_CURVE, *_COOLDOWN_LENGTH)
_TITAN_CURVES = {"linear": "linear", "cosine": "cosine", "sqrt": "1-sqrt"}


def read_older_schedule(draft: Draft, source: Source) -> None:
    """Take the older schedulers' keys out of `draft`, and set ours to the curve that they describe."""
    if source.has_stock_model and not any(name in draft for name in WARM_LENGTH):
        draft.defaults["lr_scheduler.warm_steps"] = FOREIGN_KEYS["lr_scheduler.warmup_steps"].default

    names = (_TYPE, _DECAY_RATIO, _DECAY_TYPE, _STABLE_DECAY)
    older = {name: draft[name] for name in names if _is_meant(draft, name)}
    for name in names:
        draft.take(name)

    if older.get(_TYPE) == "cosine":
        _cosine(draft, source, older)
    elif source.has_stock_model or older.keys() & {_TYPE, _DECAY_RATIO, _DECAY_TYPE}:
        _warmup_stable_decay(draft, source, older)
    if _STABLE_DECAY in older:
        _sloping_stable_phase(draft, source, older)


def note_meaning(draft: Draft, source: Source, name: str, meaning: str) -> None:
    """Say how an older key was read. In TorchTitan's files these keys are at home, and need no note."""
    if source.has_stock_model:
        return
    sentences = [f"{meaning}."]
    if source.is_titan_oellm:
        sentences.append("Titan-OELLM ignores it.")
    draft.note(name, " ".join([*sentences, "`oellm schedule` shows the resulting curve."]))


def _is_meant(draft: Draft, name: str) -> bool:
    if name not in draft or draft[name] == "universal":
        return False
    if name in (_DECAY_RATIO, _STABLE_DECAY):
        return draft.is_changed(name)
    # Beside our own keys, a curve at its default is only part of a complete list.
    return draft.is_changed(name) or draft.is_flag(name) or not any(ours in draft for ours in _OUR_DECAY)


def _cosine(draft: Draft, source: Source, older: dict[str, Any]) -> None:
    """A cosine from the warm-up's end, or over the last share of the run that `decay_ratio` gives."""
    if older.get(_DECAY_TYPE, "cosine") != "cosine":
        draft.note(_DECAY_TYPE, f'has no effect beside {_TYPE} = "cosine".')
    if _read_decay_ratio(draft, source, older):
        _read(draft, source, _TYPE, {_COOLDOWN_CURVE: "cosine"})
        draft.defaults[_CONVENTION] = "torchtitan"
    elif _read(draft, source, _TYPE, {_MAIN_CURVE: "cosine"}):
        has_cooldown = any(draft[name] for name in _COOLDOWN_LENGTH)
        if not has_cooldown:  # Otherwise the cooldown has the last part of the way down.
            draft.defaults[_MAIN_END] = 0.0


def _warmup_stable_decay(draft: Draft, source: Source, older: dict[str, Any]) -> None:
    """TorchTitan's curve. Without `decay_ratio`, the decay takes all that the warm-up leaves."""
    ours = [name for name in _OUR_DECAY if draft.is_changed(name)]
    if source.has_stock_model:  # Its files do not list our keys, so those count at their defaults too.
        ours = ours or [name for name in _OUR_DECAY if name in draft]
    if _read_decay_ratio(draft, source, older):
        ours = []

    if source.has_stock_model or not ours:
        draft.defaults[_CONVENTION] = "torchtitan"
        if draft["lr_scheduler.warm_direction"] == "up":
            draft.defaults["lr_scheduler.warm_type"] = "proportional"
    naming_the_curve = [name for name in (_TYPE, _DECAY_TYPE) if name in older]
    if ours:
        for name in naming_the_curve:
            draft.note(name, f"has no effect beside {ours[0]}.")
        return

    curve = _TITAN_CURVES[older.get(_DECAY_TYPE, "linear")]
    draft.defaults[_COOLDOWN_CURVE] = "linear"
    if curve != "linear":
        _read(draft, source, _DECAY_TYPE, {_COOLDOWN_CURVE: curve})
    if _DECAY_RATIO in older:
        return
    for name in _COOLDOWN_LENGTH:  # Written as 0 beside an older decay, they are only part of a complete list.
        draft.forget(name)
    draft.defaults[_COOLDOWN_RATIO] = 1.0
    if naming_the_curve and curve == "linear":
        note_meaning(draft, source, naming_the_curve[0], "asks for a linear decay from the warm-up's end")


def _sloping_stable_phase(draft: Draft, source: Source, older: dict[str, Any]) -> None:
    share = older[_STABLE_DECAY]
    if older.get(_TYPE, "wdd") != "wdd":
        draft.note(_STABLE_DECAY, f'has no effect unless {_TYPE} is "wdd".')
        return
    if not 0 <= share <= 1:
        raise draft.error(_STABLE_DECAY, "must be a share, from 0 to 1.")
    _read(draft, source, _STABLE_DECAY, {_MAIN_CURVE: "linear", _MAIN_END: 1 - share})


def _read_decay_ratio(draft: Draft, source: Source, older: dict[str, Any]) -> bool:
    if _DECAY_RATIO not in older:
        return False
    return _read(draft, source, _DECAY_RATIO, {_COOLDOWN_RATIO: older[_DECAY_RATIO]}, also=_OUR_DECAY)


def _read(draft: Draft, source: Source, theirs: str, ours: dict[str, Any], also: Sequence[str] = ()) -> bool:
    """Read an older key as `ours`, unless one of those, or of `also`, is set. Returns whether it took effect."""
    for name in (*ours, *also):
        if not draft.is_changed(name):
            continue
        if draft[name] != ours.get(name):
            draft.note(theirs, f"has no effect beside {name} = {show(draft[name])}.")
        return False
    draft.read_as(theirs, ours)
    note_meaning(draft, source, theirs, f"is read as {show_keys(ours)}")
    return True
