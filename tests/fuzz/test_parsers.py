import json
import sys

import pytest

from oellm.cluster.slurm.durations import parse_duration
from oellm.config.load import load_job
from oellm.errors import UserError
from tests.fuzz.parsers import PARSERS
from tests.support.commands import run
from tests.support.ranks import plan_for

PLANTED = """
import json
from tests.fuzz.harness import cap_memory, fuzz
cap_memory()
faults = ["1 / 0", "bytearray(1 << 30)", "while True: pass"]
print(json.dumps([list(fuzz(lambda _: fault, exec, 1, 0, cpu_seconds=0.2)["faults"]) for fault in faults]))
"""


@pytest.fixture(scope="module")
def outcomes():
    return json.loads(run([sys.executable, "-m", "tests.fuzz", 240, 0]).stdout)


@pytest.mark.parametrize("parser", PARSERS)
def test_every_input_gives_a_result_or_a_clear_error(outcomes, parser):
    faults = outcomes[parser]["faults"]
    assert min(outcomes[parser]["read"], outcomes[parser]["refused"]) > 5
    assert faults == {}


def test_the_harness_sees_a_traceback_a_huge_allocation_and_a_hang():
    found = json.loads(run([sys.executable, "-c", PLANTED]).stdout)
    assert [fault.split()[0] for (fault,) in found] == ["ZeroDivisionError", "MemoryError", "Hang"]


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--model.n_layers=1e9", "at most 10000"),
        ("--training.steps=1e19", "too large"),
        (f"--activation_checkpoint.selective_ac_option={'9' * 5000}", "or a count"),
        (f"--job.dump_folder={'x' * 5000}", "no file can have"),
        ("--job.description=\udcff", "must be a string"),
    ],
    ids=lambda text: ascii(text[:30]),
)
def test_flags_that_were_found(tiny_job, flag, message):
    with pytest.raises(UserError, match=message):
        plan_for(tiny_job(), flag)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"training.steps = 0x{'f' * 5000}", "training.steps"),
        (f"[a{'.a' * 900}]", "unknown key"),
        (f"[a{'.a' * 9000}]", "unknown key|not valid TOML"),
        (f"plugin.a = {'[' * 3000}{']' * 3000}", "not valid TOML"),
    ],
    ids=range(4),
)
def test_files_that_were_found(tmp_path, text, message):
    (tmp_path / "job.toml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_job(tmp_path / "job.toml")


def test_a_time_that_slurm_cannot_count_is_none():
    assert parse_duration("2-99999999") is None
