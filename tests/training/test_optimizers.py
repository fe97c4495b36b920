import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from oellm.data.loading.loader import Loader
from oellm.errors import UserError
from oellm.models.decoder import Decoder
from oellm.optim.groups import group_of, is_matrix
from oellm.optim.muon import Muon
from oellm.optim.settings import OptimizerSettings
from oellm.parallel.replicas import Replicas
from tests.support.jobs import metrics
from tests.support.ranks import RankError, plan_for, train
from tests.training.cases import GPT_PLUS, MOE, UNEVEN


def test_training_is_the_plain_loop_that_anybody_would_write(tiny_job):
    """Whole batches, full logits, torch's clipping and torch's AdamW."""
    groups = [{"match": "layers.1.*", "lr_factor": 0.5}, {"match": ["*.w2.weight"], "weight_decay": 3.0}]
    settings = {"optimizer.groups": groups, "optimizer.decay_norms": False, "optimizer.decay_embeddings": False}
    job = tiny_job(
        {**UNEVEN, **settings, "training.z_loss": 0.01, "training.max_norm": 0.5, "optimizer.weight_decay": 1}
    )
    plan = plan_for(job)
    model = Decoder(plan.shape, 32)
    model.init_weights(seed=42)
    optimizer = torch.optim.AdamW(
        [
            {
                "params": [parameter],
                "lr": 1.5e-3 if name.startswith("layers.1.") else 3e-3,
                "weight_decay": 3.0 if "w2" in name else 0 if "norm" in name or "embed" in name else 1,
            }
            for name, parameter in model.named_parameters()
        ],
        betas=(0.9, 0.95),
    )
    for line, batch in zip(metrics(train(job)), Loader(plan.dataset, plan.timeline())):
        logits, labels = model(torch.tensor(batch.inputs).long()).logits, torch.tensor(batch.labels).long()
        loss = torch.nn.functional.cross_entropy(logits.mT, labels)
        z_loss = logits.logsumexp(dim=-1)[labels >= 0].square().mean()
        optimizer.zero_grad()
        (loss + 0.01 * z_loss).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        assert norm > 0.5
        expected = [loss.item(), z_loss.item(), norm.item()]
        assert [line["loss"], line["z_loss"], line["grad_norm"]] == pytest.approx(expected, rel=1e-5)
    assert line["step"] == 6


@pytest.mark.parametrize("size", [(24, 40), (40, 24)])
def test_muon_is_torchs_to_the_precision_of_its_bf16(size):
    torch.manual_seed(0)
    start = torch.randn(size) / 10
    ours, theirs, stack = (torch.nn.Parameter(t.clone()) for t in (start, start, start.expand(2, -1, -1)))
    group = {"params": [ours, stack], "names": ["matrix", "stack"], "lr": 0.02, "weight_decay": 0.5}
    muon = Muon([group], 0.9, 5, torch.float32, Replicas())
    muon.found_inf = torch.zeros(())
    reference = torch.optim.Muon([theirs], 0.02, 0.5, 0.9, adjust_lr_fn="match_rms_adamw")
    for _ in range(4):
        ours.grad = torch.randn(size)
        theirs.grad, stack.grad = ours.grad.clone(), torch.stack([torch.randn(size), ours.grad])
        muon.step()
        reference.step()
    assert (ours - theirs).norm() < 0.02 * (theirs - start).norm()
    torch.testing.assert_close(stack[1], ours)


def test_muon_takes_the_hidden_matrices_and_norms_can_be_spared(tiny_job):
    plan = plan_for(tiny_job({**GPT_PLUS, "model.n_layers": 1, "optimizer.decay_norms": False}))
    weights = {**plan.model.parameters, **plan_for(tiny_job({**MOE, "model.n_layers": 1})).model.parameters}

    def leaves(is_chosen):
        return {name.removesuffix(".weight").split(".")[-1] for name, p in weights.items() if is_chosen(name, p)}

    assert leaves(is_matrix) == {"wq", "wk", "wv", "wo", "w1", "w2", "w3"}
    settings = OptimizerSettings.of(plan.job)
    spared = leaves(lambda name, parameter: group_of(name, parameter, settings).weight_decay == 0)
    assert {leaf for leaf in spared if "norm" not in leaf} == {
        "gamma_q",
        "gamma_k",
        "scale_alpha",
        "scale_beta",
        "bias",
    }


