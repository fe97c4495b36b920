"""Optimizers on given gradients, in a run that moves between all kinds of parallelism at every checkpoint."""

import json
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from oellm.config.job import Job
from oellm.models.description import ModelDescription, ParameterInfo, Role
from oellm.optim import dealing, muon
from oellm.optim.optimizers import Optimizers
from oellm.optim.settings import OptimizerSettings
from oellm.parallel.replicas import Replicas
from oellm.parallel.shards import local, own_region
from oellm.training.checkpoints import model_state
from oellm.weights.dcp_files import DcpFiles
from tests.support.commands import reference
from tests.support.ranks import on_ranks

# Each parameter, and how tensor parallelism splits it. The gain leaves one of three ranks without a shard.
MODEL = {
    "embedding": (ParameterInfo((13, 6), Role.EMBEDDING), Shard(1)),
    "layers.0.columns": (ParameterInfo((12, 7), Role.MATRIX), Shard(0)),
    "layers.0.rows": (ParameterInfo((7, 10), Role.BRANCH_OUTPUT), Shard(1)),
    "layers.0.experts": (ParameterInfo((4, 6, 5), Role.EXPERT), Shard(1)),
    "layers.0.gain": (ParameterInfo((2,), Role.GAIN), Replicate()),
}
MATRICES = [name for name in MODEL if name.endswith(("columns", "rows", "experts"))]
LAYOUTS = [(1, 3, 1), (2, 2, 1), (1, 2, 2), (2, 1, 1), (1, 1, 1)]  # Replicas, shards and tensor parallelism.
STEPS_EACH = 2
STEPS = STEPS_EACH * len(LAYOUTS)
SKIPPED = 4
LR = 0.02
NO_DECAY = {"weight_decay": 0.0}
CASES = {
    "soap": {"name": "pytorch_optimizer.SOAP", "options.precondition_frequency": 3},
    "schedule_free": {"name": "schedulefree.AdamWScheduleFree"},
    "cpr": {"name": "pytorch_cpr.AdamCPR", "options.kappa_init_method": "warm_start", "options.kappa_init_param": 2}
    | NO_DECAY,
    "prodigy": {"name": "pytorch_optimizer.Prodigy", "options.d0": 0.1, "decay_norms": True},
    "two": {"name": "torch.optim.SGD", "matrices.name": "torch.optim.Muon", "matrices.lr": 3 * LR}
    | {"matrices.weight_decay": 0.5, "matrices.options.momentum": 0.8},
    "restless": {"name": "tests.support.optimizers.Restless"} | NO_DECAY,
    "muon": {"name": "Muon"},
    "hyperball": {"constraint": "hyperball", "beta1": 0.0} | NO_DECAY,  # heavyball's has no first moment.
    "bounded": {"name": "torch.optim.SGD", "constraint": "bounded_rows", "row_norm": 0.28} | NO_DECAY,
    "fixed": {"name": "torch.optim.SGD", "constraint": "fixed_rows", "constrain_embeddings": True} | NO_DECAY,
}


def values(name, step):
    """The gradient of a step, and at step 0 the first weights."""
    generator = torch.Generator().manual_seed(100 * step + list(MODEL).index(name))
    return 0.1 * torch.randn(MODEL[name][0].size, generator=generator)


def lr_at(step):
    return LR * (1 - step / 20)


def build_model(layout):
    replicas, shards, tensor = layout
    model = torch.nn.Module()
    model.layers = torch.nn.ModuleDict({"0": torch.nn.Module()})
    mesh = dist.init_device_mesh("cpu", layout, mesh_dim_names=("replicas", "shards", "tp"))
    for name, (_, placement) in MODEL.items():
        weight = values(name, 0)
        if tensor > 1:
            weight = distribute_tensor(weight, mesh["tp"], [placement])
        owner, _, leaf = name.rpartition(".")
        model.get_submodule(owner).register_parameter(leaf, torch.nn.Parameter(weight))
    if shards > 1:
        fully_shard(model, mesh=mesh["replicas", "shards"] if replicas > 1 else mesh["shards"])
    return model


def whole_weights(model):
    return {name: (w.full_tensor() if isinstance(w, DTensor) else w).tolist() for name, w in model.state_dict().items()}


