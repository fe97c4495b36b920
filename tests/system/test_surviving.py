"""Two-node runs on a real Slurm, which finish whatever happens to their allocations."""

import contextlib
import json
import os
import shlex
import signal
from pathlib import Path

import pytest

from tests.support.commands import oellm
from tests.support.jobs import TINY, losses, status, write_job
from tests.system.slurm_cluster import wait_for

LONG = {"training.steps": 100, "training.global_batch_size": 4, "checkpoint.interval": 10}
TWO_NODES = ["--nodes=2", "--time=20", "--json"]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, byte_tokenizer, tokens):
    folder = tmp_path_factory.mktemp("unbroken")
    paths = {"job.dump_folder": folder, "model.tokenizer_path": byte_tokenizer, "data.chunks_dir": tokens}
    as_on_two_nodes = {"parallelism.data_parallel_replicate_degree": 2}  # The split decides the order of sums.
    oellm("train", write_job(folder / "job.toml", {**TINY, **LONG, **paths, **as_on_two_nodes}), "--nproc=2")
    return losses(folder)


def submit(login, job, *options):
    return json.loads(login("submit", job, *TWO_NODES, *options).stdout)


def record(submitted, name):
    return json.loads(Path(submitted["submission"], f"{name}.json").read_text())


def is_rank(pid):
    with contextlib.suppress(OSError):  # It may have ended since it was listed.
        return b"training.worker" in Path(f"/proc/{pid}/cmdline").read_bytes()
    return False


@contextlib.contextmanager
def held(slurm, run, submitted, try_number, step):
    """Freezes the ranks once that try is past `step`, so that the run's length does not depend on Slurm's clock."""

    def is_there():
        with contextlib.suppress(FileNotFoundError):
            allocation = [entry["allocation"] for entry in record(submitted, "tries")["tries"]][try_number - 1 :]
            return status(run)["allocation"] in allocation and status(run)["step"] > step
        return False

    wait_for(is_there, f"step {step}")
    ranks = [pid for pid in slurm.processes() if is_rank(pid)]
    assert len(ranks) == 2
    for pid in ranks:
        os.kill(pid, signal.SIGSTOP)
    yield status(run)["allocation"].split(".")[0]
    for pid in ranks:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)


@pytest.mark.parametrize("way", ["requeue", "chain"])
def test_three_allocations_give_the_losses_of_an_unbroken_run(slurm, login, tiny_job, tmp_path, unbroken, way):
    run, job = tmp_path / "run", tiny_job({**LONG, "checkpoint.interval": 1000})
    submitted = submit(login, job, f"--continue-by={way}")
    job.write_text("an edit that must not reach the queued job")

    with held(slurm, run, submitted, 1, 3) as job_id:
        slurm.run("scontrol", "update", f"JobId={job_id}", "TimeLimit=5")  # Slurm's warning is now due.
        wait_for((run / "STOP").exists, "the warning")
        assert json.loads((run / "STOP").read_text())["reason"] == "time_limit"
        slurm.run("scontrol", "update", f"JobId={job_id}", "TimeLimit=20")
    wait_for(lambda: status(run)["state"] == "stopped", "the first save")
    with held(slurm, run, submitted, 2, status(run)["step"] + 3):
        slurm.run("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=true")
        wait_for((run / "STOP").exists, "preemption")
        assert json.loads((run / "STOP").read_text())["reason"] == "preempted"
    wait_for(lambda: not slurm.queued(), "the run to end")

    assert status(run)["state"] == "finished"
    assert losses(run) == unbroken
    allocations = json.loads((run / "provenance.json").read_text())["allocations"]
    assert [entry["hardware"]["nodes"] for entry in allocations] == [2, 2, 2]
    assert len({entry["allocation"].split(".")[0] for entry in allocations}) == (1 if way == "requeue" else 3)
    assert not (run / "logs/metrics-superseded.jsonl").exists(), "no step was trained twice"


