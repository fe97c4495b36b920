"""Hugging Face models and Titan-OELLM's checkpoints as a run's first weights."""

import shutil

import pytest
import tomli_w
import torch
import torch.distributed.checkpoint as dcp
from torch.nn import functional

import oellm.parallel.titan  # noqa: F401  It comes before torchtitan.
from oellm.config.job_paths import paths_of
from oellm.config.load import load_job
from oellm.data.loading.loader import Loader
from oellm.errors import UserError
from oellm.models import torch_free
from oellm.weights.hub_model import hub_folder
from oellm.weights.stored import find_model
from tests.evaluation.support import LLAMA3, SMOL, TIED, here, model_of, tokenize
from tests.support.jobs import TINY, losses
from tests.support.ranks import RankError, plan_for, train
from tests.training.cases import MOE, degrees

NO_MODEL = {key: None for key in (*TINY, "model.tokenizer_path") if key.startswith("model.")}
LOAD = "checkpoint.initial_load_path"


def first_loss(job, logits_of):
    plan = plan_for(job)
    inputs, labels, _ = (torch.tensor(array).long() for array in Loader(plan.dataset, plan.timeline()).read(1))
    return functional.cross_entropy(logits_of(inputs).flatten(0, 1), labels.flatten()).item()


@pytest.mark.parametrize(
    ("source", "split"),
    [
        ((TIED, 2), {}),
        (({**MOE, **degrees(expert=2)}, 2), degrees(expert=2)),
        ((LLAMA3, 1), degrees(tensor=2)),
        pytest.param(({}, 1), degrees(pipeline=2), marks=pytest.mark.thorough),
    ],
)
def test_a_run_takes_shape_tokenizer_and_weights_from_a_model(trained, tiny_job, tmp_path, source, split):
    here("export", trained(*source), "--output", tmp_path / "model")
    settings = {**NO_MODEL, LOAD: tmp_path / "model", "training.steps": 1, "training.global_batch_size": 4}
    expected = first_loss(tiny_job(settings), lambda inputs: model_of(trained(*source))(inputs).logits)
    job = tiny_job({**settings, **split})
    assert plan_for(job, ranks=2).warnings == []
    assert losses(train(job, ranks=2)) == [pytest.approx(expected, rel=1e-5)] and expected < 4.5


def test_the_run_resumes_and_branches_once_the_model_is_gone(trained, tiny_job, tmp_path):
    here("export", trained(), "--output", tmp_path / "model")
    job = tiny_job({**NO_MODEL, LOAD: tmp_path / "model", "checkpoint.enable": True, "training.steps": 1})
    train(job)
    shutil.rmtree(tmp_path / "model")
    assert len(losses(train(job, "--training.steps=2"))) == 2
    branch = plan_for(job, f"--job.dump_folder={tmp_path / 'branch'}", f"--{LOAD}={tmp_path / 'run'}")
    assert branch.shape == plan_for(job, "--training.steps=2").shape and branch.shape.dim == 32


def test_settings_that_contradict_the_model_are_refused_before_training(trained, tiny_job, tmp_path):
    here("export", trained(), "--output", tmp_path / "model")
    job = tiny_job({**NO_MODEL, LOAD: tmp_path / "model"})
    for flag, message in {
        "--model.n_layers=3": "model.n_layers is 3, but .* has 2",
        "--model.enable_weight_tying": "model.enable_weight_tying is true",
        "--checkpoint.no_initial_load_model_only": "only the weights",
        f"--{LOAD}=nobody/nothing": "hf download nobody/nothing",
    }.items():
        with pytest.raises(UserError, match=message):
            plan_for(job, flag)
    assert plan_for(job, "--model.rope_theta=1e7").shape.rope_theta == 1e7
    assert "model.flavor has no effect" in plan_for(job, "--model.flavor=8B").warnings[0]
    assert "debug.seed does not change the weights" in plan_for(job, "--debug.seed=1").warnings[0]


