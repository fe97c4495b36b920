"""What Transformers makes of a folder, for the tokenizer classes of the models that oellm trains.

A class takes the vocabulary from the files, and builds its own rules around it. Knowing the common ones here lets a
login node read them, and spares every command the start of Transformers. The tests compare each with Transformers.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from oellm.data.tokenizer.files import BYTE_LEVEL, Spec, base_vocabulary, optional_json, spelling, vocabulary
from oellm.data.tokenizer.rules import post_processor, rules_of, steps

GENERIC = "TokenizersBackend"
GPT2 = "GPT2Tokenizer"
NEOX = "GPTNeoXTokenizer"
QWEN2 = "Qwen2Tokenizer"
LLAMA = "LlamaTokenizer"
_BY_MODEL_TYPE = {
    None: GENERIC,
    "llama": GENERIC,
    "smollm3": GENERIC,
    "gpt2": GPT2,
    "gpt_neox": NEOX,
    "qwen3": QWEN2,
    "qwen3_moe": QWEN2,
}
# For these model types Transformers distrusts the class that a folder declares.
_IMPOSED = {"qwen2": QWEN2, "olmo2": GENERIC, "olmo3": GENERIC}
_END = "<|endoftext|>"
DEFAULT_TOKENS: dict[str, dict[str, str]] = {
    GENERIC: {},
    GPT2: {"bos_token": _END, "eos_token": _END, "unk_token": _END},
    NEOX: {"bos_token": _END, "eos_token": _END, "unk_token": _END, "pad_token": "<|padding|>"},
    QWEN2: {"eos_token": _END, "unk_token": _END, "pad_token": _END},
    LLAMA: {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
}
_QWEN2_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def known_class(file: Path, written: Spec, settings: dict[str, Any]) -> str | None:
    """Return the class that `AutoTokenizer` chooses, or None where only it can tell."""
    config = optional_json(file.with_name("config.json"))
    declared = settings.get("tokenizer_class") or config.get("tokenizer_class")
    model_type = config.get("model_type") or None
    if "auto_map" in settings and str(declared).removesuffix("Fast") not in DEFAULT_TOKENS:
        return GENERIC  # The class is the folder's own code, which is never run.
    if settings.get("fix_mistral_regex") or model_type not in (*_BY_MODEL_TYPE, *_IMPOSED):
        return None
    if model_type in _IMPOSED:
        name = _IMPOSED[model_type]
    elif declared:
        name = str(declared).removesuffix("Fast")
    else:
        name = _BY_MODEL_TYPE[model_type]
    is_byte_level = any(
        step.get("type") == "ByteLevel" for stage in ("pre_tokenizer", "decoder") for step in steps(written.get(stage))
    )
    if name == "PreTrainedTokenizer" or (name == LLAMA and is_byte_level):
        return GENERIC
    is_bpe = "merges" in written["model"]
    if name == GENERIC or (name in DEFAULT_TOKENS and is_bpe):
        return name
    return None


def is_overruled(model_type: str | None, spec: Spec, settings: dict[str, Any]) -> bool:
    """Whether `AutoTokenizer` would give this tokenizer other rules, because it lies beside a model of this type."""
    name = _IMPOSED.get(model_type or "", GENERIC)
    if name == GENERIC:
        return False
    return "merges" not in spec["model"] or rules_of({**spec, **_stages(name, spec, settings)}) != rules_of(spec)


def built_by(name: str, file: Path, written: Spec, settings: dict[str, Any]) -> Spec | None:
    """Return what the class `name` builds, or None if it would give an added token another id than the files do."""
    listed = _listed_tokens(file, written, settings)
    own = {token["content"]: token for token in written.get("added_tokens") or []}
    if name != GENERIC and not own.keys() <= listed.keys():  # Such a class forgets them.
        return None
    if any(own[text]["id"] != listed[text]["id"] for text in own.keys() & listed.keys()):
        return None
    spec = with_added_tokens(file, written, settings)
    if not _has_consecutive_ids(spec):
        return None
    if name != GENERIC:
        rebuilt = {**spec, **_stages(name, spec, settings)}
        if rules_of(rebuilt) != rules_of(spec):  # Else the file's spelling stays, which manifests have digests of.
            spec = rebuilt
    if name == NEOX:
        spec["post_processor"] = None
    if file.name == "vocab.json" and settings.get("add_bos_token"):
        bos = spelling(settings.get("bos_token"))
        ids = vocabulary(spec)
        spec["post_processor"] = post_processor({bos: ids[bos]}) if bos in ids else None
    return spec


def with_added_tokens(file: Path, written: Spec, settings: dict[str, Any]) -> Spec:
    """Add the tokens that the other files list. One that they only name, with no id anywhere, is left out."""
    added = {token["content"]: token for token in written.get("added_tokens") or []}
    added |= _listed_tokens(file, written, settings)
    base = base_vocabulary(written)
    for text in _named_tokens(settings):
        if text in base and text not in added:
            added[text] = _added_token(base[text], {"content": text, "special": True})
    return {**written, "added_tokens": sorted(added.values(), key=lambda token: token["id"])}


def _listed_tokens(file: Path, written: Spec, settings: dict[str, Any]) -> dict[str, dict[str, Any]]:
    named = _named_tokens(settings)
    if "added_tokens_decoder" in settings:
        tokens = [_added_token(int(number), token) for number, token in settings["added_tokens_decoder"].items()]
    else:
        older = optional_json(file.with_name("added_tokens.json"))
        tokens = [_added_token(number, {"content": text, "special": text in named}) for text, number in older.items()]
        tokens += written.get("added_tokens") or []
    return {token["content"]: token for token in tokens}


def _named_tokens(settings: dict[str, Any]) -> set[str]:
    tokens = [value for key, value in settings.items() if key.endswith("_token")]
    for key in ("additional_special_tokens", "extra_special_tokens"):
        more = settings.get(key) or []
        tokens += more.values() if isinstance(more, dict) else more
    return {text for text in map(spelling, tokens) if text}


def _added_token(number: int, given: dict[str, Any]) -> dict[str, Any]:
    given = {"normalized": not given.get("special"), **given}
    return {"id": number, "content": given["content"], **{flag: bool(given.get(flag)) for flag in _FLAGS}}


def _has_consecutive_ids(spec: Spec) -> bool:
    base = base_vocabulary(spec)
    known = [token for token in spec["added_tokens"] if token["content"] in base]
    new_ids = [token["id"] for token in spec["added_tokens"] if token["content"] not in base]
    keeps_known_ids = all(base[token["content"]] == token["id"] for token in known)
    return keeps_known_ids and new_ids == list(range(len(base), len(base) + len(new_ids)))


def _stages(name: str, spec: Spec, settings: dict[str, Any]) -> Spec:
    """Return the normalizer, pre-tokenizer, decoder and model that a class puts in place of the file's."""
    model = {"type": "BPE", "vocab": base_vocabulary(spec), "merges": spec["model"]["merges"]}
    if name == LLAMA:
        return _llama_stages(model, settings)
    pre_tokenizer: dict[str, Any] = {**BYTE_LEVEL, "add_prefix_space": bool(settings.get("add_prefix_space"))}
    if name == QWEN2:
        split = {"type": "Split", "pattern": {"Regex": _QWEN2_PATTERN}, "behavior": "Isolated", "invert": False}
        pre_tokenizer = {"type": "Sequence", "pretokenizers": [split, {**pre_tokenizer, "use_regex": False}]}
    normalizer = None if name == GPT2 else {"type": "NFC"}
    return {"normalizer": normalizer, "pre_tokenizer": pre_tokenizer, "decoder": BYTE_LEVEL, "model": model}


def _llama_stages(model: dict[str, Any], settings: dict[str, Any]) -> Spec:
    decoders: list[dict[str, Any]] = [{"type": "Replace", "pattern": {"String": "▁"}, "content": " "}]
    decoders += [{"type": "ByteFallback"}, {"type": "Fuse"}]
    if settings.get("add_prefix_space") is False:
        scheme = "never"
    else:
        scheme = "always" if settings.get("legacy") else "first"
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "normalizer": None,
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False},
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {**model, "fuse_unk": True, "byte_fallback": True},
    }