@pytest.mark.parametrize(("node", "way"), [("n2", "requeue"), ("n1", "chain")])
def test_a_run_outlives_its_node(slurm, login, tiny_job, tmp_path, unbroken, node, way):
    run = tmp_path / "run"
    submitted = submit(login, tiny_job(LONG), f"--continue-by={way}")
    with held(slurm, run, submitted, 1, 50):
        slurm.kill_node(node)
    wait_for(lambda: "State=DOWN" in slurm.run("scontrol", "show", "node", node), "Slurm to miss the node")
    slurm.start_node(node)
    wait_for(lambda: not slurm.queued(), "the run to end")

    assert status(run)["state"] == "finished"
    assert losses(run) == unbroken
    assert record(submitted, "tries")["tries"][-1]["from_step"] >= 40


CRASHES = """
import os

def crash(block, arguments):
    if os.environ.get("RANK") == "1":
        raise ValueError("it crashes")

def build_model(model, job):
    model.layers["0"].register_forward_pre_hook(crash)
    return model
"""


@pytest.mark.parametrize("way", ["requeue", "chain"])
def test_a_run_that_fails_at_once_is_tried_a_bounded_number_of_times(slurm, login, tiny_job, tmp_path, way):
    (tmp_path / "crashes.py").write_text(CRASHES)
    submitted = submit(
        login, tiny_job({"job.plugin": tmp_path / "crashes.py"}), f"--continue-by={way}", "--max-tries=2"
    )
    wait_for(lambda: not slurm.queued(), "the run to end")

    assert len(record(submitted, "tries")["tries"]) == 2
    assert record(submitted, "outcome")["outcome"] == "gave_up"
    (report,) = json.loads(login("status", "run", "--json").stdout)
    assert report["state"] == "failed"
    assert "Gave up" in report["message"]


def test_a_run_that_diverges_is_not_tried_again_and_can_be_rolled_back(slurm, login, tiny_job, tmp_path):
    submitted = submit(
        login, tiny_job({"optimizer.lr": 1e18, "optimizer.eps": 0.0}), "--continue-by=chain", "--chain=2"
    )
    wait_for(lambda: not slurm.queued(), "the run to end")
    assert len(record(submitted, "tries")["tries"]) == 1
    assert record(submitted, "outcome")["outcome"] == "diverged"

    _, *arguments = shlex.split(status(tmp_path / "run")["error"]["divergence"]["commands"][0])
    login(*arguments, "--optimizer.lr=3e-3", "--optimizer.eps=1e-8")  # A third of 1e18 would not do.
    wait_for(lambda: not slurm.queued(), "the rollback to end")
    assert status(tmp_path / "run-lower-lr")["state"] == "finished"


def test_a_misconfigured_run_is_not_tried_again(slurm, login, tiny_job, tokens, tmp_path):
    (tmp_path / "data").symlink_to(tokens)
    submitted = submit(login, tiny_job({"data.chunks_dir": tmp_path / "data"}), "--continue-by=chain", "--hold")
    (tmp_path / "data").unlink()
    slurm.run("scontrol", "release", submitted["jobs"][0])
    wait_for(lambda: not slurm.queued(), "the run to end")

    assert len(record(submitted, "tries")["tries"]) == 1
    assert record(submitted, "outcome")["outcome"] == "misconfigured"


def test_a_plain_scancel_ends_the_whole_chain(slurm, login, tiny_job, tmp_path):
    running = submit(login, tiny_job({"training.steps": 10**6}), "--continue-by=chain")
    waiting = submit(login, tiny_job(name="second"), "--chain=3", "--hold")
    wait_for(lambda: (tmp_path / "run/metrics.jsonl").exists() and losses(tmp_path / "run"), "a step")
    slurm.run("scancel", running["jobs"][0], waiting["jobs"][0])
    wait_for(lambda: not slurm.queued(), "the queue to empty")

    assert [record(submitted, "outcome")["outcome"] for submitted in (running, waiting)] == ["cancelled"] * 2
    assert len(record(running, "tries")["tries"]) == 1
    assert (status(tmp_path / "run")["state"], status(tmp_path / "run")["reason"]) == ("stopped", "user")
    assert not (tmp_path / "second/status.json").exists()
