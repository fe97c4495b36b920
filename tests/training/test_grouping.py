"""Compiling several blocks as one: who gets it, and that it trains as single blocks do."""

import pytest

from oellm.planning.choices import Machine, choose
from oellm.planning.grouping import GROUP_BLOCKS, blocks_at_once, check_grouping
from tests.support.jobs import losses
from tests.support.ranks import on_ranks, plan_for, train, work
from tests.training.cases import MOE, SHORT, degrees

COMPILED = {**SHORT, "compile.enable": True, "compile.backend": "eager", "compile.components": ["model"]}


@pytest.mark.parametrize(
    ("settings", "size", "obstacle"),
    [
        ({"model.n_layers": 28}, 4, None),
        ({"model.n_layers": 18}, 6, None),
        ({GROUP_BLOCKS: False}, 1, None),
        ({"training.seq_len": 1024}, 1, None),
        ({"training.seq_len": 1024, GROUP_BLOCKS: True}, 2, None),
        ({"model.n_layers": 7, GROUP_BLOCKS: True}, 1, "7 layers"),
        ({**MOE, GROUP_BLOCKS: True}, 1, "alike"),
        ({**degrees(shard=2), GROUP_BLOCKS: True}, 1, "FSDP"),
    ],
)
def test_small_equal_blocks_are_grouped(tiny_job, settings, size, obstacle):
    plan = choose(plan_for(tiny_job({**COMPILED, **settings}), ranks=2), Machine())
    assert blocks_at_once(plan) == size
    assert [obstacle in warning for warning in check_grouping(plan)] == ([True] if obstacle else [])


def test_a_run_that_began_without_groups_gets_none(tiny_job):
    train(tiny_job(SHORT), "--training.steps=1")
    assert blocks_at_once(choose(plan_for(tiny_job(COMPILED)), Machine())) == 1


def attentions_in_each_graph(plan):
    import torch

    counts = []
    compile_with = torch.compile

    def count(graph, inputs):
        counts.append(sum("scaled_dot_product" in str(node.target) for node in graph.graph.nodes))
        return graph

    torch.compile = lambda function, **options: compile_with(function, **{**options, "backend": count})
    work(plan)
    return counts


def test_groups_share_one_graph_and_have_the_losses_of_single_blocks(tiny_job, one_process):
    settings = {**SHORT, "model.n_layers": 8, "model.attn_mask_type": "block_causal"}
    plan = plan_for(tiny_job({**COMPILED, **settings}))
    assert on_ranks(1, attentions_in_each_graph, plan) == [[4]]
    assert losses(plan.run.path) == losses(one_process(settings))
