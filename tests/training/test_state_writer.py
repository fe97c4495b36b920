"""What `StateWriter` writes is read back by torch's own reader, which knows nothing of it."""

import importlib.util
import sys

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from oellm.config.schema import FLOAT8
from oellm.errors import RunError
from oellm.training import state_writer
from oellm.weights.dcp_files import DcpFiles
from tests.support.commands import REFERENCES, oellm
from tests.support.ranks import on_ranks, train
from tests.training.cases import SHORT, degrees

SAVES = 5
PLACEMENTS = {"hsdp": [Replicate(), Shard(0)], "twice": [Shard(0), Shard(0)], "columns": [Shard(0), Shard(1)]}
needs_torchao = pytest.mark.skipif(
    not (importlib.util.find_spec("torchao") or (REFERENCES / "torchao").is_dir()), reason="torchao is missing"
)


def whole_state(save):
    """Save 1 is shaped as save 0. Then a text grows, one rank gets a new key, and that key goes as a shape changes."""
    generator = torch.Generator().manual_seed(save)
    state = {
        f"{name}{rows}": torch.randn(rows, 5 if save < 4 else 3, generator=generator)
        for name in PLACEMENTS
        for rows in (1, 7, 8)
    }
    state |= {"step": torch.tensor(save), "empty": torch.zeros(0, 2), "nested": {"list": [torch.ones(2) * save]}}
    state["text"] = str(save) * (1 if save < 2 else 1000)
    if save == 3:
        state["of rank 3"] = torch.arange(4, dtype=torch.bfloat16)
    return state


def save_changing_state(folder):
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (2, 2))
    writer = state_writer.StateWriter(dist.new_group(backend="gloo"), in_background=False)
    plans = []
    for save in range(SAVES):
        state = whole_state(save)
        for name, value in state.items():
            if name[:-1] in PLACEMENTS:
                state[name] = distribute_tensor(value, mesh, PLACEMENTS[name[:-1]], src_data_rank=None)
        if dist.get_rank() != 3:
            state.pop("of rank 3", None)
        writer.write(state, folder / str(save))
        plans.append(writer._plan)
    with pytest.raises(RunError, match="disagree on the shape of unlike"):
        writer.write({"unlike": torch.zeros(1 + dist.get_rank())}, folder / "unlike")
    with pytest.raises(RunError, match="Not a directory"):  # Only one rank fails, and all hear of it.
        writer.write(state, folder / ("0/.metadata/below" if dist.get_rank() == 2 else "fails"))
    return [plans.index(plan) for plan in plans]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_state_that_changes_between_saves_is_saved_and_only_then_planned_again(tmp_path):
    assert on_ranks(4, save_changing_state, tmp_path)[0] == [0, 0, 0, 3, 4]
    for save in range(SAVES):
        dcp_to_torch_save(tmp_path / str(save), tmp_path / "whole.pt")
        found, expected = torch.load(tmp_path / "whole.pt"), whole_state(save)
        assert found.pop("text") == expected.pop("text")
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
    places = dcp.FileSystemReader(tmp_path / "0").read_metadata().storage_data
    assert len({place.relative_path for key, place in places.items() if key.fqn.startswith("hsdp")}) == 4


def with_torchao():
    sys.path.append(str(REFERENCES))


def with_torchao_and_storing_its_wrappers():
    """As the first releases did."""
    with_torchao()
    state_writer.without_float8_wrapper = lambda value: value


@needs_torchao
def test_a_run_that_gathers_weights_in_float8_is_exported_without_torchao(tiny_job, tmp_path):
    float8 = {"model.converters": [FLOAT8], f"{FLOAT8}.emulate": True, f"{FLOAT8}.enable_fsdp_float8_all_gather": True}
    job = tiny_job({**SHORT, **degrees(shard=2), **float8, "checkpoint.keep_latest_k": 0})
    run = train(job, "--training.steps=2", ranks=2, prepare=with_torchao_and_storing_its_wrappers)
    earlier = run / "checkpoint/step-2"
    assert b"torchao" in (earlier / "__0_0.distcp").read_bytes()
    oellm("export", run, "--output", tmp_path / "model", "--dtype=float32")
    exported = load_file(tmp_path / "model/model.safetensors")["model.layers.0.mlp.down_proj.weight"]
    assert torch.equal(exported, on_ranks(1, read_with_torchao, earlier, exported.shape)[0])

    train(job, ranks=2, prepare=with_torchao)  # It resumes from the wrappers.
    later = run / "checkpoint/step-4"
    assert not any(b"torchao" in file.read_bytes() for file in later.glob("*.distcp"))
    state = {"layers.0.feed_forward.w2.weight": torch.zeros_like(exported)}
    DcpFiles(later).load(state, together=False)
    assert 0 < (state["layers.0.feed_forward.w2.weight"] - exported).norm() < exported.norm()


def read_with_torchao(folder, shape):
    with_torchao()
    importlib.import_module("torchao.float8")
    state = {"layers.0.feed_forward.w2.weight": torch.zeros(shape)}
    dcp.load(state, checkpoint_id=folder, no_dist=True)
    return state["layers.0.feed_forward.w2.weight"]
