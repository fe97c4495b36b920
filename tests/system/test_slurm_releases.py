"""All that reads Slurm's output, and all that the scripts ask of it, on Debian 12's release and a current one."""

import json
import os
from pathlib import Path

import pytest

from oellm.cluster.monitoring.continuation import ThisJob
from oellm.cluster.submitting.queueing import enqueue
from oellm.cluster.submitting.submission import Submission
from tests.cluster.in_process import in_process
from tests.support.commands import oellm
from tests.system import slurm_cluster
from tests.system import test_node_faults as node_faults
from tests.system import test_slurm_faults as slurm_faults
from tests.system.conftest import lacking
from tests.system.slurm_cluster import wait_for
from tests.system.stand_in import login_node, outcome, stand_in, submit  # noqa: F401

NEWER = Path(os.environ.get("OELLM_NEWER_SLURM") or Path.home() / ".cache/oellm-ci/slurm")
WAIT = "touch started; until [ -e go ]; do sleep 0.1; done"
only_newer = pytest.mark.parametrize("slurm", ["newer"], indirect=True)


@pytest.fixture(scope="module", params=["installed", "newer"])
def slurm(request):
    if slurm_cluster.missing() or os.geteuid():
        lacking("the test Slurm needs root, and the packages that .ci/run installs")
    if request.param == "newer" and not NEWER.is_dir():
        lacking(f"there is no current Slurm: `.ci/newer-slurm {NEWER}` gives it")
    with slurm_cluster.running(NEWER if request.param == "newer" else None) as cluster:
        year = int(cluster.run("sinfo", "--version").split()[1].split(".")[0])
        assert request.param != "newer" or year >= 24
        yield cluster


def ask(*words):
    return json.loads(in_process(*words, "--json").stdout)


def test_the_daily_commands_read_a_running_chain(slurm, tiny_job):
    stand_in(f"{WAIT}; exit 1")
    job = tiny_job({"training.device": "cpu"})
    submitted = submit(job, "--chain=2", "--gpus-per-node=3", "--nproc=1", "-c5", "--account=project")
    wait_for(Path("started").exists, "the job")
    held = submit(tiny_job(name="held"), "--hold")

    (report,) = ask("status", "run")
    running, waiting = report["jobs"]
    assert (report["state"], running["nodes"], waiting["id"]) == ("running", 1, submitted["jobs"][1])
    assert 0 < running["seconds_left"] <= 1200
    assert "you hold it" in in_process("status", "held").stdout
    nodes = [(node["name"], node["gpus"], node["free_gpus"], node["cpus"], node["free_cpus"]) for node in ask("nodes")]
    assert nodes == [("n1", 4, 1, 8, 3), ("n2", 4, 4, 8, 8)]
    spent = wait_for(lambda: ask("usage")["accounts"].get("project"), "the accounting")
    assert spent["gpu_hours"] == pytest.approx(3 * spent["node_hours"])
    assert spent["cpu_hours"] == pytest.approx(5 * spent["node_hours"])
    usage = ask("usage")
    assert 0 <= usage["fair_share"]["project"] <= 1 and held["jobs"][0] in [job["job"] for job in usage["waiting"]]

    view = ThisJob(running["id"], 0, slurm.run("scontrol", "show", "job", running["id"]))
    assert (view.fact("TimeLimit"), view.is_cancelled, view.is_requeued) == ("00:20:00", False, False)
    slurm.run("scancel", running["id"])
    wait_for(lambda: slurm.queued() == held["jobs"], "the chain to end")
    assert outcome(submitted) == "cancelled"
    assert "Allocation" in oellm("logs", "run").stdout


@pytest.mark.parametrize("held_as", [[], ["State=SpecialExit"]])
def test_a_job_that_is_held_after_a_requeue_waits_and_can_be_stopped(slurm, tiny_job, held_as):
    stand_in(WAIT)
    (job,) = submit(tiny_job(), "--continue-by=requeue")["jobs"]
    wait_for(Path("started").exists, "the job")
    slurm.run("scontrol", "requeuehold", *held_as, job)
    wait_for(lambda: slurm.run("squeue", "--noheader", "--format=%T") != "COMPLETING", "the job to leave its node")
    assert ask("status", "run")[0]["state"] == "waiting"
    assert "Cancelled 1 waiting job" in in_process("stop", "run").stdout


