import pytest
import tomli

from oellm.diagnostics.tune.search import MICRO_BATCH, Result, Search
from oellm.planning import graphs
from oellm.planning.choices import Machine, choose
from oellm.planning.degrees import REPLICATE
from oellm.planning.estimate import CUDA_GRAPHS, MODE, REDUCE_ONCE, RESHARD
from tests.support.commands import oellm, oellm_json, refusal
from tests.support.jobs import metrics
from tests.support.ranks import plan_for, train
from tests.training.cases import degrees

# Three sequences are refused by the allocator, and with more the process is killed, as the kernel would.
HUNGRY = """
import os, torch
def build_model(model, job):
    def swell(module, arguments):
        sequences = len(arguments[0])
        if sequences > 2:
            torch.empty(1 << 55) if sequences == 3 else os.kill(os.getpid(), 9)
    model.register_forward_pre_hook(swell)
    return model
"""


def search(job, measure, ranks=1, nodes=1, room=None, graph_holds=True):
    plan = choose(plan_for(job, ranks=ranks), Machine(nodes))
    found = Search(
        plan,
        nodes,
        room,
        lambda settings: Result(settings, measure(settings), None, graph_holds and settings[CUDA_GRAPHS]),
    )
    found.run()
    tried = [result.settings for result in found.results]
    assert all(tried.count(settings) == 1 for settings in tried)
    return found.best() and found.best().settings, tried


def test_activation_checkpointing_is_tried_only_for_batches_that_do_not_fit_without(tiny_job):
    most = {"none": 3, "selective": 6, "full": 6}
    best, tried = search(tiny_job(), lambda s: 100 + s[MICRO_BATCH] if s[MICRO_BATCH] <= most[s[MODE]] else None)
    assert (best[MICRO_BATCH], best[MODE]) == (6, "selective")
    assert {(s[MODE], s[MICRO_BATCH]) for s in tried if s[MODE] != "none"} == {
        ("selective", 12),
        ("selective", 6),
        ("selective", 4),
        ("full", 12),
    }


def test_sharding_is_tried_within_nodes_across_them_and_not_at_all(tiny_job):
    job = tiny_job({"training.global_batch_size": 16})
    best, tried = search(job, lambda s: 10 + s[MICRO_BATCH] + (s[REPLICATE] == 4) * 5, ranks=4, nodes=2)
    assert (best[MICRO_BATCH], best[REPLICATE]) == (4, 4)
    assert {s[REPLICATE] for s in tried} == {1, 2, 4} and all(16 % (4 * s[MICRO_BATCH]) == 0 for s in tried)


def test_if_nothing_fits_the_thriftiest_sharding_is_tried(tiny_job):
    best, _ = search(tiny_job(), lambda s: None if s[REDUCE_ONCE] else 1.0, ranks=2)
    assert (best[RESHARD], best[REDUCE_ONCE]) == ("always", False)


@pytest.mark.parametrize("graph_holds", [True, False])
def test_a_graph_is_tried_without_fsdp_and_recommended_if_it_was_used(tiny_job, monkeypatch, graph_holds):
    def speed(settings):
        if settings[CUDA_GRAPHS]:
            return 100 if settings[MICRO_BATCH] < 6 else None
        return settings[MICRO_BATCH] + (settings[REPLICATE] == 1)

    monkeypatch.setattr(graphs, "DEVICES", ("cpu",))
    best, tried = search(tiny_job(), speed, ranks=2, graph_holds=graph_holds)
    assert [(s[MICRO_BATCH], s[REPLICATE]) for s in tried if s[CUDA_GRAPHS]] == [(6, 2), (3, 2)]
    assert best[CUDA_GRAPHS] == graph_holds


def test_what_is_refused_or_hopeless_is_not_launched(tiny_job):
    _, tried = search(tiny_job(degrees(pipeline=2)), lambda s: None, ranks=2)
    assert min(s[MICRO_BATCH] for s in tried) == 2  # 1F1B needs a sequence for each stage.
    assert search(tiny_job(), lambda s: 1.0, room=0.001) == (None, [])


def test_tune_survives_running_out_of_memory_and_leaves_the_run_alone(tiny_job, tmp_path):
    (plugin := tmp_path / "hungry.py").write_text(HUNGRY)
    job = tiny_job({"job.plugin": plugin, "training.global_batch_size": 6, "training.local_batch_size": 3})
    result = oellm_json("tune", job, "--lr_scheduler.warm_steps=50", "--training.steps=100")
    outcomes = {(t["settings"][MICRO_BATCH], bool(t["tokens_per_second"])) for t in result["trials"]}
    assert outcomes == {(6, False), (3, False), (2, True), (1, True)}
    assert result["tokens_per_second"] == max(t["tokens_per_second"] or 0 for t in result["trials"])
    assert result["tokens_per_second_as_written"] is None and result["complete"]
    assert result["best"]["training.global_batch_size"] == 6 and not (tmp_path / "run").exists()


def test_tune_prints_keys_that_a_job_takes_and_ends_in_time(tiny_job):
    printed = oellm("tune", tiny_job({"training.global_batch_size": None}), "--minutes=0")
    assert "cut short" in printed.stderr and "1.00 times the job's own" in printed.stdout
    keys = {
        f"{table}.{key}": value for table, keys in tomli.loads(printed.stdout).items() for key, value in keys.items()
    }
    assert metrics(train(tiny_job(keys)))[0]["tokens"] == 2 * 32


@pytest.mark.parametrize(("flag", "message"), [("--training.seq_len=0", "at least 1"), ("--steps=2", "--steps")])
def test_a_mistake_is_named_before_any_trial(tiny_job, flag, message):
    assert message in refusal("tune", tiny_job(), flag)
