"""The login-node side works where none of the training side is installed."""

import json
import sys

import pytest

from tests.support.commands import run

WITHOUT_TRAINING_SIDE = """
import sys
for name in ("torch", "torchtitan", "tokenizers", "tensorboard", "datasets", "pyarrow", "orjson", "backports"):
    sys.modules[name] = None
from oellm.cli import main
main()
"""


def on_login_node(*arguments, **options):
    return run([sys.executable, "-c", WITHOUT_TRAINING_SIDE, *arguments], **options)


def test_a_job_is_checked_without_torch(tiny_job):
    assert json.loads(on_login_node("check", tiny_job(), "--json").stdout)["parameters"] == 35_072
    assert len(json.loads(on_login_node("schedule", tiny_job(), "--json").stdout)["lr"]) == 6


def test_jobs_are_submitted_without_torch(tiny_job, byte_tokenizer):
    tokenize = ["tokenize", "text.jsonl", "--tokenizer", byte_tokenizer, "--output=tokens"]
    for words in ([tiny_job({"training.global_batch_size": None})], tokenize):
        assert "#SBATCH" in on_login_node("submit", "--cluster=juwels", "--dry-run", *words).stdout


@pytest.mark.parametrize("command", ["build", "init", "status", "logs", "stop", "cancel", "nodes", "usage", "shell"])
def test_a_cluster_command_imports_no_torch(command):
    assert f"oellm {command}" in on_login_node(command, "--help").stdout.partition("Example")[2]


def test_training_without_torch_says_how_to_get_it(tiny_job):
    assert "apptainer run titan.sif" in on_login_node("train", tiny_job(), code=2).stderr
