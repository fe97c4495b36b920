"""Small tokenizer folders, in the forms in which people have them."""

import json

from oellm.data.tokenizer.byte_tokenizer import write_byte_tokenizer

END = "<|endoftext|>"
MARK = "▁"
MARKING = {
    "type": "Sequence",
    "normalizers": [
        {"type": "Prepend", "prepend": MARK},
        {"type": "Replace", "pattern": {"String": " "}, "content": MARK},
    ],
}


def put(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(value if isinstance(value, str) else json.dumps(value))


def change(path, **values):
    put(path, {**json.loads(path.read_text()), **values})


def token(token_id, content, special=True):
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": token_id, "content": content, "special": special, **flags}


def listed(*tokens):
    """As `added_tokens_decoder` has them."""
    return {str(each["id"]): {key: value for key, value in each.items() if key != "id"} for each in tokens}


def adding(text, token_id):
    """A post-processor that puts this token before each text."""
    marker, first = {"SpecialToken": {"id": text, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}
    pair = [marker, first, {"Sequence": {"id": "B", "type_id": 0}}]
    special = {text: {"id": text, "ids": [token_id], "tokens": [text]}}
    return {"type": "TemplateProcessing", "single": [marker, first], "pair": pair, "special_tokens": special}


def byte_level(folder, merges=(), specials=(), spec=None, **settings):
    """Bytes, then the EOS 256, then what the merges make, then `specials`."""
    written = json.loads((write_byte_tokenizer(folder) / "tokenizer.json").read_text())
    vocab = written["model"]["vocab"]
    for merge in merges:
        vocab[merge.replace(" ", "")] = len(vocab)
    written["model"]["merges"] = list(merges)
    written["added_tokens"] += [token(len(vocab) + number, text) for number, text in enumerate(specials)]
    put(folder / "tokenizer.json", {**written, **(spec or {})})
    change(folder / "tokenizer_config.json", **settings)
    return folder


def with_bos(folder):
    """Its BOS is 257, and Transformers puts it before each text."""
    return byte_level(folder, specials=["<s>"], spec={"post_processor": adding("<s>", 257)}, bos_token="<s>")


def as_pair(folder):
    """Leaves `vocab.json` and `merges.txt` in place of `tokenizer.json`."""
    model = json.loads((folder / "tokenizer.json").read_text())["model"]
    put(folder / "vocab.json", model["vocab"])
    put(folder / "merges.txt", "\n".join(["#version: 0.2", *model["merges"], ""]))
    (folder / "tokenizer.json").unlink()
    return folder


def llama_style(folder, pieces=(MARK, "a", f"{MARK}a"), spec=None, **settings):
    """As Llama 2's: what has no piece falls back to bytes. The BOS is 1 and the EOS 2."""
    names = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    model = {
        "type": "BPE",
        "vocab": {name: number for number, name in enumerate(names)},
        "merges": [f"{MARK} a"] if f"{MARK}a" in pieces else [],
        "unk_token": "<unk>",
        "byte_fallback": True,
    }
    added = [token(number, names[number]) for number in range(3)]
    written = {"version": "1.0", "added_tokens": added, "normalizer": MARKING, "model": model}
    put(folder / "tokenizer.json", {**written, "post_processor": adding("<s>", 1), **(spec or {})})
    put(folder / "tokenizer_config.json", {"bos_token": "<s>", "eos_token": "</s>", **settings})
    return folder