def test_a_chain_that_is_used_up_adds_jobs_until_the_run_ends(slurm, tiny_job, monkeypatch):
    monkeypatch.setattr("oellm.cluster.submitting.submit.enqueue", lambda *arguments: enqueue(*arguments[:5], length=1))
    stand_in(f"[ -e once ] || {{ touch once; exit 1; }}; {node_faults.FINISH}")
    submitted = submit(tiny_job(), "--continue-by=chain")
    node_faults.run_to_the_end(slurm)
    assert (len(submitted["jobs"]), outcome(submitted)) == (1, "finished")
    jobs = Submission(Path(submitted["submission"])).jobs()
    assert len(jobs) == 3 and len(node_faults.nodes_tried()) == 2, "the third was spare, and is cancelled"
    assert ask("status", jobs[1])[0]["state"] == "finished"


def test_the_limits_of_a_partition_and_a_qos_are_read(slurm, tiny_job):
    job = tiny_job({"training.device": "cpu", "training.global_batch_size": None})

    def seconds():
        return ask("submit", job, "--dry-run", "--cluster=site.toml")["longest_seconds"]

    Path("site.toml").write_text('based_on = "local"\n[partitions.debug]\nmax_time = "24:00:00"\n')
    slurm.run("scontrol", "update", "PartitionName=debug", "MaxTime=180")
    try:
        assert seconds() == 3 * 3600
        slurm.run("sacctmgr", "-i", "modify", "qos", "normal", "set", "MaxWall=120")
        assert seconds() == 2 * 3600
    finally:
        slurm.run("sacctmgr", "-i", "modify", "qos", "normal", "set", "MaxWall=-1", check=False)
        slurm.run("scontrol", "update", "PartitionName=debug", "MaxTime=UNLIMITED")
    assert "--partition=urgent" in in_process("submit", job, "--dry-run", "--cluster=site.toml", "-purgent").stdout


@only_newer
@pytest.mark.parametrize("way", [node_faults.CHAIN, node_faults.REQUEUE])
def test_a_faulty_node_is_left(slurm, tiny_job, way):
    node_faults.test_a_run_leaves_a_node_that_cannot_start_the_container(slurm, tiny_job, way)


@only_newer
@pytest.mark.parametrize(
    "scenario",
    [
        node_faults.test_a_run_stays_off_a_node_that_it_has_lost,
        node_faults.test_a_node_is_named_and_not_excluded_where_too_few_would_be_left,
        slurm_faults.test_jobs_whose_sbatch_timed_out_are_found,
        slurm_faults.test_a_chain_knows_a_failed_job_from_a_cancelled_one_under_any_name,
        slurm_faults.test_a_wrapper_that_is_given_to_sbatch_inside_a_job_runs,
        slurm_faults.test_the_ranks_get_the_scripts_variables_whatever_sbatch_exports,
    ],
)
def test_the_scripts_do_as_on_the_older_release(slurm, tiny_job, scenario):
    scenario(slurm, tiny_job)


@only_newer
def test_a_job_gets_its_share_of_a_node(slurm, tiny_job, tmp_path):
    share = ("cuda13", ["--gpus-per-node=3"], "6", "gpu:3")
    slurm_faults.test_a_job_gets_its_share_of_a_node_that_no_profile_describes(slurm, tiny_job, tmp_path, *share)


@only_newer
def test_a_refusal_and_a_lost_daemon_are_told_apart(slurm, tiny_job):
    assert "nvalid partition" in in_process("submit", tiny_job(), "--partition=nowhere", code=2).stderr
    slurm.stop_daemon("slurmdbd")
    try:
        assert "Slurm's accounting is down" in in_process("usage").stderr
    finally:
        slurm.start_accounting()
    slurm.stop_daemon("slurmctld")
    try:
        assert "Slurm's controller does not answer" in in_process("nodes", code=1).stderr
    finally:
        slurm.start_controller()
