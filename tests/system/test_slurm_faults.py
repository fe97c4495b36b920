"""A real Slurm that is slow, down, or asked twice. A script stands in for Apptainer, so no image is needed."""

import json
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from oellm.run.device import granted_gpus
from oellm.run.layout import Layout, read_layout
from tests.cluster.in_process import in_process
from tests.support.commands import OELLM, ROOT, oellm
from tests.support.jobs import status
from tests.system.slurm_cluster import stand_in_image, wait_for
from tests.system.stand_in import REAL, login_node, outcome, stand_in, submit, write_program  # noqa: F401


def test_of_two_submits_at_once_one_is_refused(slurm, tiny_job):
    write_program("sbatch", f'touch asked; until [ -e go ]; do sleep 0.1; done; exec {slurm.folder}/bin/sbatch "$@"')
    words = ["submit", tiny_job(), "--hold", "-c1"]
    with subprocess.Popen([*OELLM, *words]) as first:
        try:
            wait_for(Path("asked").exists, "sbatch")
            assert "Another command is submitting" in in_process(*words, code=2).stderr
        finally:
            Path("go").touch()
    assert (first.returncode, len(slurm.queued()), len(list(Path("run/slurm").iterdir()))) == (0, 1, 1)


def test_jobs_whose_sbatch_timed_out_are_found(slurm, tiny_job):
    complaint = "sbatch: error: Batch job submission failed: Socket timed out on send/recv operation"
    write_program("sbatch", f'{slurm.folder}/bin/sbatch "$@" >/dev/null; echo {complaint} >&2; exit 1')
    jobs = submit(tiny_job(name="a b|c"), "--hold", "--chain=3", "-c1")["jobs"]
    assert len(jobs) == 3 and jobs == sorted(slurm.queued(), key=int)


def test_a_job_that_a_killed_submit_left_does_not_train_beside_the_next(slurm, tiny_job):
    lost = submit(tiny_job(), "--hold")
    record = Path(lost["submission"], "submission.json")
    record.write_text(json.dumps({**json.loads(record.read_text()), "jobs": []}))
    again = submit(tiny_job(), "--hold")
    slurm.run("scontrol", "release", *lost["jobs"])
    wait_for(lambda: slurm.queued() == again["jobs"], "the lost job to leave")
    assert outcome(lost) == "replaced" and not Path("trained").exists()


def test_a_job_submitted_from_inside_a_job_runs(slurm, tiny_job):
    stand_in(train="env >trained; exit 2")
    inner = shlex.join([*OELLM, "submit", str(tiny_job()), "--mem=2G", "-c1"])
    subprocess.run(["sbatch", "--mem-per-cpu=500", "--gpus=1", "--ntasks=3", "--wrap", inner], check=True)
    wait_for(lambda: not slurm.queued(), "both jobs")
    seen = dict(line.split("=", 1) for line in Path("trained").read_text().splitlines() if "=" in line)
    assert seen["SLURM_STEP_NUM_TASKS"] == "1" and not seen.keys() & {"CUDA_VISIBLE_DEVICES", "SLURM_MEM_PER_CPU"}


@pytest.mark.parametrize("duplicate", [shutil.copytree, shutil.move])
def test_a_copied_or_moved_folder_has_none_of_the_originals_jobs(slurm, tiny_job, duplicate):
    submitted = submit(tiny_job(), "--hold")
    duplicate("run", "copy")
    for name in ("copy", next(Path("copy/slurm").glob("*/job.toml"))):
        assert json.loads(in_process("status", name, "--json").stdout)[0]["jobs"] == []
        assert "Nothing was stopped" in in_process("stop", name).stdout
        assert "no job to cancel" in in_process("cancel", name).stdout
    assert slurm.queued() == submitted["jobs"] and not list(Path().rglob("outcome.json"))
    assert submit(tiny_job(name="copy"), "--hold")["jobs"] != submitted["jobs"]


def test_a_chain_knows_a_failed_job_from_a_cancelled_one_under_any_name(slurm, tiny_job):
    stand_in(train="touch trained; exit 2", first="[ -e failed ] || { touch failed; exit 1; }")
    submitted = submit(tiny_job(name="lr0.1,wd0 'é' 100%j"), "--chain=2")
    wait_for(lambda: not slurm.queued(), "the chain")
    assert Path("trained").exists() and outcome(submitted) == "misconfigured"


def test_a_crash_while_the_controller_is_down_is_requeued(slurm, tiny_job):
    stand_in(train="echo >>trained; until [ -e crash ]; do sleep 0.1; done; exit 1")
    # The real one needs ten seconds to give up.
    write_program(
        "scontrol", f'[ ! -e down ] || {{ echo "$1" >>down; exit 1; }}; exec {slurm.folder}/bin/scontrol "$@"'
    )
    write_program("sleep", f"exec {shutil.which('sleep')} 0.2")
    submitted = submit(tiny_job(), "--continue-by=requeue", "--max-tries=2")
    wait_for(Path("trained").exists, "the job")
    slurm.stop_daemon("slurmctld")
    try:
        Path("down").touch()
        Path("crash").touch()
        wait_for(lambda: Path("down").read_text().count("requeue") > 1, "a second attempt")
    finally:
        slurm.start_controller()
        Path("down").unlink()
    wait_for(lambda: not slurm.queued(), "the second allocation")
    assert Path("trained").read_text() == "\n\n" and outcome(submitted) == "gave_up"


