"""What depends on the kind of GPU."""

from types import SimpleNamespace

import pytest
import torch
from torch.nn.attention import SDPBackend

from oellm.config.load import load_job
from oellm.config.schema import FLOAT8
from oellm.errors import DivergenceError, UserError
from oellm.models.attention import _preferred_kernels
from oellm.planning.choices import for_device
from oellm.planning.plan import make_plan
from oellm.training.parts import uses_grouped_matmul
from oellm.training.worker import explain
from tests.support.jobs import losses
from tests.support.ranks import train
from tests.training.cases import MOE, SHORT, assert_same_training, degrees


def gpu_plan(job_file, ranks=1):
    return make_plan(for_device(load_job(job_file), on_gpus=True), ranks)


@pytest.mark.parametrize(
    ("major", "trains", "is_allowed", "is_first"),
    [(9, True, True, True), (8, True, True, False), (10, True, True, False), (9, False, False, False)],
)
def test_cudnn_comes_first_only_in_training_on_hopper(monkeypatch, major, trains, is_allowed, is_first):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(major=major))
    with _preferred_kernels(SimpleNamespace(is_cuda=True, requires_grad=trains, device="cuda:0")):
        assert torch.backends.cuda.cudnn_sdp_enabled() == is_allowed
        assert (torch._C._get_sdp_priority_order()[0] == int(SDPBackend.CUDNN_ATTENTION)) == is_first


@pytest.mark.parametrize(
    ("capability", "asked", "is_grouped"),
    [((8, 0), None, False), ((8, 9), None, False), ((9, 0), None, True), ((10, 0), None, True), ((8, 0), True, True)],
)
def test_experts_are_grouped_where_a_kernel_exists(tiny_job, monkeypatch, capability, asked, is_grouped):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    plan = gpu_plan(tiny_job({**MOE, "model.head_dim": 16, "model.moe_use_grouped_mm": asked}))
    assert uses_grouped_matmul(plan.job) == is_grouped


@pytest.mark.parametrize(
    ("version", "card", "compiles", "is_named"),
    [
        ("2.10.0+cu128", "NVIDIA A100-SXM-64GB", True, True),
        ("2.10.0+cu128", "NVIDIA A100-SXM-64GB", False, False),
        ("2.10.0+cu128", "NVIDIA H100", True, False),
        ("2.13.0", "NVIDIA A100-SXM-64GB", True, False),
    ],
)
def test_a_divergence_names_the_compiler_where_it_is_suspect(tiny_job, monkeypatch, version, card, compiles, is_named):
    plan = gpu_plan(tiny_job({"compile.enable": compiles}))
    monkeypatch.setattr(torch, "__version__", version)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: card)
    message = explain(DivergenceError("Training diverged at step 3.", {}), plan, rank=0)
    assert message.startswith("Training diverged at step 3.")
    assert ("--compile.enable=false" in message) == is_named


IN_FLOAT8 = {"model.converters": [FLOAT8]}


@pytest.mark.parametrize(
    ("settings", "ranks", "message"),
    [
        ({"training.seq_len": 36}, 1, "training.seq_len = 36 gives a layer 72 tokens"),
        (degrees(tensor=2), 2, r"leaves each rank 8 of model.n_kv_heads \* model.head_dim = 16"),
    ],
)
def test_sizes_on_which_float8_would_fail_are_refused(tiny_job, settings, ranks, message):
    with pytest.raises(UserError, match=message):
        gpu_plan(tiny_job(IN_FLOAT8 | settings), ranks)


def test_layers_that_float8_leaves_out_are_named(tiny_job):
    assert not gpu_plan(tiny_job(IN_FLOAT8)).warnings
    (warning,) = gpu_plan(tiny_job({**IN_FLOAT8, "model.hidden_dim": 72})).warnings
    assert "model.hidden_dim = 72 is no multiple of 16" in warning


def pad_as_on_gpus():
    from oellm.loss import padding

    padding.PADDING_DEVICES = ("cpu",)


def test_padding_the_vocabulary_changes_no_run(tiny_job):
    """The two tensor ranks hold 129 and 128 ids, so only one of them pads."""
    settings = {**SHORT, "model.enable_weight_tying": True, "training.z_loss": 0.01}
    unpadded = train(tiny_job(settings, "unpadded"))
    padded = train(tiny_job(settings | degrees(tensor=2), "padded"), ranks=2, prepare=pad_as_on_gpus)
    assert len(losses(padded)) == 4
    assert_same_training(padded, unpadded)
