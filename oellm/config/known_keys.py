"""Every name that a job may hold, ours or another project's."""

from __future__ import annotations

from oellm.config.foreign_keys import FOREIGN_KEYS, WIDER_KEYS, optimizer_table
from oellm.config.key import Key
from oellm.config.schema import KEYS
from oellm.errors import UserError, suggestion

ALL_KEYS = {**FOREIGN_KEYS, **KEYS}
SECTIONS = {name.rsplit(".", depth)[0] for name in ALL_KEYS for depth in (1, 2, 3)} | {"plugin", "layer"}


def find_key(name: str, origin: str, line: str = "") -> Key:
    """The key as a user may write it, which can admit more than the key that takes effect."""
    if name in ALL_KEYS:
        return WIDER_KEYS.get(name, ALL_KEYS[name])
    section, _, leaf = name.rpartition(".")
    is_of_a_layer = section.startswith("layer.") and section.count(".") == 1
    if section == "plugin" or is_of_a_layer or optimizer_table(name):
        return Key(name, "any", None)
    misplaced = [known for known in KEYS if known.endswith(f".{leaf}")]
    siblings = {known.rpartition(".")[2] for known in KEYS if known.rpartition(".")[0] == section}
    if misplaced:
        hint = f" Did you mean {' or '.join(misplaced)}?"
    elif siblings:
        hint = suggestion(leaf, siblings).replace("mean ", f"mean {section}.")
    else:
        hint = suggestion(name, KEYS)
    raise UserError(f"{origin}: unknown key {name}.{hint or ' docs/job-file.md lists the keys.'}{line}")
