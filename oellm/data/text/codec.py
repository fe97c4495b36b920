"""One interface over `tokenizers` 1.0 and the releases before it."""

from __future__ import annotations

import json
import os
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import tokenizers

from oellm.data.tokenizer import Tokenizer, read_spec
from oellm.errors import UserError

_library: Any = tokenizers
_COMPILES = hasattr(tokenizers.Tokenizer, "compile")


def set_threads(count: int) -> None:
    if _COMPILES:
        if _library.get_max_threads() != count:
            _library.set_max_threads(count)
    else:  # Read once, at the first batch.
        os.environ["RAYON_NUM_THREADS"] = str(count)


def _load(tokenizer: Tokenizer, spec: dict[str, Any]) -> Any:
    try:
        loaded = _library.Tokenizer.from_str(json.dumps(spec))
        return loaded.compile() if _COMPILES else loaded
    except Exception as error:  # The library raises a bare Exception.
        raise UserError(f"tokenizers {tokenizers.__version__} cannot load {tokenizer.file}: {error}") from None


class Encoder:
    """Text to the ids of that text alone: no special token is added, and none is read out of the text."""

    def __init__(self, tokenizer: Tokenizer, marker_ids: Collection[int | None] = ()) -> None:
        spec = read_spec(tokenizer.file)
        spec.update(padding=None, truncation=None, post_processor=None)
        if spec["model"].get("dropout"):
            spec["model"]["dropout"] = None
        _keep_special_tokens_out(spec, marker_ids)
        self._tokenizer = _load(tokenizer, spec)
        if not _COMPILES:
            self._tokenizer.encode_special_tokens = True

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        if _COMPILES:
            encodings = self._tokenizer.encode_batch(texts, add_special_tokens=False, encode_special_tokens=True)
            return [np.from_dlpack(encoding.ids_dlpack) for encoding in encodings]
        encodings = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(encoding.ids, np.int64) for encoding in encodings]


class Decoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = _load(tokenizer, read_spec(tokenizer.file))

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=False)


def _keep_special_tokens_out(spec: dict[str, Any], marker_ids: Collection[int | None]) -> None:
    """`encode_special_tokens` is not enough: it spares only tokens flagged special, and a Unigram or
    word-level model then finds `</s>` in its own vocabulary. There they get a name that no text has.
    """
    model = spec["model"]
    for token in spec.get("added_tokens") or []:
        token["special"] = token.get("special", False) or token["id"] in marker_ids
        is_unknown = token["id"] == model.get("unk_id") or token["content"] == model.get("unk_token")
        if not token["special"] or is_unknown or "merges" in model:
            continue
        unspellable = f"\U0010ffff{token['id']}\U0010ffff"
        if isinstance(model["vocab"], list) and token["id"] < len(model["vocab"]):
            model["vocab"][token["id"]][0] = unspellable
        elif isinstance(model["vocab"], dict) and token["content"] in model["vocab"]:
            model["vocab"][unspellable] = model["vocab"].pop(token["content"])
        token["content"] = unspellable
