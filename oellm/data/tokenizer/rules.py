"""The rules by which a tokenizer normalizes and splits text, in one spelling, so that they can be compared."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from oellm.data.tokenizer.files import Spec

GPT2_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_WITHOUT_EFFECT_ON_IDS = ("trim_offsets", "str_rep")
_DEFAULTS: dict[str, dict[str, Any]] = {
    "Digits": {"individual_digits": False},
    "Metaspace": {"prepend_scheme": "always", "split": True},
    "Punctuation": {"behavior": "Isolated"},
    "Split": {"invert": False},
}
_MODEL_SWITCHES = ("ignore_merges", "byte_fallback", "end_of_word_suffix", "continuing_subword_prefix")


def rules_of(spec: Spec) -> dict[str, Any]:
    """Return all that decides how text is split, in a form that is equal for equal rules."""
    pre_tokenizers = [plain for step in steps(spec.get("pre_tokenizer")) for plain in _plain_pre_tokenizers(step)]
    return {
        "normalizers": [_filled_in(step) for step in steps(spec.get("normalizer"))],
        "pre_tokenizers": pre_tokenizers,
        "model": {name: spec["model"][name] for name in _MODEL_SWITCHES if spec["model"].get(name)},
    }


def steps(stage: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    """Yield the steps of a normalizer, pre-tokenizer, post-processor or decoder, however deeply they are nested."""
    if not stage:
        return
    if stage.get("type") != "Sequence":
        yield stage
        return
    for members in stage.values():  # Each kind of stage has its own name for the list.
        if isinstance(members, list):
            for member in members:
                yield from steps(member)


def leading_ids(spec: Spec) -> list[int]:
    """Return what the tokenizer puts before a text when Transformers calls it: a BOS, or nothing."""
    ids: list[int] = []
    for step in steps(spec.get("post_processor")):
        if "cls" in step:  # As BERT and RoBERTa spell it.
            ids.append(step["cls"][1])
        for item in step.get("single", ()):
            if "SpecialToken" not in item:
                break
            ids += step["special_tokens"][item["SpecialToken"]["id"]]["ids"]
    return ids


def post_processor(leading: dict[str, int]) -> dict[str, Any] | None:
    """Return a post-processor that puts these tokens before a text."""
    if not leading:
        return None
    markers = [{"SpecialToken": {"id": text, "type_id": 0}} for text in leading]
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    return {
        "type": "TemplateProcessing",
        "single": [*markers, first],
        "pair": [*markers, first, *markers, second],
        "special_tokens": {text: {"id": text, "ids": [number], "tokens": [text]} for text, number in leading.items()},
    }


def _filled_in(step: dict[str, Any]) -> dict[str, Any]:
    given = {key: value for key, value in step.items() if value is not None and key not in _WITHOUT_EFFECT_ON_IDS}
    return {**_DEFAULTS.get(step.get("type", ""), {}), **given}


def _plain_pre_tokenizers(step: dict[str, Any]) -> list[dict[str, Any]]:
    step = _filled_in(step)
    if step.get("type") == "Metaspace" and not step.pop("add_prefix_space", True):
        step["prepend_scheme"] = "never"
    if step.get("type") != "ByteLevel":
        return [step]
    step = {"add_prefix_space": True, "use_regex": True, **step}
    if step["add_prefix_space"] or not step["use_regex"]:
        return [step]
    split = {"type": "Split", "pattern": {"Regex": GPT2_PATTERN}, "behavior": "Isolated", "invert": False}
    return [split, {**step, "use_regex": False}]
