"""Jobs that name an optimizer by its dotted name: what is checked, and what a run trains, scores and stores."""

import importlib.util
import json

import pytest
import torch

from oellm.config.load import load_job
from oellm.data.loading.loader import Loader
from oellm.errors import UserError
from oellm.models.decoder import Decoder
from oellm.planning.estimate import GIB, estimate_memory
from oellm.weights.read import Weights
from oellm.weights.stored import find_model
from tests.support.commands import refusal
from tests.support.jobs import losses, metrics
from tests.support.ranks import plan_for, train
from tests.training.cases import degrees, final_state

SOAP = "pytorch_optimizer.SOAP"
SCHEDULE_FREE = "schedulefree.AdamWScheduleFree"
OURS = "tests.support.optimizers"


def flags(name, *others):
    return [f"--optimizer.name={name}", *(f"--optimizer.{flag}" for flag in others)]


def plain_loop(plan, build):
    """The job's training without oellm's step. Returns the losses, the model and the optimizer."""
    model = Decoder(plan.shape, 32)
    model.init_weights(seed=42)
    groups = [
        {"params": [weight for weight in model.parameters() if weight.ndim > 1], "weight_decay": 0.1},
        {"params": [weight for weight in model.parameters() if weight.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = build(groups)
    getattr(optimizer, "train", bool)()
    found = []
    for step, batch in zip(range(1, plan.job["training.steps"] + 1), Loader(plan.dataset, plan.timeline())):
        logits = model(torch.tensor(batch.inputs).long()).logits
        loss = torch.nn.functional.cross_entropy(logits.mT, torch.tensor(batch.labels).long())
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), plan.job["training.max_norm"])
        for group in optimizer.param_groups:
            group["lr"] = plan.learning_rates.at_step(step)
        optimizer.step()
        found.append(loss.item())
    return found, model, optimizer


def test_soap_trains_as_its_package_does_and_resumes_on_more_ranks(tiny_job):
    from pytorch_optimizer import SOAP as Soap

    # Only statistics of full rank have eigenvectors that rounding leaves alone. Here wk and wv have such.
    options = {"precondition_frequency": 2, "max_precondition_dim": 16}
    job = tiny_job({"optimizer.name": SOAP, "optimizer.options": options})
    expected, _, _ = plain_loop(plan_for(job), lambda groups: Soap(groups, **options))
    train(job, "--training.steps=3", ranks=2)
    run = train(job, "--parameter_logging.enabled=true", "--parameter_logging.log_interval=6", ranks=3)
    assert losses(run) == pytest.approx(expected, abs=2e-5)
    with pytest.raises(UserError, match="precondition_frequency is 3, but the optimizer's state was made with 2"):
        plan_for(job, "--training.steps=8", "--optimizer.options.precondition_frequency=3")


def test_a_schedule_free_run_is_scored_and_stored_at_its_average(tiny_job, tokens):
    from schedulefree import AdamWScheduleFree

    settings = {"optimizer.name": SCHEDULE_FREE, "optimizer.lr": 0.01, "model.enable_weight_tying": True}
    settings |= {
        "validation.enable": True,
        "validation.data_source": "split",
        "validation.split_samples": 8,
        "validation.freq": 2,
    }
    job = tiny_job(settings)
    expected, model, optimizer = plain_loop(plan_for(job), AdamWScheduleFree)
    train(job, "--training.steps=3", ranks=2)
    run = train(job)
    assert losses(run) == pytest.approx(expected, abs=1e-4)

    stored = Weights(find_model(str(run)))
    assert (stored.read("output.weight") - model.output.weight).abs().max() > 1e-3
    optimizer.eval()
    for name, average in model.state_dict().items():
        torch.testing.assert_close(stored.read(name), average, rtol=0, atol=2e-4)

    # A branch of the weights that learns nothing is scored on what the checkpoint has in their places.
    frozen = {"optimizer.name": "AdamW", "optimizer.lr": 1e-30, "training.steps": 1}
    frozen |= {"checkpoint.initial_load_path": run, "checkpoint.initial_load_model_only": True}
    scores = [metrics(each)[-1]["validation"] for each in (run, train(tiny_job(settings | frozen, "branch")))]
    assert scores[0] == scores[1]


@pytest.mark.thorough
@pytest.mark.parametrize("split", [{"pipeline": 2, "replicate": 2}, {"tensor": 2, "shard": 2}, {"expert": 2}])
def test_two_optimizers_and_a_constraint_train_alike_on_any_split(tiny_job, split):
    from tests.training.cases import MOE

    settings = {**MOE, "model.moe_aux_loss_coeff": 0.0, "model.enable_weight_tying": False}
    settings |= {"optimizer.name": f"{OURS}.Restless", "optimizer.matrices": {"name": "Muon", "lr": 0.01}}
    settings |= {"optimizer.constraint": "hyperball", "training.global_batch_size": 8}
    alone = train(tiny_job(settings, "alone"))
    run = train(tiny_job(settings | degrees(**split)), ranks=4)
    assert losses(run) == pytest.approx(losses(alone), abs=1e-4)
    assert final_state(run).keys() == final_state(alone).keys()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (flags("pytorch_optimizer.SAOP"), "is no torch.optim.Optimizer of pytorch_optimizer. Did you mean SOAP"),
        (flags("pytorch_optimiser.SOAP"), "needs the module pytorch_optimiser, which is not installed"),
        (flags("torch.nn.Linear"), "is no torch.optim.Optimizer"),
        (flags("SOAP"), "or a dotted name"),
        (flags("torch.optim.SGD", "options.momentun=0.9"), "momentun is no argument .* Did you mean momentum"),
        (flags(SOAP, "options.precondition_frequncy=5"), "changes nothing .* Did you mean precondition_frequency"),
        (flags(SOAP, "options.precondition_frequency=-1"), "cannot be built with these settings"),
        (flags(SOAP, "options.lr=0.1"), "use optimizer.lr"),
        (flags(SOAP, "options.betas=0.9,0.9", "beta2=0.8"), "beta2 is overridden by optimizer.options.betas"),
        (flags("AdamW", "options.amsgrad"), "needs a dotted optimizer.name"),
        (flags("torch.optim.SGD", "eps=1e-6"), "eps does not reach torch.optim.SGD"),
        (flags("pytorch_cpr.AdamCPR", "weight_decay=0.1"), "has no argument weight_decay"),
        (flags("torch.optim.LBFGS"), "needs a closure"),
        (flags("torch.optim.Muon"), "only supports 2D"),
        (flags(f"{OURS}.Forgetful"), "continues differently after resuming"),
        (flags(f"{OURS}.Unscheduled"), "the schedule would have no effect"),
        (flags(SCHEDULE_FREE, "constraint=hyperball"), "Remove optimizer.constraint"),
        (flags("Muon", "matrices.name=AdamW"), "takes the matrices"),
        (flags("AdamW", "row_norm=2"), "has no effect without a constraint on rows"),
    ],
)
def test_a_mistake_is_refused_before_the_run(tiny_job, arguments, message):
    with pytest.raises(UserError, match=message):
        plan_for(tiny_job(), *arguments)


