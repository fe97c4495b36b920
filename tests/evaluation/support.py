"""Commands run in this process, which has torch imported already, and small files to give them."""

import contextlib
import importlib
import io
import json

import pytest
import torch

from oellm.errors import UserError
from oellm.weights.read import Weights, load_model
from oellm.weights.stored import find_model
from tests.support.commands import oellm

SMOL = "HuggingFaceTB/SmolLM2-135M"
TIED = {"model.enable_weight_tying": True}
LLAMA3 = {"model.name": "gpt_plus", "model.qk_norm_type": "None", "model.rope_original_max_position_embeddings": 64}


def here(name, *arguments):
    """What the command prints."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        importlib.import_module(f"oellm.cli.{name}").command.main(list(map(str, arguments)), standalone_mode=False)
    return output.getvalue()


def here_json(*arguments):
    return json.loads(here(*arguments, "--json"))


def refused(*arguments):
    with pytest.raises(UserError) as caught:
        here(*arguments)
    return str(caught.value)


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def tokenize(folder, texts, tokenizer):
    source = write_lines(folder / "text.jsonl", [{"text": text} for text in texts])
    oellm("tokenize", source, "--tokenizer", tokenizer, "--output", folder / "tokens")
    return folder / "tokens"


def model_of(path, length=600, step=None):
    weights = Weights.verified(find_model(str(path), step))
    return load_model(weights, length, torch.device("cpu"), torch.float32)


def results(run, kind):
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [(line["step"], line[kind]) for line in lines if kind in line]


def flat(value, prefix=""):
    if not isinstance(value, dict):
        return {prefix: value}
    return {name: leaf for key, child in value.items() for name, leaf in flat(child, f"{prefix}/{key}").items()}
