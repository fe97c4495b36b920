"""What the ids of a tokenizer stand for, from its files alone."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from oellm.data.tokenizer import Tokenizer, read_spec


def tokens_by_id(tokenizer: Tokenizer) -> dict[int, str]:
    spec = read_spec(tokenizer.file)
    return {**_pieces(spec), **{token["id"]: token["content"] for token in spec.get("added_tokens") or []}}


def token_bytes(tokenizer: Tokenizer, vocab_size: int) -> np.ndarray:
    """For each id, the UTF-8 bytes of text that it stands for. A special token has none."""
    spec, counts = read_spec(tokenizer.file), np.zeros(max(vocab_size, tokenizer.vocab_size), np.int64)
    is_byte_level = any(_parts([spec.get("pre_tokenizer"), spec.get("decoder")], "ByteLevel"))
    for token_id, piece in _pieces(spec).items():
        if is_byte_level:  # Each byte is spelt as one character.
            counts[token_id] = len(piece)
        else:
            counts[token_id] = 1 if re.fullmatch("<0x[0-9A-F]{2}>", piece) else len(piece.replace("▁", " ").encode())
    for token in spec.get("added_tokens") or []:
        counts[token["id"]] = 0 if token.get("special") else len(token["content"].encode())
    return counts


def leading_ids(tokenizer: Tokenizer) -> list[int]:
    """What the tokenizer puts before a text when Transformers calls it: a BOS, or nothing."""
    ids: list[int] = []
    for template in _parts(read_spec(tokenizer.file).get("post_processor"), "TemplateProcessing"):
        for item in template["single"]:
            if "SpecialToken" not in item:
                break
            ids += template["special_tokens"][item["SpecialToken"]["id"]]["ids"]
    return ids


def _pieces(spec: dict[str, Any]) -> dict[int, str]:
    vocab = spec["model"]["vocab"]
    if isinstance(vocab, dict):
        return {token_id: piece for piece, token_id in vocab.items()}
    return {token_id: piece for token_id, (piece, _) in enumerate(vocab)}


def _parts(value: Any, kind: str) -> Iterator[dict[str, Any]]:
    """The steps of this type, however deep in sequences they stand."""
    if isinstance(value, dict) and value.get("type") == kind:
        yield value
    elif isinstance(value, (dict, list)):
        for child in value.values() if isinstance(value, dict) else value:
            yield from _parts(child, kind)
