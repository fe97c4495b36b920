"""Counts the bytes of text that a tokenizer's ids stand for, so that a loss can be given in bits per byte."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import Any

import numpy as np

from oellm.data.tokenizer.files import base_vocabulary
from oellm.data.tokenizer.rules import rules_of, steps
from oellm.data.tokenizer.tokenizer import Tokenizer

NOTHING = -1  # Stands before a document's first token.
_SPACE_MARK = "▁"  # SentencePiece's spelling of a space.
_BYTE_LEVEL_SPACE = "Ġ"


class TextBytes:
    """Counts the UTF-8 bytes of the text behind each token.

    A token's own spelling does not always tell. A tokenizer may put a space before a text that the text does not have,
    and one without a piece for its space mark spells each space as the mark's three bytes.
    """

    CONTEXT = 3  # A count depends on this many earlier tokens.

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, marker_ids: Collection[int | None] = ()) -> None:
        size = max(vocab_size, tokenizer.vocab_size) + 1  # The last entry is for NOTHING.
        spec = tokenizer.spec()
        rules = rules_of(spec)
        pieces = base_vocabulary(spec)
        added = spec.get("added_tokens") or []
        stages = [*rules["normalizers"], *rules["pre_tokenizers"]]
        is_byte_level = any(step.get("type") == "ByteLevel" for step in (*stages, *steps(spec.get("decoder"))))
        mark = _space_mark(stages)
        markers = [NOTHING, *(marker for marker in marker_ids if marker is not None)]

        self.is_text = np.ones(size, bool)
        self.is_text[[*markers, *tokenizer.special_ids]] = False
        self._bytes = np.zeros(size, np.int64)
        self._begins_with_space = np.zeros(size, bool)
        for piece, token_id in pieces.items():
            text = _text_of(piece, _BYTE_LEVEL_SPACE if is_byte_level else mark, rules["model"])
            self._bytes[token_id] = _size_of(text, is_byte_level)
            self._begins_with_space[token_id] = text.startswith(" ")
        for token in added:
            self._bytes[token["id"]] = len(token["content"].encode())
            self._begins_with_space[token["id"]] = False
        self._bytes[~self.is_text] = 0

        prepends = any(step.get("type") == "Prepend" for step in stages)
        self._adds_space = prepends or "continuing_subword_prefix" in rules["model"] or any(map(_adds_space, stages))
        self._ends_in_space = "end_of_word_suffix" in rules["model"]
        self._precedes_text = np.zeros(size, bool)
        self._precedes_text[markers] = True
        if prepends:  # The text after such a token is normalized by itself, and gets its own space.
            self._precedes_text[[token["id"] for token in added if _cuts_text(token)]] = True
        mark_ids = [pieces.get(f"<0x{byte:02X}>") for byte in mark.encode()]
        is_spelt_in_bytes = len(mark_ids) == 3 and None not in mark_ids and mark not in pieces
        self._mark_ids = mark_ids if is_spelt_in_bytes else None

    def count(self, tokens: np.ndarray) -> np.ndarray:
        """Map tokens (sequences, CONTEXT + length) to bytes (sequences, length). A document's add up to its size."""
        length = tokens.shape[1] - self.CONTEXT
        third_last, second_last, last, own = (tokens[:, offset : offset + length] for offset in range(self.CONTEXT + 1))
        counts = self._bytes[own]
        is_added_space = self._begins_with_space[own] & self._precedes_text[last]
        if self._mark_ids:
            # Bytes that may begin a mark are counted with the token that shows whether they do.
            first, second, third = self._mark_ids
            follows_two = (second_last == first) & (last == second)
            is_mark = follows_two & (own == third)
            is_held_back = (own == first) | ((last == first) & (own == second))
            # A whole mark is one space. Otherwise the bytes that were held back are added to this token's one byte.
            counts = np.select([is_mark, is_held_back, follows_two, last == first], [1, 0, 3, 2], counts)
            is_added_space |= is_mark & self._precedes_text[third_last]
        if self._ends_in_space:  # The last word has no space after it.
            counts = counts - (~self.is_text[own] & self.is_text[last])
        if self._adds_space:
            counts = counts - is_added_space
        return counts


def _space_mark(stages: list[dict[str, Any]]) -> str:
    for step in stages:
        if step.get("type") == "Metaspace":
            return step["replacement"]
    return _SPACE_MARK


def _text_of(piece: str, mark: str, model: dict[str, str]) -> str:
    if prefix := model.get("continuing_subword_prefix"):  # As in WordPiece, any other piece begins a word.
        piece = piece.removeprefix(prefix) if piece.startswith(prefix) else f" {piece}"
    if (suffix := model.get("end_of_word_suffix")) and piece.endswith(suffix):
        piece = f"{piece.removesuffix(suffix)} "
    return piece.replace(mark, " ")


def _size_of(text: str, is_byte_level: bool) -> int:
    if is_byte_level:  # Each byte is spelt as one character.
        return len(text)
    return 1 if re.fullmatch("<0x[0-9A-F]{2}>", text) else len(text.encode())


def _cuts_text(token: dict[str, object]) -> bool:
    return not token.get("special") and not token.get("normalized")


def _adds_space(step: dict[str, object]) -> bool:
    return bool(step.get("add_prefix_space")) or step.get("prepend_scheme") in ("always", "first")
