import json

import pytest
import torch

from oellm.diagnostics.gpu_check import agreement, kernels
from oellm.diagnostics.trial import Trial
from oellm.loss import fused
from oellm.models import masks
from tests.support.commands import oellm, refusal


def test_the_whole_check_runs_on_cpus_and_our_losses_are_stock_torchtitans(tmp_path):
    oellm("gpu-check", "--cpu", "--output", tmp_path / "check.json", timeout=1200)
    record = json.loads((tmp_path / "check.json").read_text())
    verdicts = {check["check"].split(" against")[0]: check["holds"] for check in record["checks"]}
    assert verdicts == dict.fromkeys(
        ("resumed", "compiled", "fused loss", "FlexAttention", "two ranks", "losses"), True
    )
    benchmark = record["benchmark"]
    assert benchmark["largest_loss_difference"] < 1e-5
    assert [each["settings"].split()[0] for each in benchmark["tried"]].count("TorchTitan") == 2


def test_without_a_gpu_it_says_so(tmp_path):
    assert "--cpu" in refusal("gpu-check", cwd=tmp_path, env={"CUDA_VISIBLE_DEVICES": ""})
    assert not list(tmp_path.iterdir())


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_the_checks_notice_wrong_results(monkeypatch):
    monkeypatch.setattr(fused, "_add_matmul", lambda total, left, right: total.copy_(left @ right))
    monkeypatch.setattr(masks, "dense_mask", lambda given: None)
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    assert kernels.fused_loss_error("cpu", "float32", "eager", 64, 301) > 0.1
    assert kernels.flex_attention_error("cpu", "float32", "eager", 64) > 0.1

    def trial(last_norm):
        norms = [1.0] * (agreement.STEPS - 1) + [last_norm]
        return Trial([{"step": n + 1, "loss": 2.0, "grad_norm": norm} for n, norm in enumerate(norms)], 0)

    assert agreement.difference(trial(1.5), trial(1.0)) == 0.5
    for measure in (lambda: 0.5, lambda: float("nan"), lambda: 1 / 0):
        assert agreement.Check("anything", 0.1, measure).run().has_failed


def test_a_document_mask_without_effect_fails_the_comparison_for_gpus(tmp_path):
    check = agreement.Agreement(agreement.ON_GPU, {}, tmp_path)
    unmasked = {**agreement.PLAIN, "model.attn_mask_type": "causal"}
    error = check.training_error("no mask", agreement.MODELS["document masks"], fast=unmasked)
    assert error > 5 * agreement.ON_GPU.tolerance


def test_a_trial_leaves_its_first_steps_out():
    lines = [(1, 50.0, 9), (2, 55.0, 3), (4, 57.0, 2), (6, 58.0, 2)]
    trial = Trial([{"step": n, "loss": 1, "tokens": 10 * n, "time": t, "memory_gib": m} for n, t, m in lines], 20.0)
    assert (trial.speeds, trial.memory_gib, trial.first_step_seconds) == ([10.0, 20.0], 3, 30.0)
