"""The login-node side works where none of the training side is installed."""

import json
import sys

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


def test_training_without_torch_says_how_to_get_it(tiny_job):
    assert "apptainer run titan.sif" in on_login_node("train", tiny_job(), code=2).stderr
