"""What a tokenizer's files say, read without the `tokenizers` library and without running their code."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from oellm.errors import UserError, first_line
from oellm.files import read_json, sha256_json
from oellm.hub_cache import HUB_NAME

FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "config.json",
    "generation_config.json",
    "vocab.json",
    "merges.txt",
)


@dataclass(frozen=True)
class Tokenizer:
    name: str
    file: Path  # tokenizer.json, or vocab.json
    vocab_size: int  # The highest id plus one.
    digest: str  # Of the vocabulary and the merges: what the ids mean, however the file is laid out.
    rules_digest: str  # Of the normaliser and the pre-tokenizer.
    eos_id: int | None
    bos_id: int | None

    def record(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "vocab_size": self.vocab_size,
            "digest": self.digest,
            "rules_digest": self.rules_digest,
        }

    def require_to_be(self, records: list[dict[str, Any]]) -> None:
        for record in records:
            if record["digest"] != self.digest:
                raise UserError(f"{self.name} is not the tokenizer that made these files, which was {record['name']}.")

    def id_of(self, token: str) -> int | None:
        return _vocabulary(read_spec(self.file)).get(token)


def find_tokenizer(name: str, download: bool = False) -> Tokenizer:
    """`name` is a folder, a `tokenizer.json` or a name on the Hugging Face hub."""
    file = _locate(name, download)
    spec = read_spec(file)
    try:
        vocabulary = _vocabulary(spec)
        merges = [m if isinstance(m, str) else " ".join(m) for m in spec["model"].get("merges", [])]
        vocab_size = max(vocabulary.values()) + 1
    except (KeyError, TypeError, ValueError, AttributeError):
        raise UserError(f"{file} is not a Hugging Face tokenizer: it has no readable vocabulary.") from None
    return Tokenizer(
        name=str(Path(name).expanduser().absolute()) if Path(name).expanduser().exists() else name,
        file=file,
        vocab_size=vocab_size,
        digest=sha256_json([vocabulary, merges]),
        rules_digest=sha256_json([spec.get("normalizer"), spec.get("pre_tokenizer")]),
        eos_id=_declared_id(file.parent, "eos", vocabulary),
        bos_id=_declared_id(file.parent, "bos", vocabulary),
    )


def read_spec(file: Path) -> dict[str, Any]:
    """The content of `tokenizer.json`. A `vocab.json` with `merges.txt` is byte-level BPE, as in GPT-2."""
    if file.name != "vocab.json":
        return read_json(file)
    lines = file.with_name("merges.txt").read_text(encoding="utf-8-sig").split("\n")
    merges = [line for line in lines if line and not line.startswith("#version")]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    return {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": read_json(file), "merges": merges},
    }


def _vocabulary(spec: dict[str, Any]) -> dict[str, int]:
    vocab = spec["model"]["vocab"]
    ids = dict(vocab) if isinstance(vocab, dict) else {piece: i for i, (piece, _) in enumerate(vocab)}
    return {**ids, **{token["content"]: token["id"] for token in spec.get("added_tokens") or []}}


def _declared_id(folder: Path, role: str, vocabulary: dict[str, int]) -> int | None:
    """The EOS or BOS that the files name. A list of several is no answer, and nothing is guessed."""
    for name in ("tokenizer_config.json", "special_tokens_map.json", "config.json", "generation_config.json"):
        settings = read_json(folder / name) if (folder / name).is_file() else {}
        token, token_id = settings.get(f"{role}_token"), settings.get(f"{role}_token_id")
        if isinstance(token, dict):
            token = token.get("content")
        if isinstance(token, str):
            return vocabulary.get(token)
        if isinstance(token_id, list) and len(token_id) == 1:
            token_id = token_id[0]
        if type(token_id) is int and token_id in vocabulary.values():
            return token_id
    return None


def _locate(name: str, download: bool) -> Path:
    path = Path(name).expanduser()
    if path.is_file():
        return path.absolute()
    folder = path.absolute() if path.is_dir() else _hub_folder(name, download)
    if (folder / "tokenizer.json").is_file():
        return folder / "tokenizer.json"
    if (folder / "vocab.json").is_file() and (folder / "merges.txt").is_file():
        return folder / "vocab.json"
    raise UserError(f"The tokenizer {name} has neither tokenizer.json nor vocab.json with merges.txt.")


def _hub_folder(name: str, download: bool) -> Path:
    missing = f"The tokenizer {name} is not a folder"
    if not HUB_NAME.fullmatch(name):
        raise UserError(f"{missing}.")
    import huggingface_hub

    try:
        # Each answer is a path, a mark that the hub has no such file, or None for "never asked".
        cached = [huggingface_hub.try_to_load_from_cache(name, file) for file in FILES]
    except ValueError:
        raise UserError(f"{missing}.") from None
    folders = [Path(path).parent for path in cached if isinstance(path, str)]
    is_whole = all(isinstance(cached[FILES.index(f)], str) for f in ("tokenizer.json", "config.json"))
    if download and not is_whole:
        try:
            return Path(huggingface_hub.snapshot_download(name, allow_patterns=list(FILES)))
        except Exception as error:  # The hub's client raises the errors of whichever HTTP library it has.
            if not folders:
                raise UserError(f"{missing}, and the Hugging Face hub did not give it: {first_line(error)}") from None
    if not folders:
        raise UserError(
            f"{missing}, nor in the Hugging Face cache. Correct the path; for a hub name, run "
            f"`hf download {name} --include '*.json'` on a node with a network."
        )
    return folders[0]
