import json
import math
import time
from pathlib import Path

import pytest

from oellm.diagnostics.finding import FAILED, NOT_RUN, Finding
from oellm.diagnostics.gpu_check import agreement, benchmark, checking, comparisons, sharing
from oellm.diagnostics.gpu_check.budget import Budget, NotRun
from oellm.diagnostics.gpu_check.record import Record
from oellm.diagnostics.hardware import in_own_process
from oellm.diagnostics.trial import OutOfMemory, Trial
from oellm.run.device import SHARED_GPUS_VARIABLE, ranks_on_node
from oellm.run.shared_gpus import take_shared_gpu
from tests.support.commands import oellm, refusal

NEED_A_GPU = {comparison.name for comparison in comparisons.COMPARISONS if comparison.needs_gpu}


@pytest.mark.parametrize(
    "only", [("fsdp", "cuda-graph", "speed-130M"), pytest.param((), marks=pytest.mark.thorough, id="all")]
)
def test_the_check_runs_on_cpus_and_our_losses_are_stock_torchtitans(tmp_path, only):
    flags = [f"--only={name}" for name in only]
    oellm("gpu-check", "--cpu", *flags, "--output", tmp_path / "check.json", timeout=2400)
    record = json.loads((tmp_path / "check.json").read_text())
    results = {check["check"]: check["result"] for check in record["checks"]}
    passed = set(only or checking.NAMES) - NEED_A_GPU
    assert results == dict.fromkeys(checking.NAMES, "not run") | dict.fromkeys(passed, "passed")
    race = record["benchmarks"]["speed-130M"]
    assert race["largest_loss_difference"] < 1e-5 and not race["oellm"]["used_cuda_graph"]
    assert [each["settings"].split()[0] for each in race["tried"]] == ["TorchTitan", "oellm"]


def test_without_a_gpu_it_says_so(tmp_path):
    assert "--cpu" in refusal("gpu-check", cwd=tmp_path, env={"CUDA_VISIBLE_DEVICES": ""})
    assert not list(tmp_path.iterdir())


def test_what_meets_the_time_limit_is_stopped_and_reported_as_not_run(tmp_path):
    checks = agreement.Agreement(comparisons.ON_CPU, {"devices": 1}, tmp_path, Budget(0.5)).checks()
    stopped, late = checks["resume"].run(), checks["fused-loss"].run()
    assert stopped.verdict == late.verdict == NOT_RUN
    assert "stopped unfinished" in stopped.detail and "no time was left" in late.detail
    with pytest.raises(NotRun, match="stopped unfinished"), Budget(0.2).spending() as seconds:
        in_own_process(time.sleep, 600, seconds=seconds)


def test_where_ranks_cannot_share_a_gpu_the_parallelisms_are_not_run(tmp_path, monkeypatch):
    monkeypatch.setattr(sharing, "TORCHRUN", ("sh", "-c", "echo Duplicate GPU detected; exit 1"))
    run = agreement.Agreement(comparisons.ON_GPU, {"devices": 1}, tmp_path, Budget()).run
    for finding in run(["fsdp", "replicas", "hsdp", "tensor", "pipeline", "expert", "resume-fsdp"]):
        assert finding.verdict == NOT_RUN and "Duplicate GPU detected" in finding.detail


def test_ranks_that_share_gpus_take_them_in_turn_and_are_hosts_of_their_own(monkeypatch):
    places = []
    for rank in "0123":
        environment = {SHARED_GPUS_VARIABLE: "2", "RANK": rank, "LOCAL_RANK": rank}
        with monkeypatch.context() as patch:
            patch.setattr("os.environ", environment)
            assert ranks_on_node(gpus=2, asked=4) == 4
            take_shared_gpu()
        places.append(environment)
    assert [place["LOCAL_RANK"] for place in places] == ["0", "1", "0", "1"]
    assert len({place["NCCL_HOSTID"] for place in places}) == 4


def test_the_file_holds_no_secret_and_claims_nothing_before_its_time(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "made-up-secret")
    record = Record(tmp_path / "check.json", {}, ["first", "second"])
    record.add(Finding("first", FAILED, f"made-up-secret at https://me:word@example.org in {Path.home()}/x.py"))
    first, second = json.loads((tmp_path / "check.json").read_text())["checks"]
    assert (first["result"], first["detail"]) == ("failed", "$WANDB_API_KEY at https://example.org in ~/x.py")
    assert second["result"] == "not run"


def trial_of(losses, seconds_a_step=1.0, memory_gib=1.0):
    common = {"grad_norm": 1.0, "memory_gib": memory_gib}
    steps = enumerate(losses, 1)
    return Trial([{"step": n, "loss": loss, "tokens": n, "time": n * seconds_a_step, **common} for n, loss in steps], 0)


def test_a_race_reports_each_sides_best_and_what_it_left_out(tmp_path, monkeypatch):
    def train(self, contender, seconds):
        if contender.micro_batch == 16:
            raise OutOfMemory
        if (contender.program, contender.micro_batch) == (benchmark.STOCK, 8):
            raise NotRun("no time was left")
        is_ours = contender.program == benchmark.OURS
        return trial_of([2.0, 2.0, 2.0 + is_ours], 1 / contender.micro_batch, contender.micro_batch - is_ours)

    monkeypatch.setattr(benchmark.Benchmark, "_train", train)
    monkeypatch.setattr(benchmark, "in_own_process", lambda *_, seconds: 1e12)
    result = benchmark.Benchmark(checking.BENCHMARKS["speed-0.6B"], tmp_path).run()
    assert (result["speed_over_best"], result["memory_over_best"], result["largest_loss_difference"]) == (2, 0.75, 1)
    assert list(result["left_out"].values()) == ["no time was left", "out of memory"]
    assert sum("left out" in line for line in benchmark.describe(result)) == 2
    assert 120e6 < benchmark.Benchmark(benchmark.SMALL_ON_GPU, tmp_path / "small").run()["parameters"] < 135e6


def test_a_result_that_is_no_number_fails():
    sound, broken = trial_of([2.0] * comparisons.STEPS), trial_of([2.0] * (comparisons.STEPS - 1) + [math.nan])
    for measure in (agreement.difference, benchmark.loss_difference):
        assert not agreement.Gap("anything", measure(broken, sound), 0.1).holds
    assert agreement.Check("anything", lambda: 1 / 0).run().has_failed


def test_a_trial_leaves_its_first_steps_out():
    lines = [(1, 50.0, 9), (2, 55.0, 3), (4, 57.0, 2), (6, 58.0, 2)]
    trial = Trial([{"step": n, "loss": 1, "tokens": 10 * n, "time": t, "memory_gib": m} for n, t, m in lines], 20.0)
    assert (trial.speeds, trial.memory_gib, trial.first_step_seconds) == ([10.0, 20.0], 3, 30.0)
