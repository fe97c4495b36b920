"""A tokenizer that needs no download and no training: one id for each byte, and an EOS."""

from __future__ import annotations

import json
from pathlib import Path

EOS = "<|endoftext|>"
EOS_ID = 256


def write_byte_tokenizer(folder: Path, vocab_size: int = EOS_ID + 1) -> Path:
    """Write its files. No text gives the ids above the EOS: they are for synthetic token files."""
    # Byte-level BPE spells a printable byte as itself, and the others as the characters from 256 on.
    printable = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    others = [byte for byte in range(256) if byte not in printable]
    vocab = {chr(byte if byte in printable else 256 + others.index(byte)): byte for byte in range(256)}
    unused = {f"<unused-{number}>": number for number in range(EOS_ID + 1, vocab_size)}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    spec = {
        "version": "1.0",
        "added_tokens": [{"id": EOS_ID, "content": EOS, **flags}],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": {**vocab, EOS: EOS_ID, **unused}, "merges": []},
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": EOS}))
    return folder