def test_check_exits_with_2_for_a_misspelt_option(tiny_job):
    job = tiny_job({"optimizer.matrices": {"name": SOAP, "options": {"shampo_beta": 0.9}}})
    assert "optimizer.matrices.options.shampo_beta is not among" in refusal("check", job)


def test_an_option_that_only_kwargs_take_counts_if_it_has_an_effect(tiny_job):
    assert plan_for(tiny_job(), *flags(f"{OURS}.Plain", "options.boost=2")).job["optimizer.options.boost"] == 2


@pytest.mark.parametrize("name", ["NorMuon", "AdaShift", "Kron"])  # It needs a mark; it starts late; it is random.
def test_other_kinds_of_optimizer_pass_and_are_split(tiny_job, name):
    plan = plan_for(tiny_job(), f"--optimizer.matrices.name=pytorch_optimizer.{name}", ranks=2)
    assert not [warning for warning in plan.warnings if "optimizer" in warning.partition(": ")[2]]


def test_an_optimizer_that_couples_tensors_is_named_and_never_pipelined(tiny_job):
    job = tiny_job({"model.enable_weight_tying": False})
    assert "couples its tensors" in " ".join(plan_for(job, *flags("pytorch_optimizer.DAdaptAdam"), ranks=2).warnings)
    assert "couples" not in " ".join(plan_for(job, *flags(f"{OURS}.Plain"), ranks=2).warnings)
    with pytest.raises(UserError, match="cannot be split into pipeline stages"):
        plan_for(job, *flags("pytorch_optimizer.Prodigy"), "--parallelism.pipeline_parallel_degree=2", ranks=2)


