"""Wherever a plug-in's optimizer keeps its state, a resumed run is the unbroken one."""

import shutil

import pytest

from tests.support.jobs import losses
from tests.support.ranks import RankError, train

# Each kind of state scales the update, so losing any of them changes the losses.
REMEMBERS_EVERYWHERE = """
import collections
import numpy as np
import torch
from oellm.plugin import key

KEYS = [key("by_rank", False)]

class Inner(torch.optim.Optimizer):
    def __init__(self, groups, by_rank):
        super().__init__(groups, {"count": 0})
        self.by_rank, self.steps, self.noise = by_rank, 0, torch.Generator().manual_seed(0)

    @torch.no_grad()
    def step(self):
        self.steps += 1
        self.state["calls"]["n"] = self.state["calls"].get("n", 0) + 1
        shared = self.steps + self.state["calls"]["n"] + float(torch.rand(1, generator=self.noise))
        for group in self.param_groups:
            group["count"] += 1
            for p in group["params"]:
                state = self.state[p]
                if not state:
                    state["square"], state["exact"] = torch.zeros(p.shape), torch.zeros(1, dtype=torch.float64)
                    state["nested"] = {"counts": [torch.zeros(1, dtype=torch.int64)], 3: (np.float64(0), None)}
                    state["recent"], state["rows"] = collections.deque(maxlen=2), torch.zeros_like(p.grad.sum(-1, True))
                    state["shard"] = torch.zeros_like(p.to_local()) if self.by_rank else 0
                state["square"] += 1
                state["exact"] += 1 / 3
                state["nested"]["counts"][0] += 1
                state["nested"][3] = (state["nested"][3][0] + 1, None)
                state["recent"].append(p.grad.clone())
                state["rows"] = state["rows"] + p.grad.abs().sum(-1, True)
                assert state["exact"].dtype == torch.float64 and state["nested"]["counts"][0].dtype == torch.int64
                counts = state["square"].mean() + state["exact"] + state["nested"]["counts"][0] + state["nested"][3][0]
                factor = float(counts) + shared + group["count"]
                p.add_(sum(state["recent"]) / (state["rows"] + 1e-3), alpha=-group["lr"] * factor)
                if self.by_rank:
                    p.to_local().sub_(state["shard"].add_(p.grad.to_local()), alpha=0.01)

class Wrapper(torch.optim.Optimizer):
    def __init__(self, inner):
        super().__init__(inner.param_groups, {})
        self.inner = inner

    def step(self):
        self.inner.step()

def build_optimizer(groups, job):
    return Wrapper(Inner(groups, job["plugin.by_rank"]))
"""


@pytest.fixture
def job_with(tiny_job, tmp_path):
    def write(source, settings=None):
        (tmp_path / "optimizer.py").write_text(source)
        return tiny_job({"job.plugin": tmp_path / "optimizer.py", "checkpoint.interval": 3, **(settings or {})})

    return write


def resumed(job, run, ranks):
    shutil.rmtree(run / "checkpoint/step-6")
    return losses(train(job, ranks=ranks))


def test_state_in_groups_attributes_and_containers_resumes_exactly_and_on_other_ranks(job_with):
    job = job_with(REMEMBERS_EVERYWHERE)
    unbroken = losses(run := train(job, ranks=2))
    assert resumed(job, run, ranks=2) == unbroken
    assert resumed(job, run, ranks=1) == pytest.approx(unbroken, abs=1e-4)


def test_state_that_differs_between_ranks_resumes_on_those_ranks_only(job_with):
    job = job_with(REMEMBERS_EVERYWHERE, {"plugin.by_rank": True, "checkpoint.async_mode": "async"})
    unbroken = losses(run := train(job, ranks=2))
    assert resumed(job, run, ranks=2) == unbroken
    with pytest.raises(RankError, match="resumes only on as many ranks as it had"):
        resumed(job, run, ranks=1)


def test_a_changed_setting_still_takes_effect(job_with):
    job = job_with("import torch\ndef build_optimizer(groups, job): return torch.optim.AdamW(groups)")
    unbroken = losses(run := train(job))
    shutil.rmtree(run / "checkpoint/step-6")
    changed = losses(train(job, "--optimizer.weight_decay=10"))
    assert changed[:4] == unbroken[:4] and changed[4] != unbroken[4]


def test_state_that_cannot_be_saved_is_refused_at_the_first_step(job_with, tmp_path):
    source = REMEMBERS_EVERYWHERE.replace("if self.by_rank else 0", "if self.by_rank else object()")
    with pytest.raises(RankError, match="keeps an object of the class object in its state"):
        train(job_with(source))
    assert len(losses(tmp_path / "run")) == 1
