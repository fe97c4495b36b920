import os

import pytest
import torch

from oellm.config.load import load_job
from oellm.errors import NodeError, UserError
from oellm.planning.choices import for_device
from oellm.run.device import granted_gpus, likely_cause, ranks_on_node, usable_gpus
from tests.support.commands import refusal
from tests.test_sides import on_login_node

IN_IMAGE = {"APPTAINER_CONTAINER": "titan.sif"}
without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU that works")


@without_gpu
def test_a_job_that_cannot_use_its_gpus_fails_before_any_work(tiny_job, tmp_path):
    message = refusal("train", tiny_job(), env={"SLURM_GPUS_ON_NODE": 4})
    assert "SLURM_GPUS_ON_NODE=4" in message and "Likely cause" in message
    assert not (tmp_path / "run").exists()


@without_gpu
def test_only_the_user_chooses_cpus_over_gpus(tiny_job, monkeypatch):
    with pytest.raises(UserError, match="torch cannot use a GPU"):
        usable_gpus("cuda")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    with pytest.raises(UserError, match="CUDA_VISIBLE_DEVICES=0,1"):
        usable_gpus("auto")
    assert usable_gpus("cpu") == 0


def test_a_job_for_cpus_without_torch_leaves_no_run(tiny_job, tmp_path):
    assert "needs torch" in on_login_node("train", tiny_job({"training.device": "cpu"}), code=2).stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("variables", "has_gpus"),
    [
        ({}, False),
        ({"CUDA_VISIBLE_DEVICES": ""}, False),
        ({"CUDA_VISIBLE_DEVICES": "-1", "SLURM_GPUS_ON_NODE": "0"}, False),
        ({"CUDA_VISIBLE_DEVICES": "0"}, True),
        ({"SLURM_JOB_GPUS": "0"}, True),
    ],
)
def test_which_variables_grant_gpus(variables, has_gpus):
    assert bool(granted_gpus(variables)) == has_gpus


@pytest.mark.parametrize(
    ("torch_cuda", "driver", "variables", "cause"),
    [
        ("13.0", None, IN_IMAGE, "--nv"),
        ("13.0", 12020, IN_IMAGE, "driver is too old: it runs CUDA 12.2"),
        (None, 13000, IN_IMAGE, "built for CPUs only"),
        ("12.8", 12020, {"CUDA_VISIBLE_DEVICES": "7"}, 'CUDA_VISIBLE_DEVICES="7"'),
    ],
)
def test_the_likely_cause_is_named(torch_cuda, driver, variables, cause):
    assert cause in likely_cause(torch_cuda, driver, variables)


@pytest.mark.parametrize(("on_gpus", "expected"), [(True, ("bfloat16", True)), (False, ("float32", False))])
def test_defaults_follow_the_device(tiny_job, on_gpus, expected):
    job = load_job(tiny_job())
    job = for_device(job, on_gpus)
    assert (job["training.mixed_precision_param"], job["compile.enable"]) == expected


@pytest.mark.parametrize(
    ("shown", "asked", "variables", "result"),
    [
        (0, 4, {"SLURM_GPUS_ON_NODE": "4"}, NodeError),
        (0, 3, {"OELLM_GPUS_ON_NODE": "3"}, NodeError),
        (3, 4, {"SLURM_GPUS_ON_NODE": "4"}, NodeError),
        (3, None, {"SLURM_GPUS_ON_NODE": "4", "CUDA_VISIBLE_DEVICES": "0,1,2,3"}, NodeError),
        (4, 8, {"SLURM_GPUS_ON_NODE": "4"}, UserError),
        (2, None, {"SLURM_GPUS_ON_NODE": "4", "CUDA_VISIBLE_DEVICES": "0,1"}, 2),
        (1, None, {"SLURM_GPUS_ON_NODE": "2", "CUDA_VISIBLE_DEVICES": "MIG-a,MIG-b"}, 1),
    ],
)
def test_fewer_gpus_than_were_granted_are_the_nodes_fault(tiny_job, monkeypatch, shown, asked, variables, result):
    job = load_job(tiny_job())
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: shown > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: shown)
    monkeypatch.setattr(os, "environ", {"SLURM_JOB_ID": "7", **variables})
    try:
        assert ranks_on_node(usable_gpus(job["training.device"]), asked) == result
    except UserError as error:
        assert type(error) is result