def test_open_keys_take_the_packages_defaults_and_the_job_reads_back(tiny_job, tmp_path):
    arguments = flags(SOAP, "beta2=0.99", "options.shampoo_beta=None", "matrices.name=pytorch_cpr.AdamCPR")
    job = plan_for(tiny_job(), *arguments, "--optimizer.matrices.options.betas=0.8,0.9").job
    assert [job[f"optimizer.{key}"] for key in ("beta1", "beta2", "weight_decay")] == [0.95, 0.99, 0.1]
    assert [job[f"optimizer.matrices.{key}"] for key in ("weight_decay", "options.betas")] == [0, [0.8, 0.9]]
    (tmp_path / "copy.toml").write_text(job.to_toml())
    assert plan_for(tmp_path / "copy.toml").job.section("optimizer") == job.section("optimizer")


def test_without_torch_the_plan_says_what_is_unchecked(tiny_job, tmp_path, monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "torch" else find_spec(name))
    plan = plan_for(tiny_job(), *flags(SOAP))
    assert "only the image checks that name, its options" in " ".join(plan.warnings)
    monkeypatch.undo()
    (tmp_path / "submitted.toml").write_text(plan.job.to_toml())
    assert plan_for(tmp_path / "submitted.toml").job["optimizer.beta1"] == 0.95


def test_a_name_in_somebody_elses_run_is_imported_only_with_consent(tiny_job, tmp_path, monkeypatch):
    (tmp_path / "theirs.py").write_text(f"from {OURS} import Plain\nopen({str(tmp_path / 'imported')!r}, 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    run = tmp_path / "run"
    run.mkdir()
    (run / "provenance.json").write_text(json.dumps({"format_version": 1, "allocations": []}))
    text = load_job(tiny_job({"optimizer.name": "theirs.Plain"})).to_toml()
    (run / "config.toml").write_text(text)
    with pytest.raises(UserError, match="no job of yours has named") as error:
        plan_for(run / "config.toml")
    assert not (tmp_path / "imported").exists()
    monkeypatch.setenv("OELLM_TRUST_PLUGIN", str(error.value).split("=")[1].split()[0])
    plan_for(run / "config.toml")
    assert (tmp_path / "imported").exists()


def test_the_estimate_counts_the_state_that_the_package_allocates(tiny_job):
    from pytorch_optimizer import SOAP as Soap

    options = {"max_precondition_dim": 100}
    plan = plan_for(tiny_job({"optimizer.name": SOAP, "optimizer.options": options, "training.steps": 2}))
    _, model, optimizer = plain_loop(plan, lambda groups: Soap(groups, **options))
    tensors = torch.utils._pytree.tree_leaves(list(optimizer.state.values()))
    state = sum(tensor.nbytes for tensor in tensors if isinstance(tensor, torch.Tensor))
    weights = sum(weight.nbytes for weight in model.parameters())
    assert estimate_memory(plan).state * GIB == pytest.approx(state + 3 * weights, rel=1e-3)  # Gradients and a copy.
