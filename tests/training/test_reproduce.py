import json
import shutil

import pytest
import torch

from oellm.diagnostics.reproduce import reproduce
from oellm.errors import UserError
from oellm.run.folder import RunFolder
from tests.support.commands import oellm, oellm_json
from tests.support.ranks import train
from tests.training.cases import allocations, fingerprint
from tests.training.test_plugin import EXAMPLE


def test_an_allocation_records_what_made_it(one_process, tokens):
    (entry,) = allocations(one_process())
    assert entry["packages"]["torchtitan"] == "0.2.1" and entry["torch"].startswith(torch.__version__.split("+")[0])
    assert (entry["hardware"]["device"], entry["hardware"]["ranks"], entry["image"]) == ("CPU", 1, None)
    assert (entry["settings"]["data.chunks_dir"], entry["settings"]["model.vocab_size"]) == ([str(tokens)], 257)
    assert entry["code"]["commit"]
    digests = {entry["code"]["sha256"], entry["tokenizer"]["digest"], entry["data"]["train"]["digest"]}
    assert [len(digest) for digest in digests] == [64] * 3


def test_a_replay_follows_the_changes_of_a_run_and_needs_only_its_folder_and_data(tiny_job, tmp_path, byte_tokenizer):
    own = {
        "job.plugin": shutil.copyfile(EXAMPLE, tmp_path / "mine.py"),
        "model.tokenizer_path": shutil.copytree(byte_tokenizer, tmp_path / "tokenizer"),
    }
    job = tiny_job({**own, "optimizer.name": "plugin", "lr_scheduler.main_decay_type": "linear"})
    train(job, "--training.steps=3")
    run = train(job, "--training.steps=9", "--training.global_batch_size=4", "--lr_scheduler.main_decay_ratio=0.5")
    own["job.plugin"].unlink()
    shutil.rmtree(own["model.tokenizer_path"])
    before = fingerprint(run)
    report = oellm_json("reproduce", run, "--steps=7")
    assert (report["identical"], report["first_step"], report["last_step"], report["changed"]) == (True, 1, 7, {})
    assert fingerprint(run) == before


def test_a_replay_names_the_first_step_that_differs_and_what_changed(one_process, tmp_path):
    run = shutil.copytree(one_process({"checkpoint.interval": 2}), tmp_path / "run")
    record = json.loads((run / "provenance.json").read_text())
    record["allocations"][0]["packages"]["numpy"] = "0.1"
    (run / "provenance.json").write_text(json.dumps(record))
    report = oellm("reproduce", run, "--from-step=2", "--optimizer.beta2=0.5", code=1).stdout
    assert report.startswith("Step 4 is the first that differs")
    assert "optimizer.beta2: 0.95 then, 0.5 now" in report and 'packages.numpy: "0.1" then' in report


def test_what_cannot_be_replayed_is_refused(one_process, tmp_path):
    run = one_process({"checkpoint.interval": 2})
    for folder, step, message in (
        (tmp_path, None, "holds no trained steps"),
        (run, 3, "no checkpoint of step 3. It has: 2, 4, 6"),
        (run, 6, "none follows step 6"),
    ):
        with pytest.raises(UserError, match=message):
            reproduce(RunFolder(folder), step, 5, None, None, [])
