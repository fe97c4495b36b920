"""Finds a tokenizer's files, on disk or on the hub, and reads them."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from oellm import console
from oellm.errors import UserError
from oellm.files import read_json
from oellm.hub.cache import GATHER_INSTEAD, HUB_NAME, is_snapshot, listed_files, name_of, snapshots
from oellm.hub.download import HubError, find_revision, matching

Spec = dict[str, Any]  # The content of a `tokenizer.json`.

SETTINGS_FILES = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "config.json")
# In the order in which one is preferred. Transformers alone reads those after the first two.
VOCABULARY_FILES = (
    *("tokenizer.json", "vocab.json"),
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "tekken.json", "vocab.txt"),
)
FILES = (*VOCABULARY_FILES, "merges.txt", *SETTINGS_FILES, "generation_config.json", "chat_template.jinja")
HUB_PATTERNS = (*FILES, "additional_chat_templates/*.jinja")
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}


def locate(name: str, download: bool) -> Path:
    """Return the file that holds the vocabulary."""
    path = Path(name).expanduser().absolute()
    if path.is_file() and (path.name in VOCABULARY_FILES or path.name not in FILES):
        return path
    folder = path.parent if path.is_file() else path
    if not folder.is_dir():
        folder = _hub_folder(name, download)
    elif is_snapshot(folder) and _has_vocabulary(folder):
        _require_usable(folder)
    for file_name in VOCABULARY_FILES:
        file = folder / file_name
        if file.is_file() and (file.name != "vocab.json" or file.with_name("merges.txt").is_file()):
            return file
    models = list(folder.glob("*.model"))
    if len(models) == 1:
        return models[0]
    raise UserError(
        f"The tokenizer {name} has neither tokenizer.json nor vocab.json with merges.txt, nor one SentencePiece model."
    )


def written_spec(file: Path) -> Spec | None:
    """Return the vocabulary's file as it stands, if `tokenizers` can read it. `vocab.json` gets GPT-2's rules."""
    if file.suffix in (".model", ".txt") or file.name == "tekken.json":
        return None
    if file.name != "vocab.json":
        return read_json(file)
    merges_file = file.with_name("merges.txt")
    if not merges_file.is_file():
        raise UserError(f"{file} needs its merges.txt beside it.")
    text = merges_file.read_text(encoding="utf-8-sig")
    if not text:
        raise UserError(f"{merges_file} is empty. Copy it again.")
    lines = [line.strip(" \t") for line in text.split("\n")]
    merges = [line for line in lines if line and not line.startswith("#version")]
    return {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": BYTE_LEVEL,
        "decoder": BYTE_LEVEL,
        "model": {"type": "BPE", "vocab": read_json(file), "merges": merges},
    }


def base_vocabulary(spec: Spec) -> dict[str, int]:
    vocab = spec["model"]["vocab"]
    if isinstance(vocab, dict):
        return vocab
    return {piece: number for number, (piece, _) in enumerate(vocab)}  # A Unigram model lists pieces with scores.


def vocabulary(spec: Spec) -> dict[str, int]:
    return {**base_vocabulary(spec), **{token["content"]: token["id"] for token in spec.get("added_tokens") or []}}


def optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}


def read_settings(folder: Path) -> dict[str, Any]:
    """Return `tokenizer_config.json`, merged with the files that Transformers lays over it."""
    settings = optional_json(folder / "tokenizer_config.json")
    older = optional_json(folder / "special_tokens_map.json")
    if "added_tokens_decoder" in settings:  # A file of the newer kind overrules the older file.
        older = {key: value for key, value in older.items() if key not in settings}
    settings.update(older)
    files = {file.stem: file for file in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    if (folder / "chat_template.jinja").is_file():
        files["default"] = folder / "chat_template.jinja"
    templates = {name: file.read_text(encoding="utf-8") for name, file in files.items()}
    if list(templates) == ["default"]:
        settings["chat_template"] = templates["default"]
    elif templates:
        settings["chat_template"] = [{"name": name, "template": text} for name, text in templates.items()]
    return settings


def spelling(token: Any) -> str | None:
    """Return a token's text. A setting gives it as that, or as an object with flags."""
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None


def is_known_whole(snapshot: Path) -> bool:
    """Whether a snapshot is certain to have every file of the tokenizer that the hub has."""
    return _lacking(snapshot) == []


def _lacking(snapshot: Path) -> list[str] | None:
    """Return the tokenizer's files that the hub has and the snapshot lacks, or None if that is not known."""
    listed = listed_files(snapshot)
    if listed is None:
        return None
    return [file for file in matching(listed, HUB_PATTERNS) if not (snapshot / file).is_file()]


def _has_vocabulary(folder: Path) -> bool:
    return any((folder / file).is_file() for file in VOCABULARY_FILES)


def _hub_folder(name: str, download: bool) -> Path:
    missing = f"The tokenizer {name} is not a folder"
    if not HUB_NAME.fullmatch(name):
        raise UserError(f"{missing}.")
    found = []
    for snapshot in snapshots(name):
        if is_known_whole(snapshot) and _has_vocabulary(snapshot):
            return snapshot
        found.append(snapshot)
    usable = [snapshot for snapshot in found if _has_vocabulary(snapshot) and not _lacking_for_ids(snapshot)]
    if download:
        # What is there is completed and not replaced: a newer commit may hold another tokenizer.
        partial = [snapshot for snapshot in found if not is_known_whole(snapshot)]
        commit = partial[0].name if partial else None
        try:
            revision = find_revision(name, commit)
            revision.download(HUB_PATTERNS)
            return revision.publish()
        except HubError as error:
            if not usable:
                raise HubError(error.reason, f"{missing}, and the Hugging Face hub did not give it.") from None
        except OSError:  # The cache may be a colleague's, or the site's.
            if not usable:
                raise
    if not found:
        raise UserError(
            f"{missing}, nor in the Hugging Face cache. Correct the path; for a hub name, run `oellm fetch {name}` "
            f"on a node with a network (`hf download {name}` would fetch the weights too). {GATHER_INSTEAD}"
        )
    snapshot = (usable or found)[0]
    _require_usable(snapshot)
    return snapshot


def _lacking_for_ids(snapshot: Path) -> list[str]:
    """Return the missing files without which a text might get other ids, or another EOS."""
    lacking = _lacking(snapshot)
    if lacking is None:  # Nearly every tokenizer has this file, and the client notes one that the hub lacks.
        settings = "tokenizer_config.json"
        known_absent = snapshot.parents[1] / ".no_exist" / snapshot.name / settings
        return [] if (snapshot / settings).is_file() or known_absent.exists() else [settings]
    needed = {*SETTINGS_FILES, "generation_config.json", "tokenizer.json"}
    if not (snapshot / "tokenizer.json").is_file():
        needed |= {*VOCABULARY_FILES, "merges.txt"}
    return [file for file in lacking if file in needed]


def _require_usable(snapshot: Path) -> None:
    name = name_of(snapshot)
    remedy = f"Run `oellm fetch {name}` on a node with a network."
    if lacking := _lacking_for_ids(snapshot):
        raise UserError(f"The download of {name} in {snapshot} is not whole: it lacks {', '.join(lacking)}. {remedy}")
    templates = [file for file in _lacking(snapshot) or [] if file.endswith(".jinja")]
    if templates:
        console.warn(f"The download of {name} lacks {templates[0]}, so an export will lack it too. {remedy}")