def test_a_hub_name_is_found_in_the_cache_and_its_folder_is_bound(trained, tiny_job, tmp_path, monkeypatch):
    repository = tmp_path / "hub/models--someone--model"
    here("export", trained(), "--output", repository / "snapshots" / ("c" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("c" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    job = tiny_job({**NO_MODEL, LOAD: "someone/model", "validation.enable": False, "validation.data_prefix": "/unread"})
    assert plan_for(job).origin.imported.path.name == "c" * 40
    for paths in (paths_of(load_job(job)), paths_of(plan_for(job).job)):
        assert repository in paths and [path for path in paths if not path.exists()] == [tmp_path / "run"]


@pytest.fixture
def titan_run(tmp_path, byte_tokenizer):
    """TorchTitan's own Qwen3, which Titan-OELLM's model computes, saved as its checkpointer lays it out.

    Its keys override the flavor, and it is declared tied without being so.
    """
    from torchtitan.models.qwen3 import Qwen3Model, Qwen3ModelArgs

    keys = {"vocab_size": 300, "head_dim": 16, "hidden_dim": 48, "norm_eps": 1e-6}
    torch.manual_seed(0)
    model = Qwen3Model(Qwen3ModelArgs(dim=128, n_layers=2, n_heads=2, n_kv_heads=2, rope_theta=1e4, **keys))
    others = {"train_state": {"step": 7}, "optimizer": {"state": {"norm.weight": {"exp_avg": torch.ones(128)}}}}
    with pytest.warns(match="torch.distributed is"):
        dcp.save({**model.state_dict(), **others}, checkpoint_id=tmp_path / "titan/checkpoint/step-7", no_dist=True)
    (tmp_path / "titan/checkpoint/step-8").mkdir()  # Its save was cut short.
    keys |= {"name": "qwen3_custom", "flavor": "debugmodel", "enable_weight_tying": True, "moe_enabled": False}
    keys |= {"tokenizer_path": str(byte_tokenizer), "qk_norm_type": "QKNormPlus", "rope_scaling_factor": 8.0}
    (tmp_path / "titan/config.toml").write_text(tomli_w.dumps({"model": keys, "training": {"seq_len": 64}}))
    return tmp_path / "titan", model.requires_grad_(False)


def test_a_checkpoint_of_titan_oellm_exports_and_starts_a_run(titan_run, tiny_job, tmp_path):
    folder, theirs = titan_run
    here("export", folder, "--output", tmp_path / "model")
    tokens = torch.randint(300, (2, 64))
    torch.testing.assert_close(model_of(tmp_path / "model")(tokens).logits, theirs(tokens), atol=1e-4, rtol=0)
    job = tiny_job({**NO_MODEL, LOAD: folder, "training.steps": 1})
    with pytest.raises(RankError, match="its embedding and its head differ"):
        train(job)
    expected = first_loss(job, theirs)
    assert losses(train(job, "--model.no_enable_weight_tying", ranks=2)) == [pytest.approx(expected, rel=1e-5)]


def test_a_real_dump_gives_its_shape(public_data, tmp_path):
    (tmp_path / "checkpoint/step-2000").mkdir(parents=True)
    (tmp_path / "checkpoint/step-2000/.metadata").touch()
    shutil.copy(public_data / "titan-oellm-configs/run-dump-130m.toml", tmp_path / "config.toml")
    stored = find_model(str(tmp_path))
    assert (stored.step, round(torch_free.describe(stored.shape).parameter_count / 1e5)) == (2000, 1246)


@pytest.mark.thorough
def test_smollm2_starts_at_its_own_loss(tiny_job, tmp_path, public_data):
    hub_folder(SMOL, download=True)
    tokens = tokenize(tmp_path, [(public_data / "wiki.test.raw").read_text()[:20_000]], SMOL)
    brief = {"training.steps": 2, "training.global_batch_size": 2, "optimizer.lr": 1e-5, "checkpoint.enable": False}
    job = tiny_job({**NO_MODEL, **brief, LOAD: SMOL, "data.chunks_dir": tokens})
    expected = first_loss(job, lambda inputs: model_of(SMOL)(inputs).logits)
    first, second = losses(train(job))
    assert first == pytest.approx(expected, rel=1e-5) and max(first, second) < 6  # A random model has 10.8.
