"""Jobs that follow their estimate, on a real Slurm. A script stands in for Apptainer, so no image is needed."""

import json
from pathlib import Path

import pytest

from oellm.cluster.slurm.durations import parse_duration
from tests.cluster.in_process import in_process
from tests.cluster.test_submit import header
from tests.support.jobs import status
from tests.system.slurm_cluster import wait_for
from tests.system.stand_in import REAL, login_node, outcome, stand_in, write_program  # noqa: F401

CPUS = "gpus_per_node = 0\ncpus_per_node = 1\n"
# Each allocation notes its limit. In the first ones, the time is up before a step is done.
TRAIN = """squeue -h -j $SLURM_JOB_ID -o %l >>limits
if [ $(wc -l <limits) -le {short} ]; then
    scancel --batch --signal=USR1 $SLURM_JOB_ID
    until grep -qs "$SLURM_JOB_ID.${{SLURM_RESTART_COUNT:-0}}" run/STOP; do sleep 0.1; done
    exit 0
fi"""
FINISH = """echo '{"format_version": 1, "state": "finished", "step": 2}' >run/status.json"""


def site(monkeypatch, text):
    Path("site.toml").write_text(f"may_be_one_machine = true\nstack = 'cpu'\n{text}")
    monkeypatch.setenv("CLUSTER", "site.toml")


def run_to_its_end(slurm, job, short, last=FINISH):
    """The minutes of each allocation."""
    stand_in(train=f"{TRAIN.format(short=short)}\n{last}")
    submitted = json.loads(in_process("submit", job, "--mem=1G", "--max-tries=9", "--json").stdout)

    def is_over():
        for waiting in slurm.run("squeue", "-h", "-o", "%i %r").splitlines():
            if waiting.endswith("BeginTime"):  # The pause after a requeue.
                slurm.run("scontrol", "update", f"JobId={waiting.split()[0]}", "StartTime=now", check=False)
        return not slurm.queued()

    wait_for(is_over, "the run", seconds=600)
    assert (outcome(submitted), status(Path("run"))["state"]) == ("finished", "finished")
    return [parse_duration(limit) // 60 for limit in Path("limits").read_text().split()]


def test_a_chain_that_is_used_up_goes_on(slurm, tiny_job, monkeypatch):
    site(monkeypatch, f"[partitions.debug]\nmax_time = '4:00:00'\nmax_jobs = 2\n{CPUS}")
    assert run_to_its_end(slurm, tiny_job({"training.steps": 2}), short=2, last=f'{REAL} "$@"') == [20, 80, 240]


def test_where_jobs_cannot_submit_the_spare_ones_finish_the_run(slurm, tiny_job, monkeypatch):
    site(monkeypatch, f"jobs_can_submit = false\n[partitions.debug]\n{CPUS}")
    write_program("sbatch", f'[ -z "$SLURM_JOB_ID" ] || touch forbidden\nexec {slurm.folder}/bin/sbatch "$@"')
    assert run_to_its_end(slurm, tiny_job({"training.steps": 2}), short=2) == [20, 80, 320]
    assert not Path("forbidden").exists() and "sbatch " not in next(Path("run").rglob("job.sh")).read_text()


def test_a_requeued_job_gets_more_time(slurm, tiny_job, monkeypatch):
    site(monkeypatch, f"continue_by = 'requeue'\n[partitions.debug]\n{CPUS}")
    assert run_to_its_end(slurm, tiny_job({"training.steps": 2}), short=1) == [20, 80]


def dry_run(*words, code=0):
    return in_process("submit", "--dry-run", *words, code=code)


@pytest.fixture
def short_partition(slurm):
    slurm.run("scontrol", "create", "PartitionName=short", "Nodes=n[1-2]", "MaxTime=60")
    yield
    slurm.run("scancel", "--partition=short")
    wait_for(lambda: not slurm.queued(), "the queue to empty")
    slurm.run("scontrol", "delete", "PartitionName=short")


def test_slurms_limits_beat_the_profiles(slurm, tiny_job, monkeypatch, short_partition):
    def minutes(*options):
        return [limit // 60 for limit in json.loads(dry_run(tiny_job(), "--json", *options).stdout)["time_limits"]]

    site(monkeypatch, f"[partitions.short]\nmax_time = '24:00:00'\nmax_jobs = 3\n{CPUS}")
    slurm.run("sacctmgr", "-i", "add", "qos", "brief", "MaxWall=30")
    slurm.run("sacctmgr", "-i", "add", "qos", "lifted", "MaxWall=200", "Flags=PartitionTimeLimit")
    assert minutes() == [20, 60, 60]
    assert minutes("--qos=brief") == [20, 30, 30]
    assert minutes("--qos=lifted") == [20, 80, 200]
    slurm.run("sbatch", "--hold", "--partition=short", "--wrap=true")
    assert minutes() == [20, 60]


def test_a_partition_that_slurm_knows_is_accepted(tiny_job):
    job = tiny_job({"training.global_batch_size": None})
    options = header(dry_run(job, "--cluster=juwels", "-p", "urgent", "--training.device=cpu").stdout)
    assert {"--partition": "urgent", "--gres": "gpu:4", "--cpus-per-task": "8"}.items() <= options.items()
    assert "Did you mean booster" in dry_run(job, "--cluster=juwels", "-p", "boster", code=2).stderr


def test_what_slurm_refuses_gives_way_to_the_next_choice(slurm, monkeypatch):
    slurm.stop_daemon("slurmctld")
    slurm.write_configuration("AccountingStorageEnforce=qos")
    slurm.start_controller()
    wait_for(lambda: set(slurm.run("sinfo", "-h", "-o", "%T").split()) == {"idle"}, "the nodes")
    gpus = "[partitions.debug]\ngpus_per_node = 4\ncpus_per_node = 8\nshared = true\n"
    export = ["export", "run", "--output=model"]
    site(monkeypatch, f"{gpus}[partitions.urgent]\n{CPUS}default_qos = ['not-yours', 'normal']")
    assert {"--partition": "urgent", "--qos": "normal"}.items() <= header(dry_run(*export).stdout).items()
    site(monkeypatch, f"{gpus}[partitions.gone]\n{CPUS}")
    result = dry_run(*export)
    assert {"--partition": "debug", "--gres": "gpu:1"}.items() <= header(result.stdout).items()
    assert "not to gone" in result.stderr
    assert "only debug, gone, urgent" in dry_run("-p", "elsewhere", *export, code=2).stderr

    said = in_process("doctor", code=1).stdout  # The stand-in image has torch for CPUs only.
    assert "slurm      ok     debug takes your jobs" in said and "slurm      note   gone takes no job" in said
    site(monkeypatch, gpus.replace("= 8", "= 9"))
    assert "slurm      FAILED debug takes no job" in in_process("doctor", code=1).stdout
