"""From a prompt to sampled texts, with a stored model."""

from __future__ import annotations

from typing import Any

from oellm import console
from oellm.data.text.codec import Decoder
from oellm.data.tokenizer.tokenizer import Tokenizer
from oellm.evaluation import standalone
from oellm.evaluation.protocols import Prompts
from oellm.evaluation.sampling import Sampling, sample
from oellm.weights.stored import StoredModel

_DEFAULTS = {"temperature": 0.8, "top_k": None, "top_p": 1.0}


def generate_text(
    stored: StoredModel, tokenizer: Tokenizer, prompt: str, how: dict[str, Any], device_name: str, dtype: str | None
) -> list[dict[str, Any]]:
    """The `text` and `ids` of each sample. `how` has the fields of `Sampling`, where None takes the model's default."""
    how = dict(how)
    usage = stored.usage(tokenizer)
    for key, default in _DEFAULTS.items():
        if how[key] is None:
            how[key] = usage.generation.get(key, default)
    ids = Prompts(tokenizer, stored.shape.vocab_size).encode_typed(prompt).tolist()
    length = len(ids) + how["max_tokens"]
    if length > stored.max_length:
        console.warn(f"The text may reach {length:,} tokens, and the model knows contexts of {stored.max_length:,}.")
    device = standalone.choose_device(device_name)
    model = standalone.open_model(stored, length, device, dtype or standalone.default_dtype(device))
    # A plug-in's layers may mix tokens in ways that the cache does not know of.
    drawn = sample(model, ids, Sampling(**how), tokenizer.vocab_size, usage.stop_ids, not stored.plugin())

    decoder = Decoder(tokenizer)
    prompt_length = len(decoder.decode(ids))  # Decoded alone, a sample could lose the space that it begins with.
    return [{"text": decoder.decode(ids + new)[prompt_length:], "ids": new} for new in drawn]
