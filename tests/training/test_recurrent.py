"""A hybrid of Gated DeltaNet and attention in training: splits, compilation, and the choice of kernels."""

import functools
import logging
import os
import sys
from types import SimpleNamespace

import pytest
import torch

from oellm.errors import UserError
from oellm.models.delta_rule import chunked_delta_rule
from oellm.parallel import recurrent_kernels
from tests.support.jobs import losses
from tests.support.ranks import plan_for, train
from tests.training.cases import SHORT, assert_same_training, degrees

HYBRID = {
    **SHORT,
    "model.layer_types": ["linear_attention", "full_attention"],
    "model.attn_mask_type": "block_causal",
    "model.linear_num_key_heads": 2,
    "model.linear_num_value_heads": 6,
    "training.seq_len": 80,
    "optimizer.name": "Muon",
}
FULL = {"activation_checkpoint.mode": "full"}
BY_OPERATION = {"activation_checkpoint.mode": "selective", "activation_checkpoint.selective_ac_option": "op"}
COMPILED = {"compile.enable": True, "compile.backend": "aot_eager", "compile.components": ["model"]}
BF16 = {"training.mixed_precision_param": "bfloat16"}


@pytest.mark.parametrize(
    "split",
    [
        pytest.param({**degrees(shard=2), **FULL}, id="fsdp, checkpointed"),
        pytest.param({**degrees(replicate=2), **BY_OPERATION}, id="replicas, checkpointed by operation"),
        pytest.param(degrees(tensor=2), id="tensor"),
        pytest.param(degrees(pipeline=2), id="pipeline"),
        pytest.param({**COMPILED, **FULL}, id="each block as one graph"),
        pytest.param(
            {**degrees(shard=2), **COMPILED, "compile.backend": "inductor"}, id="inductor", marks=pytest.mark.thorough
        ),
    ],
)
def test_a_hybrid_trains_as_in_one_process(tiny_job, one_process, split):
    job = tiny_job({**HYBRID, **split})
    assert_same_training(train(job, ranks=plan_for(job, ranks=None).ranks), one_process(HYBRID))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model.linear_num_value_heads": 3}, "= 3 must be a multiple of model.linear_num_key_heads = 2"),
        ({"model.linear_num_key_heads": 3, **degrees(tensor=2)}, "must divide model.linear_num_key_heads = 3"),
    ],
)
def test_sizes_that_cannot_work_are_refused(tiny_job, settings, message):
    with pytest.raises(UserError, match=message):
        plan_for(tiny_job({**HYBRID, **settings}), ranks=None)


def test_a_branch_cannot_turn_a_recurrent_layer_into_attention(tiny_job, one_process):
    swapped = {"model.layer_types": ["full_attention", "linear_attention"]}
    with pytest.raises(UserError, match=r"model\.layer_types makes another model"):
        plan_for(tiny_job({**HYBRID, **swapped, "checkpoint.initial_load_path": one_process(HYBRID)}))


def pretend_kernels(fault_on_second_rank=None):
    """A stand-in for fla-core's two passes. tests/models/test_delta_kernels.py runs the real ones."""
    fault = fault_on_second_rank if os.environ["RANK"] == "1" else None

    def forward(q, k, v, g, beta, **options):
        logging.warning("kernels at length %d", q.shape[1])
        return g.clone(), chunked_delta_rule(q, k, v, g, beta)[0].contiguous(), k.new_zeros(*beta.shape, 64)

    def backward(q, k, v, g, beta, do, **options):
        if fault == "raises":
            raise RuntimeError("Triton is too old")
        _, pull_back = torch.func.vjp(lambda *inputs: chunked_delta_rule(*inputs)[0], q, k, v, g, beta)
        of_q, of_k, of_v, of_g, of_beta = (each.contiguous() for each in pull_back(do))
        return of_q, of_k, of_v, of_beta, of_g * (1.1 if fault == "differs" else 1)

    passes = SimpleNamespace(chunk_gated_delta_rule_fwd=forward, chunk_gated_delta_rule_bwd=backward)
    sys.modules["fla.ops.gated_delta_rule.chunk"] = None if fault == "is missing" else passes
    recurrent_kernels._has_kernels = lambda device: True


def logs_of(run):
    return [file.read_text() for file in sorted(run.glob("logs/rank-*.log"))]


def test_kernels_that_agree_are_used_inside_the_compiled_block(tiny_job, one_process):
    run = train(tiny_job({**HYBRID, **BF16, **COMPILED, **FULL}), prepare=pretend_kernels)
    (log,) = logs_of(run)
    assert "uses fla-core's kernels" in log and "kernels at length 80" in log
    assert losses(run) == pytest.approx(losses(one_process(HYBRID)), abs=0.02)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("differs", "fla-core's gradient of the decay differs from the plain form's by 10.0%"),
        ("raises", "fla-core's kernels failed (RuntimeError: Triton is too old)"),
        ("is missing", "fla-core cannot be imported"),
    ],
)
def test_a_fault_on_one_rank_keeps_all_ranks_off_the_kernels(tiny_job, fault, reason):
    job = tiny_job({**HYBRID, **BF16, "training.steps": 1, "checkpoint.enable": False})
    run = train(job, ranks=2, prepare=functools.partial(pretend_kernels, fault))
    first, second = logs_of(run)
    assert f"runs in plain torch, which is slower: on rank 1, {reason}" in first
    assert "kernels at length 208" in first and "kernels at length 80" not in first + second
    assert len(losses(run)) == 1
