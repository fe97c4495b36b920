"""The keys of TorchTitan's job files, with its kinds and defaults. `key_table` writes them down from its release."""

from __future__ import annotations

import json
from pathlib import Path

from oellm.config.key import Key

TITAN_KEYS = {
    name: Key(name, **{**facts, "choices": tuple(facts.get("choices", ()))})
    for name, facts in json.loads(Path(__file__).with_name("titan_keys.json").read_text()).items()
}