@pytest.mark.parametrize(
    ("stack", "options", "cores", "gres"),
    [
        ("cuda13", [], "8", "gpu:4"),
        ("cuda13", ["--gpus-per-node=3"], "6", "gpu:3"),
        ("cuda13", ["-c5"], "5", "gpu:4"),
        ("cuda13", ["--training.device=cpu", "--exclusive"], "8", "N/A"),
        ("cpu", [], "2", "N/A"),
    ],
)
def test_a_job_gets_its_share_of_a_node_that_no_profile_describes(
    slurm, tiny_job, tmp_path, stack, options, cores, gres
):
    image = stand_in_image(tmp_path / "other", stack)
    submit(tiny_job({"training.global_batch_size": None}), "--hold", f"--image={image}", *options)
    asked = slurm.run("squeue", "--noheader", "--format=%c %b").split()
    assert asked[0] == cores and asked[1].endswith(gres)


def test_a_job_ends_at_once_where_a_node_does_not_see_the_run(slurm, tiny_job, tmp_path):
    hide = f'exec unshare --mount bash -c \'mount -t tmpfs none {tmp_path}/run && exec /bin/sh "$@"\' - "$@"'
    write_program("sh", f'[ "$SLURMD_NODENAME" != n2 ] || {hide}\nexec /bin/sh "$@"')
    submitted = submit(tiny_job(), "--nodes=2")
    wait_for(lambda: not slurm.queued(), "the job")
    assert outcome(submitted) == "misconfigured" and not Path("trained").exists()
    assert "Not all of the job's nodes can see" in next(Path("run").rglob("*.log")).read_text()


def test_two_nodes_meet_at_one_address_on_a_port_that_only_the_user_knows(slurm, tiny_job, tmp_path):
    stand_in(train=f'until [ "$SLURMD_NODENAME" = n1 ] || [ -e go ]; do sleep 0.1; done; {REAL} "$@"')
    submit(tiny_job({"training.steps": 2}), "--nodes=2", "--continue-by=none")
    (note,) = wait_for(lambda: list(Path("run").glob(".meeting-*.json")), "the first node")
    assert note.stat().st_mode & 0o777 == 0o600
    port = json.loads(note.read_text())["port"]
    sockets = slurm.run("srun", "--mem=100", "ss", "-Hltn", f"sport = :{port}")
    assert [line.split()[3] for line in sockets.splitlines()] == [f"127.0.0.1:{port}"]
    Path("go").touch()
    wait_for(lambda: not slurm.queued(), "the run")
    assert status(tmp_path / "run")["state"] == "finished" and not note.exists()


def test_a_queued_branch_with_a_plugin_outlives_its_parents_checkpoint(slurm, tiny_job, tmp_path, monkeypatch):
    plugin = {"job.plugin": ROOT / "examples/plugin.py"}
    oellm("train", tiny_job({**plugin, "training.steps": 1}, name="parent"), env={"OELLM_CACHE_DIR": "other-cache"})
    monkeypatch.setenv("OELLM_CACHE_DIR", str(tmp_path / "cache"))
    stand_in(train=f'{REAL} "$@"')
    branch = tiny_job({**plugin, "checkpoint.initial_load_path": tmp_path / "parent", "training.steps": 2})
    submitted = submit(branch, "--hold", "--continue-by=none")
    shutil.rmtree("parent/checkpoint")
    slurm.run("scontrol", "release", *submitted["jobs"])
    wait_for(lambda: not slurm.queued(), "the branch")
    assert outcome(submitted) == "finished"


def test_a_wrapper_that_is_given_to_sbatch_inside_a_job_runs(slurm, tiny_job):
    stand_in(train="env >trained; exit 2")
    inner = shlex.join(["sbatch", "--mem=2G", str(ROOT / "slurm/local.sh"), str(tiny_job())])
    outer = f"SLURM_RESTART_COUNT=2 srun --ntasks=1 --cpus-per-task=3 {inner}"
    subprocess.run(["sbatch", "--mem-per-cpu=500", "--gpus=1", "--cpus-per-task=3", "--wrap", outer], check=True)
    wait_for(lambda: not slurm.queued(), "both jobs")
    seen = dict(line.split("=", 1) for line in Path("trained").read_text().splitlines() if "=" in line)
    assert not granted_gpus(seen) and "SLURM_MEM_PER_CPU" not in seen
    assert read_layout(seen) == Layout(f"{seen['SLURM_JOB_ID']}.0")


def test_the_ranks_get_the_scripts_variables_whatever_sbatch_exports(slurm, tiny_job):
    stand_in(train="env >trained; exit 2")
    submit(tiny_job(), "--export=PATH,PYTHONPATH")
    wait_for(lambda: not slurm.queued(), "the job")
    assert "MASTER_ADDR=127.0.0.1" in Path("trained").read_text().splitlines()
