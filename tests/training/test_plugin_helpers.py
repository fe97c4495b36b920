"""Files that a plug-in imports from beside it."""

import pytest

from oellm.cluster.submitting.submission import Submission
from oellm.errors import UserError
from oellm.plugin_loading.plugin_file import Plugin
from oellm.weights.stored import find_model
from tests.support.commands import oellm_json
from tests.support.ranks import plan_for, train
from tests.training.cases import allocations

PLUGIN = "from shared import Scaled\nLAYERS = {'scaled': Scaled}\n"
SHARED = """
import math, factor as f
from oellm.plugin import Attention

class Scaled(Attention):
    def on_output(self, attended, x, context):
        return attended * math.sqrt(f.VALUE)
"""


def write_files(folder, value=4):
    folder.mkdir(exist_ok=True)
    texts = {"mine": PLUGIN, "shared": SHARED, "factor": f"VALUE = {value}", "unrelated": "raise SystemExit"}
    for name, text in texts.items():
        (folder / f"{name}.py").write_text(text)
    return {"job.plugin": folder / "mine.py", "model.layer_types": ["scaled"], "training.steps": 2}


@pytest.mark.parametrize(
    "statement",
    [
        "import beside; VALUE = beside.VALUE",
        "import os.path, beside as b  # A comment.\nVALUE = b.VALUE",
        "import os, \\\n    beside\r\nVALUE = beside.VALUE",
        "from beside import *",
        "from .beside import VALUE",
        "from . import (  # (A comment.)\n    beside,\n)\nVALUE = beside.VALUE",
        "def later():\n    from beside import VALUE\n    return VALUE\nVALUE = later()",
        "if True: from beside import VALUE",
    ],
)
def test_every_form_of_import_is_found_and_runs_the_bytes_that_were_read(tmp_path, statement):
    (tmp_path / "mine.py").write_text(statement)
    (tmp_path / "beside.py").write_text("VALUE = 7")
    plugin = Plugin.read(tmp_path / "mine.py")
    (tmp_path / "beside.py").unlink()
    assert plugin.get("VALUE") == 7


def test_equally_named_helpers_do_not_mix(tmp_path):
    plugins = [Plugin.read(write_files(tmp_path / str(value), value)["job.plugin"]) for value in (4, 9)]
    assert [plugin.get("Scaled").on_output(None, 1, None, None) for plugin in plugins] == [2, 3]
    assert plugins[0].digest != plugins[1].digest


def test_a_mistake_is_found_at_its_line_in_the_helper(tiny_job, tmp_path):
    with pytest.raises(UserError, match=r"factor\.py, line 1: ZeroDivisionError"):
        plan_for(tiny_job(write_files(tmp_path, "1 / 0")))


def test_a_submission_freezes_them(tiny_job, tmp_path):
    plan = plan_for(tiny_job(write_files(tmp_path)))
    (tmp_path / "frozen").mkdir()
    frozen = Submission(tmp_path / "frozen").freeze(plan.job)
    write_files(tmp_path, 9)
    assert plan_for(tmp_path / "frozen/job.toml").plugin.digest == plan.plugin.digest
    assert frozen["job.plugin"] == str(tmp_path / "frozen/mine.py")


def test_a_run_keeps_them_replays_with_them_and_trusts_no_edit(tiny_job, tmp_path):
    job = tiny_job(write_files(tmp_path / "code"))
    run = train(job)
    assert sorted(copy.name for copy in run.glob("plugin/*/*")) == ["factor.py", "mine.py", "shared.py"]
    write_files(tmp_path / "code", 9)
    with pytest.raises(UserError, match=r"job\.plugin has changed"):
        plan_for(job)
    assert oellm_json("reproduce", run)["identical"]

    (copy,) = run.glob("plugin/*/factor.py")
    copy.write_text("VALUE = 16")
    with pytest.raises(UserError, match=r"Read it, and factor\.py, shared\.py beside it") as refusal:
        find_model(str(run)).plugin()
    assert allocations(run)[0]["plugin"]["sha256"] not in str(refusal.value)