@pytest.mark.parametrize(
    ("group", "message"),
    [({"match": "wq", "lr_factor": 2}, '"wq" matches no parameter'), ({"match": "*"}, "lr_factor or weight_decay")],
)
def test_a_group_without_effect_is_refused(tiny_job, group, message):
    with pytest.raises(UserError, match=message):
        plan_for(tiny_job({"optimizer.groups": [group]}))


WITH_TAPS = """
import torch
from oellm.plugin import Normal

class Scaled(torch.nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.norm, self.taps = norm, torch.nn.Parameter(torch.empty(2, len(norm.weight)))
        self.initial_values = {"taps": Normal(0.1)}
        self.roles = ROLES

    def forward(self, x):
        return self.norm(x) * (1 + self.taps.sum(0))

def build_model(model, job):
    model.layers["0"].ffn_norm = Scaled(model.layers["0"].ffn_norm)
    return model
"""


def test_muon_needs_the_role_of_a_plugins_matrix_unless_the_run_has_begun(tiny_job, tmp_path):
    def declare(roles):
        (tmp_path / "taps.py").write_text(WITH_TAPS.replace("ROLES", repr(roles)))

    def muon_takes_taps():
        name = "layers.0.ffn_norm.taps"
        return is_matrix(name, plan_for(job).model.parameters[name])

    job = tiny_job({"job.plugin": tmp_path / "taps.py", "optimizer.name": "Muon", "training.steps": 1})
    declare({})
    with pytest.raises(UserError, match=r'declare roles = \{"taps": "matrix"\}'):
        plan_for(job)
    plan_for(job, "--optimizer.name=AdamW")
    declare({"taps": "vector"})
    assert not muon_takes_taps()
    declare({"taps": "matrix"})
    assert muon_takes_taps()

    train(job)
    declare({"taps": "vector"})
    with pytest.raises(RankError, match="taps was trained with Muon"):
        train(job, "--training.steps=2")
    declare({})
    assert len(metrics(train(job, "--training.steps=2"))) == 2


def skew_the_router():
    """Every token shares a large direction, which the first two experts' scores favour."""
    from oellm.training import parts

    fill = parts.fill_shards

    @torch.no_grad()
    def skewed(model, *arguments):
        fill(model, *arguments)
        model.tok_embeddings.weight[:, 0] = 3
        model.layers["0"].get_submodule("_reporting_block.moe.router.gate").weight[:2, 0] = 0.15

    parts.fill_shards = skewed


def test_balancing_evens_out_a_skewed_router(tiny_job):
    settings = {**MOE, "model.n_layers": 1, "training.steps": 20, "training.local_batch_size": 12, "optimizer.lr": 5e-3}
    settings["lr_scheduler.warm_steps"] = 0
    loads = {}
    for name, coefficient, rate in (("none", 0, 0), ("loss", 1, 0), ("bias", 0, 0.01)):
        job = tiny_job({**settings, "model.moe_aux_loss_coeff": coefficient, "model.moe_bias_rate": rate}, name)
        run = train(job, prepare=skew_the_router)
        loads[name] = [line["max_expert_load"] for line in metrics(run)]
    assert loads["none"][0] > 2.9 and loads["none"][-1] > 2.5
    assert loads["loss"][-1] < 1.9 and loads["bias"][-1] < 1.9

    events = EventAccumulator(str(run / "tb")).Reload()
    assert [event.value for event in events.Scalars("moe/layer_0/max_load")] == pytest.approx(loads["bias"])
    assert events.Histograms("moe/layer_0/load")[-1].histogram_value.num == 6
