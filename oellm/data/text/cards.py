"""Reads the subsets and splits that a Hugging Face dataset's card declares. A copy may hold only some of them."""

from __future__ import annotations

import glob
import os
import re
from pathlib import Path
from typing import Any

from oellm import console
from oellm.data.store.splits import TRAIN, choose_splits
from oellm.data.store.walk import is_pattern, matches
from oellm.data.text.file_names import data_files
from oellm.errors import UserError, first_line, suggestion

CARD = "README.md"
SHOWN_SUBSETS = 20

_Config = dict[str, Any]


def has_card(folder: Path) -> bool:
    if not (folder / CARD).is_file():
        return False
    with (folder / CARD).open(encoding="utf-8-sig", errors="replace") as card:
        return card.read(3) == "---"


def declared_subsets(folder: Path) -> dict[str, _Config]:
    """Return the subsets for which the card says where the files are, by name."""
    if not has_card(folder):
        return {}
    import yaml

    front_matter = (folder / CARD).read_text(encoding="utf-8-sig", errors="replace")[3:].partition("\n---")[0]
    if "configs:" not in front_matter:
        return {}
    try:
        configs = yaml.load(front_matter, getattr(yaml, "CSafeLoader", yaml.SafeLoader)).get("configs") or []
        located = [config for config in configs if isinstance(config, dict) and _patterns(config)]
    except (yaml.YAMLError, AttributeError, KeyError, TypeError) as error:
        raise UserError(
            f"The `configs` of {folder / CARD} cannot be read: {first_line(error)}. Correct them."
        ) from None
    return {_name_of(config): config for config in located}


def _name_of(config: _Config) -> str:
    name = config.get("config_name", "default")
    if name is False:  # YAML reads `no`, the code of Norwegian, as false.
        return "no"
    return str(name)


def _patterns(config: _Config) -> dict[str | None, list[str]]:
    """Return a subset's patterns by split. Under None, the names of the files tell their splits."""
    data_dir = config.get("data_dir") or ""
    entries = config.get("data_files")
    if not entries:
        return {None: [os.path.join(data_dir, "**")]} if data_dir else {}
    if isinstance(entries, dict):
        entries = [{"split": split, "path": paths} for split, paths in entries.items()]
    by_split: dict[str | None, list[str]] = {}
    for entry in _as_list(entries):
        if not isinstance(entry, dict):
            entry = {"split": TRAIN, "path": entry}
        patterns = [os.path.join(data_dir, path) for path in _as_list(entry["path"])]
        by_split.setdefault(str(entry["split"]), []).extend(patterns)
    return by_split


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _matching(folder: Path, patterns: list[str]) -> list[Path]:
    """Return the files that the patterns match, in the order in which `datasets` reads them."""
    found = []
    for pattern in patterns:
        if os.path.isabs(pattern) or ".." in Path(pattern).parts:
            raise UserError(f"{folder / CARD} names {pattern}, which lies outside its dataset. Correct the card.")
        recursive = re.sub(r"\*\*(?=[^/])", "**/*", pattern)  # In a card, `**.jsonl` reaches into subfolders too.
        paths = matches(os.path.join(glob.escape(str(folder)), recursive))
        found += sorted((path for path in paths if not path.is_dir()), key=str)
    return found


def card_files(folder: Path, subsets: dict[str, _Config], subset: str | None, split: str | None) -> list[Path] | Path:
    """Return the files of the chosen subset and split, or the subset's folder if the card names no files."""
    subset = _choose_subset(folder, subsets, subset)
    by_split = _patterns(subsets[subset])
    if None in by_split:
        return folder / subsets[subset]["data_dir"]
    chosen = choose_splits(folder, [name for name in by_split if name], split)
    patterns = [pattern for name in chosen for pattern in by_split[name]]
    files = data_files(folder, _matching(folder, patterns))
    if not files:
        raise UserError(
            f"{folder} has no file of the subset {subset} and the split {chosen[0]}. Download {patterns[0]}."
        )
    for pattern in patterns:
        if not is_pattern(Path(pattern)) and not os.path.lexists(folder / pattern):
            console.warn(f"{folder / pattern} is named by the card, but this copy lacks it.")
    return files


def _choose_subset(folder: Path, subsets: dict[str, _Config], wanted: str | None) -> str:
    def is_here(name: str) -> bool:
        return any(_matching(folder, patterns) for patterns in _patterns(subsets[name]).values())

    if wanted in subsets and is_here(str(wanted)):
        return str(wanted)
    defaults = [name for name, config in subsets.items() if config.get("default") or name == "default"]
    if wanted is None and defaults and is_here(defaults[-1]):
        return defaults[-1]
    present = list(filter(is_here, subsets))
    if wanted is None and len(present) == 1:
        return present[0]
    if not present:
        raise UserError(
            f"{folder} has none of the files that its {CARD} names. Download them, or name the files to read."
        )
    lack = f" and not {wanted}" if wanted else ""
    raise UserError(
        f"{folder} has the subsets {present[:SHOWN_SUBSETS]}{lack}. Give --subset.{suggestion(wanted or '', present)}"
    )
