"""A script for `run_with_transformers`: print what Transformers makes of the tokenizer whose file is named."""

from __future__ import annotations

import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any


def load(file: Path) -> Any:
    sys.modules["torch"] = None  # type: ignore[assignment]  # Transformers would import it, which takes seconds.
    import transformers

    options = {"local_files_only": True, "trust_remote_code": False}
    is_described = any(file.with_name(name).is_file() for name in ("tokenizer_config.json", "config.json"))
    if is_described or file.suffix != ".model":
        return transformers.AutoTokenizer.from_pretrained(file.parent, **options)
    with tempfile.TemporaryDirectory() as folder:  # A model as SentencePiece's trainer left it, under any name.
        shutil.copyfile(file, Path(folder, "tokenizer.model"))
        return transformers.TokenizersBackend.from_pretrained(folder, **options)


def require_whole_sentencepiece(file: Path) -> None:
    """A file that is cut between two pieces still parses. Its last part then is missing."""
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[import-not-found]

    try:
        is_whole = ModelProto.FromString(file.read_bytes()).HasField("trainer_spec")
    except DecodeError:
        is_whole = False
    if not is_whole:
        sys.exit(f"{file.name} is truncated, or is no SentencePiece model (a Git LFS pointer? tiktoken's format?)")


def main(file: Path) -> None:
    if file.suffix == ".model":
        require_whole_sentencepiece(file)
    try:
        tokenizer = load(file)
    except Exception as error:  # Its messages run over many lines, and the caller shows the last.
        sys.exit(" ".join(str(error).split()))
    if not hasattr(tokenizer, "backend_tokenizer"):
        sys.exit(f"its {type(tokenizer).__name__} has no form that the tokenizers library can run")
    print(
        json.dumps({"spec": json.loads(tokenizer.backend_tokenizer.to_str()), "tokens": tokenizer.special_tokens_map})
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
