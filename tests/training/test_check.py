import json

import pytest

from oellm.errors import UserError
from oellm.training.worker import memory_advice
from tests.cluster.in_process import in_process
from tests.support.commands import oellm, oellm_json, refusal
from tests.support.ranks import plan_for


def test_check_describes_the_job_and_writes_no_run(tiny_job, tmp_path):
    facts = oellm_json("check", tiny_job(), "--nproc", 2, "--optimizer.lr=0.5")
    assert (facts["ranks"], facts["tokens"], facts["config"]["optimizer"]["lr"]) == (2, 6 * 12 * 32, 0.5)
    assert "2 rank(s) x 3 micro-batch(es) x 2 sequences" in oellm("check", tiny_job(), "--nproc", 2).stdout
    assert not (tmp_path / "run").exists()


def test_check_prints_the_split_that_will_run(tiny_job):
    words = ["check", tiny_job({"training.global_batch_size": None}), "--cluster=juwels", "--nodes=8"]
    assert "32: replicas 32\n" in in_process(*words).stdout
    assert json.loads(in_process(*words, "--json").stdout)["degrees"]["copies"] == 32
    words += ["--model.dim=4096", "--model.hidden_dim=131072"]  # It fits on a node, and on no single GPU.
    assert "32: replicas 8, shards 4\n" in in_process(*words).stdout


def test_the_advice_on_memory_keeps_an_unset_global_batch(tiny_job):
    plan = plan_for(tiny_job({"training.global_batch_size": None, "training.local_batch_size": 8}), ranks=2)
    assert "training.global_batch_size = 16" in memory_advice(plan)


def test_a_mistake_is_one_line_that_names_the_file_and_the_key(tiny_job):
    job = tiny_job({"training.stpes": 3})
    expected = f"error: {job}: unknown key training.stpes. Did you mean training.steps?\n"
    assert refusal("check", job) == expected


@pytest.mark.parametrize(
    ("settings", "ranks", "message"),
    [
        ({"training.steps": "many"}, 1, 'training.steps must be a whole number, not "many"'),
        ({"optimizer.steps": 3}, 1, "Did you mean training.steps"),
        ({"data.chunks_dir": "/no/such/tokens"}, 1, "data.chunks_dir cannot be read.*/no/such/tokens"),
        ({"model.tokenizer_path": "/no/such/tokenizer"}, 1, "model.tokenizer_path cannot be read"),
        ({"model.tokenizer_path": None}, 1, "model.tokenizer_path is not set"),
        ({"model.vocab_size": 200}, 1, "vocabulary of 200, but .* holds the token id 256"),
        ({}, 4, "global_batch_size = 12 does not divide.*multiple of 8"),
        ({"model.flavor": "126M"}, 1, "Did you mean 125M"),
        ({"model.n_kv_heads": 3}, 1, "must be a multiple of model.n_kv_heads"),
        ({"model.head_dim": 7}, 1, "must be even"),
        ({"parallelism.data_parallel_replicate_degree": 2}, 3, r"3 rank\(s\)"),
        ({"job.dump_folder": "/dev/null/run"}, 1, "/dev/null is not a folder"),
        ({"compile.components": ["all"]}, 1, "may hold model and loss"),
        ({"activation_checkpoint.selective_ac_option": "0"}, 1, 'must be "op" or a count'),
    ],
)
def test_mistakes_are_refused_before_any_work(tiny_job, settings, ranks, message):
    with pytest.raises(UserError, match=message):
        plan_for(tiny_job(settings), ranks=ranks)


def test_a_folder_with_other_files_of_our_names_is_left_alone(tiny_job, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/config.toml").write_text("mine")
    with pytest.raises(UserError, match="no oellm run wrote it"):
        plan_for(tiny_job())