def train_cases(folder, layout, first, last):
    dist.init_process_group("gloo")
    dealing.ROUND_VALUES = 64  # So that there are several rounds.
    replicas = Replicas.connect(stages=1, count=layout[0])
    described = ModelDescription(None, {name: info for name, (info, _) in MODEL.items()}, ())
    orthogonalized = []
    orthogonalize = muon.orthogonalize
    muon.orthogonalize = lambda whole, steps: orthogonalized.append(whole.numel()) or orthogonalize(whole, steps)
    results = {}
    for case, keys in CASES.items():
        job = Job.of(Path("job.toml"), {f"optimizer.{key}": value for key, value in {"lr": LR, **keys}.items()}, {})
        model = build_model(layout)
        optimizers = Optimizers([model], described, OptimizerSettings.of(job), torch.float32, replicas)
        if first > 1:
            files = DcpFiles(folder / f"{case}-{first - 1}")
            files.load(model_state([model]), together=True)
            optimizers.load_state(files)
        for step in range(first, last + 1):
            for name, parameter in optimizers.parameters.items():
                parameter.grad = torch.empty_like(parameter)
                local(parameter.grad).copy_(values(name, step)[own_region(parameter)])
            factor = torch.tensor(torch.nan if step == SKIPPED else 1.0)
            optimizers.step(lr_at(step), factor, torch.tensor(step != SKIPPED))
        with optimizers.averaged():
            results[f"{case} averaged"] = whole_weights(model)
        results[case] = whole_weights(model)
        dcp.save(model_state([model]) | optimizers.saved_state(), checkpoint_id=folder / f"{case}-{last}")
    return results, sum(orthogonalized)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The last weights of the run that moves and of one on a single rank, and Muon's work on each layout's ranks."""
    folder = tmp_path_factory.mktemp("moved")
    work = {}
    for number, layout in enumerate(LAYOUTS):
        ranks = layout[0] * layout[1] * layout[2]
        first = STEPS_EACH * number + 1
        by_rank = on_ranks(ranks, train_cases, folder, layout, first, first + STEPS_EACH - 1)
        assert all(results == by_rank[0][0] for results, _ in by_rank)
        work[layout] = [values for _, values in by_rank]
    ((straight, _),) = on_ranks(1, train_cases, tmp_path_factory.mktemp("straight"), (1, 1, 1), 1, STEPS)
    return by_rank[0][0], straight, work


def by_itself(build, before_step=None, after_step=None):
    """A plain loop. `build` gets the weights by name, with each expert as a matrix, and returns the optimizers."""
    stacks = {name: values(name, 0) for name in MODEL}

    def apart(tensors):
        experts = {f"expert.{number}": each for number, each in enumerate(tensors["layers.0.experts"])}
        return {name: each for name, each in tensors.items() if name != "layers.0.experts"} | experts

    weights = {name: torch.nn.Parameter(each.clone()) for name, each in apart(stacks).items()}
    optimizers = build(weights)
    peaks = [(group, group["lr"]) for optimizer in optimizers for group in optimizer.param_groups]
    for step in (step for step in range(1, STEPS + 1) if step != SKIPPED):
        for name, gradient in apart({name: values(name, step) for name in MODEL}).items():
            weights[name].grad = gradient.clone()
        for group, peak in peaks:
            group["lr"] = lr_at(step) * (peak / LR)
        for action in (before_step, *(lambda _, each=each: each.step() for each in optimizers), after_step):
            with torch.no_grad():
                action and action(weights)

    def result():
        experts = [each.tolist() for name, each in weights.items() if name.startswith("expert.")]
        return {name: weights[name].tolist() if name in weights else experts for name in MODEL}

    return result, optimizers


def select(weights, *words):
    return [weight for name, weight in weights.items() if any(word in name for word in words)]


def decay_groups(weights):
    return [
        {"params": select(weights, "embedding", "columns", "rows", "expert"), "weight_decay": 0.1},
        {"params": select(weights, "gain"), "weight_decay": 0.0},
    ]


@pytest.mark.parametrize("case", ["soap", "schedule_free", "cpr", "prodigy", "two", "restless"])
def test_a_published_optimizer_gives_the_same_bits_on_any_ranks_and_across_checkpoints(trained, case):
    moved, straight, _ = trained
    assert moved[case] == straight[case]
    assert moved[f"{case} averaged"] == straight[f"{case} averaged"]


@pytest.mark.parametrize("case", ["muon", "hyperball", "bounded", "fixed"])
def test_muon_and_the_constraints_differ_by_rounding_alone(trained, case):
    moved, straight, _ = trained
    torch.testing.assert_close(moved[case], straight[case], rtol=0, atol=2e-6)


def test_each_matrix_is_orthogonalized_once_and_replicas_share_that(trained):
    _, _, work = trained
    for layout, by_rank in work.items():
        assert sum(by_rank) == STEPS_EACH * sum(MODEL[name][0].count for name in MATRICES), layout
        assert max(by_rank) <= 1.6 * sum(by_rank) / len(by_rank), layout


def test_soap_is_its_packages(trained):
    from pytorch_optimizer import SOAP

    result, _ = by_itself(lambda weights: [SOAP(decay_groups(weights), LR, (0.9, 0.95), precondition_frequency=3)])
    assert trained[0]["soap"] == result()


def test_schedule_free_adamw_is_its_packages_in_training_and_in_evaluation(trained):
    from schedulefree import AdamWScheduleFree

    def build(weights):
        optimizer = AdamWScheduleFree(decay_groups(weights), LR, (0.9, 0.95))
        optimizer.train()
        return [optimizer]

    result, (optimizer,) = by_itself(build)
    assert trained[0]["schedule_free"] == result()
    optimizer.eval()
    assert trained[0]["schedule_free averaged"] == result() != trained[0]["schedule_free"]


def test_adam_cpr_is_its_packages_and_regularizes_the_matrices(trained):
    from pytorch_cpr import AdamCPR

    def build(weights):
        regularized = {"params": select(weights, "columns", "rows", "expert"), "regularize": True}
        groups = [regularized, {"params": select(weights, "embedding", "gain"), "regularize": False}]
        return [AdamCPR(groups, LR, (0.9, 0.95), kappa_init_method="warm_start", kappa_init_param=2)]

    result, (optimizer,) = by_itself(build)
    assert any(state["lagmul"] > 0 for state in optimizer.state.values())
    assert trained[0]["cpr"] == result()


def test_prodigy_keeps_one_step_size_for_all_tensors(trained):
    from pytorch_optimizer import Prodigy

    result, _ = by_itself(lambda weights: [Prodigy(weights.values(), LR, (0.9, 0.95), d0=0.1, weight_decay=0.1)])
    torch.testing.assert_close(trained[0]["prodigy"], result(), rtol=0, atol=1e-6)


def test_matrices_have_their_own_optimizer_learning_rate_and_decay(trained):
    def build(weights):
        rest = [{"params": select(weights, "embedding"), "weight_decay": 0.1}, {"params": select(weights, "gain")}]
        matrices = select(weights, "columns", "rows", "expert")
        return [torch.optim.SGD(rest, LR), torch.optim.Muon(matrices, 3 * LR, weight_decay=0.5, momentum=0.8)]

    result, _ = by_itself(build)
    assert trained[0]["two"] == result()


@pytest.mark.parametrize(("case", "length"), [("bounded", 0.28), ("fixed", 1.0)])
def test_rows_are_held_as_by_projection_and_renorm(trained, case, length):
    words = ("columns", "rows", "expert", *(["embedding"] if case == "fixed" else []))

    def project(weights):
        for weight in select(weights, *words):
            for row, gradient in zip(weight, weight.grad):
                if case == "fixed" or row.norm() >= length - 1e-6:
                    gradient -= row * gradient.dot(row) / row.dot(row)

    def hold(weights):
        for weight in select(weights, *words):
            weight.copy_(torch.nn.functional.normalize(weight) if case == "fixed" else weight.renorm(2, 0, length))

    result, _ = by_itself(lambda weights: [torch.optim.SGD(weights.values(), LR)], project, hold)
    torch.testing.assert_close(trained[0][case], result(), rtol=0, atol=2e-6)
    norms = torch.tensor(trained[0][case]["layers.0.columns"]).norm(dim=1)
    assert norms.max() == pytest.approx(length, abs=1e-3) and (norms.min() < 0.9 * length) == (case == "bounded")


HEAVYBALL = """
import json, os, sys
os.environ["TORCHDYNAMO_DISABLE"] = "1"
import heavyball, torch
first, steps = json.load(open(sys.argv[1]))
weight = torch.nn.Parameter(torch.tensor(first))
optimizer = heavyball.HyperBallAdamW([weight], betas=(0.9, 0.95))
for lr, gradient in steps:
    optimizer.param_groups[0]["lr"], weight.grad = lr, torch.tensor(gradient)
    optimizer.step()
print(weight.tolist())
"""


def test_hyperball_is_heavyballs(trained, tmp_path):
    name = "layers.0.rows"
    steps = [(lr_at(step), values(name, step).tolist()) for step in range(1, STEPS + 1) if step != SKIPPED]
    file = tmp_path / "weights.json"
    file.write_text(json.dumps([values(name, 0).tolist(), steps]))
    torch.testing.assert_close(trained[0]["hyperball"][name], reference(HEAVYBALL, file), rtol=0, atol=2e-6)
