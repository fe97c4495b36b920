"""Every cluster command, against a real Slurm and the real image."""

import json
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support.commands import OELLM, ROOT, environment, run
from tests.support.jobs import losses, status
from tests.system.slurm_cluster import wait_for

HOSTILE = "a b 'c' \"d\" $(touch pwned) `touch pwned` 100%j #e"


def report(login, *names):
    return json.loads(login("status", *names, "--json").stdout)


def test_watching_and_stopping_a_run(slurm, login, tiny_job, tmp_path):
    job, gpus = tiny_job({"training.steps": 10**6, "training.device": "cpu"}), ["--gpus-per-node=3", "--nproc=1", "-c8"]
    queued = login("submit", job, "-N2", "-t", "30", *gpus, "--chain=3", "--mail-user=a@example.org")
    assert "3 GPU hours a job" in queued.stderr
    first = queued.stdout.split()[3].rstrip(",")
    assert "MailType=END,FAIL" in slurm.run("scontrol", "show", "job", first)
    assert f"Job {first} is queued" in login("submit", job, "-N2", code=2).stderr
    login("submit", tiny_job(name="second"))
    command = [*OELLM, "logs", "-f", first]
    with subprocess.Popen(command, env=environment(**login.env), stdout=subprocess.PIPE, text=True) as follower:
        wait_for(lambda: (tmp_path / "run/metrics.jsonl").exists() and len(losses(tmp_path / "run")) > 3, "steps")

        running, waiting = report(login)
        assert (running["state"], waiting["state"]) == ("running", "waiting")
        assert running["loss"] in losses(tmp_path / "run")
        assert running["seconds_left"] == pytest.approx(1e6 * 12 * 32 / running["tokens_per_second"], rel=0.01)
        assert "to its time limit" in login("status", job).stdout
        wait_for(lambda: "waits for free nodes" in login("status", "second").stdout, "Slurm's reason", seconds=90)
        nodes = json.loads(login("nodes", "--json").stdout)
        assert [(node["name"], node["gpus"], node["free_gpus"], node["free_cpus"]) for node in nodes] == [
            ("n1", 4, 0, 0),
            ("n2", 4, 0, 0),
        ]
        assert "waits with priority" in login("usage").stdout

        login("cancel", "second")
        login("stop", "run")
        followed, _ = follower.communicate(timeout=200)
    wait_for(lambda: not slurm.queued(), "the queue to empty")

    step = status(tmp_path / "run")["step"]
    assert (tmp_path / f"run/checkpoint/step-{step}").is_dir()
    assert f"Stopped at step {step} (user)" in followed
    assert login("logs", "run", "-n", "2").stdout.splitlines()[1:] == followed.splitlines()[-2:]
    assert [entry["state"] for entry in report(login, "run", "second")] == ["stopped", "cancelled"]
    assert "8 of 8 GPUs and 2 of 2 whole nodes are free" in login("nodes").stdout
    seconds = int(slurm.run("sacct", "-nPX", "-j", first, "-o", "ElapsedRaw"))
    gpus = slurm.run("sacct", "-nPX", "-j", first, "-o", "AllocTRES").split("gres/gpu=")[1].split(",")[0]
    usage = json.loads(login("usage", "--json").stdout)
    assert usage["accounts"]["root"]["gpu_hours"] == pytest.approx(int(gpus) * seconds / 3600, rel=0.1)
    assert 0 <= usage["fair_share"]["project"] <= 1


def test_the_wrapper_works_by_itself_and_its_run_is_scored(slurm, login, tiny_job, tmp_path):
    wrapper = ["sbatch", "--nodes=2", ROOT / "slurm/local.sh", tiny_job(), "--training.steps=4"]
    run(wrapper, env=login.env, cwd=tmp_path)
    wait_for(lambda: not slurm.queued(), "the job to end")
    assert [(entry["state"], entry["step"]) for entry in report(login)] == [("finished", 4)]
    assert "on 2 CPU rank(s)" in login("logs").stdout

    (tmp_path / "passages.jsonl").write_text('{"text": "the model learns"}\n{"text": "every token"}\n')
    login("submit", "benchmarks", "run", "run", "--lambada=passages.jsonl")
    wait_for(lambda: not slurm.queued(), "the benchmark")
    assert "perplexity" in login("logs").stdout


