"""However a job is split, it has the losses and the gradient norms of one process."""

import pytest

from tests.support.jobs import metrics
from tests.support.ranks import plan_for, train
from tests.training.cases import GPT_PLUS, MOE, UNEVEN, degrees

SHORT = {**UNEVEN, "training.steps": 4, "training.global_batch_size": 8}
MODELS = {
    "qwen3": {},
    "tied": {"model.enable_weight_tying": True, "model.attn_mask_type": "block_causal", "training.z_loss": 0.01},
    "gpt_plus": {**GPT_PLUS, "optimizer.name": "Muon"},
    "moe": {**MOE, "optimizer.name": "Muon"},
    "biased_moe": {"model.moe_enabled": True, "model.moe_inter_dim": 16, "model.moe_bias_rate": 0.01},
}
SPLITS = {
    "fsdp": degrees(shard=2),
    "ddp": degrees(replicate=2),
    "hsdp": degrees(replicate=2, shard=2),
    "tp": degrees(tensor=2),
    "pp": degrees(pipeline=2),
    "ep": degrees(shard=2, expert=2),
    "fsdp+tp": degrees(shard=2, tensor=2),
    "fsdp+pp": degrees(shard=2, pipeline=2),
    "tp+pp": degrees(tensor=2, pipeline=2),
    "tp+ep": degrees(tensor=2, expert=2),
    "fsdp+ep": degrees(shard=4, expert=2),
    "pp+ep": degrees(shard=2, pipeline=2, expert=2),
    "hsdp+ep": degrees(replicate=2, shard=2, expert=2),
}
QUICK = {
    "qwen3": "fsdp",
    "tied": "fsdp ddp tp fsdp+tp",
    "gpt_plus": "hsdp tp pp fsdp+tp",
    "moe": "fsdp tp pp ep tp+ep fsdp+ep",
    "biased_moe": "tp pp+ep",
}


def matrix():
    for model, settings in MODELS.items():
        for split in SPLITS:
            if ("ep" in split and "moe" not in model) or ("pp" in split and "model.enable_weight_tying" in settings):
                continue
            yield pytest.param(model, split, marks=() if split in QUICK[model].split() else pytest.mark.thorough)


def assert_same_training(run, expected, tolerance=1e-4):
    for key in metrics(expected)[0].keys() - {"tokens_per_second", "memory_gib"}:
        assert [line[key] for line in metrics(run)] == pytest.approx(
            [line[key] for line in metrics(expected)], abs=tolerance, rel=0
        ), key


@pytest.mark.parametrize(("model", "split"), list(matrix()))
def test_each_parallelism_trains_as_one_process_does(tiny_job, one_process, model, split):
    settings = {**SHORT, **MODELS[model]}
    job = tiny_job({**settings, **SPLITS[split]})
    assert_same_training(train(job, ranks=plan_for(job, ranks=None).ranks), one_process(settings))
