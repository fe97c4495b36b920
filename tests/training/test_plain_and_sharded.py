"""The optimizers compute the same on plain tensors as on FSDP's shards, and a checkpoint moves between the two."""

from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from oellm.config.job import Job
from oellm.data.loading.mixing import Cursor
from oellm.models.description import ModelDescription, ParameterInfo
from oellm.models.parameters import roles
from oellm.optim.optimizers import Optimizers
from oellm.optim.settings import OptimizerSettings
from oellm.parallel.replicas import Replicas
from oellm.run.checkpoint_folder import Progress
from oellm.run.folder import RunFolder
from oellm.training.checkpoints import Checkpoints, CheckpointSettings, RunFacts, model_state
from oellm.training.statistics import ParameterStatistics, StatisticsSettings
from oellm.weights.dcp_files import DcpFiles
from tests.support.ranks import on_ranks
from tests.training.test_optimizer_state import REMEMBERS_EVERYWHERE

NAMES = ("AdamW", "Muon", "plugin")


def build(name):
    torch.manual_seed(0)
    model = torch.nn.ModuleDict({"layers": torch.nn.Sequential(torch.nn.Linear(6, 7), torch.nn.Linear(7, 4))})
    described = {name: ParameterInfo(model.get_parameter(name).shape, role) for name, role in roles(model).items()}
    if dist.get_world_size() > 1:
        fully_shard(model["layers"], mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
    source = {}
    exec(REMEMBERS_EVERYWHERE, source)
    plugin = SimpleNamespace(build=lambda groups: [source["build_optimizer"](groups, {"plugin.by_rank": False})])
    settings = OptimizerSettings.of(Job.of(Path("job.toml"), {"optimizer.name": name, "optimizer.lr": 0.01}, {}))
    replicas = Replicas.connect(stages=1, count=1)
    return model, Optimizers([model], ModelDescription(None, described, ()), settings, torch.float32, replicas, plugin)


def train_two_steps(folder, first_step):
    """For each optimizer: the gradient's squared norm, the statistics and the weights after them."""
    dist.init_process_group("gloo")
    results = {}
    for name in NAMES:
        model, optimizers = build(name)
        run = RunFolder(folder / name)
        if first_step > 1:
            files = DcpFiles(run.checkpoints / f"step-{first_step - 1}")
            files.load(model_state([model]), together=True)
            optimizers.load_state(files)
        for step in (first_step, first_step + 1):
            for parameter in optimizers.parameters.values():
                parameter.grad = None
            inputs = torch.randn(5, 6, generator=torch.Generator().manual_seed(step))
            model["layers"](inputs).square().sum().backward()
            squared_norm = optimizers.squared_norm_share(dist.get_world_size())
            dist.all_reduce(squared_norm)
            optimizers.step(0.01, torch.tensor(0.5), torch.tensor(True))

        run.path.mkdir(parents=True, exist_ok=True)
        run.metrics.touch()
        facts = RunFacts({"checkpoint.extra_steps": [], "training.steps": 6}, {}, {}, None)
        settings = CheckpointSettings(True, 2, None, [], 0, "async")
        checkpoints = Checkpoints(settings, run, facts, [model], optimizers, timedelta(minutes=2))
        checkpoints.save(Progress(Cursor(step)), is_timed=False)
        checkpoints.wait()
        statistics = ParameterStatistics(StatisticsSettings(True, 1, True, True, True, [], []), optimizers, False)
        weights = [w.full_tensor() if isinstance(w, DTensor) else w for w in model.state_dict().values()]
        results[name] = [squared_norm.item(), statistics.gather(), [weight.tolist() for weight in weights]]
    return results


def test_a_run_moves_from_plain_tensors_to_shards_and_back(tmp_path):
    for first_step in (1, 3, 5):
        (plain,) = on_ranks(1, train_two_steps, tmp_path / "plain", first_step)
        moved = on_ranks(2 if first_step == 3 else 1, train_two_steps, tmp_path / "moved", first_step)[0]
        torch.testing.assert_close(moved, plain, rtol=1e-3, atol=1e-4)