def test_odd_names_stay_text_and_links_are_bound(slurm, login, tiny_job, tokens, tmp_path):
    # Apptainer binds neither of these places by itself.
    with tempfile.TemporaryDirectory(dir="/opt") as far, tempfile.TemporaryDirectory(dir="/opt") as farther:
        shutil.copytree(tokens, Path(farther, "real"))
        Path(far, "chunks").mkdir()
        for file in Path(farther, "real").glob("chunk_*"):
            Path(far, "chunks", file.name).symlink_to(file)
        (tmp_path / "link").symlink_to(Path(far, "chunks"))
        job = tiny_job({"data.chunks_dir": "link", "job.description": HOSTILE}, name=HOSTILE)
        job_id = json.loads(login("submit", job, "--comment", HOSTILE, "--json").stdout)["jobs"][0]
        assert slurm.run("squeue", "-h", "-j", job_id, "-o", "%j|%k") == f"{HOSTILE}|{HOSTILE}"
        wait_for(lambda: not slurm.queued(), "the job to end")
        assert "Nothing was queued" in login("submit", job).stderr
    assert "Finished at step 6" in login("logs", HOSTILE).stdout
    assert not list(tmp_path.rglob("pwned"))


def test_tokenize_runs_as_an_array(slurm, login, byte_tokenizer, tokens, tmp_path):
    arguments = ["tokenize", tokens.parent / "text.jsonl", "--tokenizer", byte_tokenizer, "--chunk-mb=0.001"]
    login("submit", "--shards=3", *arguments, "--output", "queued")
    login(*arguments, "--output", "direct")
    wait_for(lambda: not slurm.queued(), "the array to end")
    queued, direct = (json.loads((tmp_path / name / "manifest.json").read_text()) for name in ("queued", "direct"))
    assert len(queued["chunks"]) > 3
    assert queued["chunks"] == direct["chunks"]
    assert login("logs").stdout.count("==> ") == 3


def test_the_doctor_checks_two_nodes(slurm, login, tiny_job):
    login("submit", "--nodes=2", "doctor", tiny_job())
    wait_for(lambda: not slurm.queued(), "the doctor", seconds=600)
    log = login("logs", "--lines=1000").stdout
    assert "FAILED" not in log
    assert log.count("compile    ok") == log.count("over 2 rank(s) on 2 node(s) with gloo") == 2


def test_tune_measures_on_two_nodes_and_leaves_nothing(slurm, login, tiny_job, tmp_path):
    login("submit", "--nodes=2", "tune", tiny_job({"training.global_batch_size": 2, "training.local_batch_size": 1}))
    wait_for(lambda: not slurm.queued(), "the trials", seconds=600)
    log = login("logs", "--lines=1000").stdout
    assert "1 replica(s)" in log and "2 replica(s)" in log and log.count("global_batch_size = 2") == 1
    assert "error" not in log and not [*tmp_path.glob(".tune-*"), *tmp_path.glob("run")]


@pytest.mark.parametrize("way", ["srun", "salloc"])
def test_a_shell_opens_in_the_image_on_a_node(login, tmp_path, way):
    (tmp_path / "site.toml").write_text(f'based_on = "local"\ninteractive = "{way}"')
    script = 'echo "$SLURMD_NODENAME $(command -v oellm)"; exit 7'
    assert "n1 /opt/oellm/venv/bin/oellm" in login("shell", "--cluster=site.toml", input=script, code=7).stdout


def test_slurms_refusal_is_passed_on_and_nothing_is_left(login, tiny_job, tmp_path):
    assert "nvalid partition" in login("submit", tiny_job(), "--partition=nowhere", code=2).stderr
    assert not (tmp_path / "run").exists()


def test_commands_say_plainly_that_slurm_is_down(slurm, login, tiny_job):
    login("submit", tiny_job(), "--hold")
    slurm.stop_daemon("slurmdbd")
    assert "Your hours are unknown: Slurm's accounting is down" in login("usage").stderr
    slurm.start_accounting()
    slurm.stop_daemon("slurmctld")
    try:
        commands = {"status": ["status"], "nodes": ["nodes"], "cancel": ["cancel", "run"], "stop": ["stop", "run"]}
        commands["submit"] = ["submit", tiny_job(name="second")]
        env = environment(**login.env)
        started = {
            name: subprocess.Popen([*OELLM, *words], env=env, cwd=login.env["OELLM_HOME"], stderr=subprocess.PIPE)
            for name, words in commands.items()
        }
        for name, process in started.items():
            assert b"Slurm's controller does not answer" in process.communicate()[1]
            assert process.returncode == (0 if name in ("status", "stop") else 1)
    finally:
        slurm.start_controller()
