"""Each workaround is still needed: without it, TorchTitan fails in the way that it cures."""

import importlib.util
import json
import os
import sys

import pytest
import torch
from torch.distributed.fsdp._fully_shard._fsdp_common import _chunk_with_empty

from oellm.parallel.titan import activation_checkpointing, cpu, key_table, log_filter, many_ranks, meshes
from tests.support.commands import run
from tests.support.ranks import RankError, on_ranks, plan_for, train, work
from tests.training.cases import MOE, degrees


def test_the_committed_key_table_is_torchtitans():
    assert json.loads(key_table.TABLE.read_text()) == dict(key_table.describe_keys()), (
        "run `python -m oellm.parallel.titan.key_table`"
    )


@pytest.mark.skipif(importlib.util.find_spec("triton") is not None, reason="Triton is installed")
def test_torchtitan_needs_triton_and_the_stand_in_does_not_stay():
    assert "No module named 'triton'" in run([sys.executable, "-c", "import torchtitan.train"], code=1).stderr
    assert "torchtitan" in sys.modules and "triton" not in sys.modules


def without_cpu_support():
    cpu.use_cpu = lambda: None


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_torchtitan_assumes_cuda(tiny_job):
    with pytest.raises(RankError, match=r"(?i)cuda|nvidia|nccl"):
        train(tiny_job(), prepare=without_cpu_support)


def without_the_kernels_twin():
    kernels, use_cpu = sys.modules["torchtitan.models.moe.kernels"], cpu.use_cpu
    triton_kernel = kernels.fill_indices_wrapper
    cpu.use_cpu = lambda: (use_cpu(), setattr(kernels, "fill_indices_wrapper", triton_kernel))


def test_torchtitan_feeds_experts_through_triton(tiny_job):
    with pytest.raises(RankError, match="_fill_indices_kernel"):
        train(tiny_job({**MOE, **degrees(expert=2)}), ranks=2, prepare=without_the_kernels_twin)


def without_a_mesh_of_one():
    del meshes.Meshes._mesh_exist


def test_torchtitan_has_no_mesh_for_fsdp_with_one_shard(tiny_job):
    with pytest.raises(RankError, match="Mesh 'fsdp' is not available"):
        train(tiny_job(degrees(tensor=2)), ranks=2, prepare=without_a_mesh_of_one)


def with_profiler_marks():
    activation_checkpointing.ignore_profiler_marks = lambda: None


@pytest.mark.skipif(torch.__version__ < "2.13", reason="this torch does not count the operations")
def test_selective_checkpointing_trips_over_the_experts_hooks(tiny_job):
    job = tiny_job({**MOE, **degrees(expert=2), "activation_checkpoint.selective_ac_option": "op"})
    with pytest.raises(RankError, match="encountered during backward but not found"):
        train(job, ranks=2, prepare=with_profiler_marks)


@pytest.mark.parametrize(("size", "ranks"), [(8, 4), (7, 4), (5, 4), (3, 1024), (9, 1)])
@pytest.mark.parametrize("dim", [0, 1])
def test_fsdp_cuts_a_piece_for_every_rank_and_lazy_pieces_are_the_same(size, ranks, dim):
    tensor = torch.randn(size, size)
    theirs, ours = _chunk_with_empty(tensor, ranks, dim), many_ranks.Pieces(tensor, ranks, dim)
    assert type(theirs) is list and len(theirs) == ranks
    assert all(torch.equal(theirs[rank], ours[rank]) for rank in range(ranks))


def warnings_in_the_log(plan, cured):
    os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "1"  # As torchrun sets it.
    if not cured:
        log_filter.concerns_user = lambda record: True
    work(plan)
    return (plan.run.logs / "rank-0.log").read_text()


@pytest.mark.parametrize("cured", [False, True])
def test_torchtitan_warns_of_a_variable_that_torchrun_set(tiny_job, cured):
    (log,) = on_ranks(1, warnings_in_the_log, plan_for(tiny_job({"training.steps": 1})), cured)
    assert ("TORCH_NCCL_ASYNC_ERROR_HANDLING" in log) == (not cured)


@pytest.mark.parametrize("cured", [False, True])
def test_torchtitan_imports_datasets_for_a_loader_that_we_replace(cured):
    cure = "from oellm.parallel.titan.unused_datasets import leave_loader_out; leave_loader_out(); " * cured
    script = f"import sys; {cure}import oellm.training.loop; print('datasets' in sys.modules)"
    assert run([sys.executable, "-c", script]).stdout.split() == [str(not cured)]
