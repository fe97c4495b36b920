"""`submit --dry-run`, which needs neither Slurm nor an image."""

import json
import os
import sys
from pathlib import Path

import pytest

from oellm.cluster.slurm.inherited import variables_to_hide
from oellm.cluster.submitting.launched_job import load_launched_job
from oellm.config.cluster_paths import read_cluster_paths
from tests.cluster.in_process import in_process
from tests.support.commands import ROOT, oellm, refusal, run
from tests.system.slurm_cluster import stand_in_image

SITES = ["juwels", "jupiter", "capella", "leonardo", "lonestar6", "marenostrum5", "neuronic", "local"]
SHELLCHECK = Path(sys.executable).with_name("shellcheck")


def header(script):
    lines = [line.removeprefix("#SBATCH ") for line in script.splitlines() if line.startswith("#SBATCH")]
    return {name: value for name, _, value in (line.partition("=") for line in lines)}


# From the sites' documentation, not from the profiles.
@pytest.mark.parametrize(
    ("site", "required", "refused", "lines"),
    [
        (
            "juwels",
            {"--gres": "gpu:4", "--cpus-per-task": "48", "--threads-per-core": "1"},
            ["--requeue"],
            ["%%.*}i\n", "NCCL_IB_TIMEOUT=22"],
        ),
        (
            "jupiter",
            {"--partition": "booster"},
            ["--requeue", "--constraint"],
            ["=0,1,2,3", "(/e"],
        ),
        ("capella", {"--nodes": "1", "--cpus-per-task": "56", "--mem": "773000M"}, [], ["(singularity run"]),
        (
            "leonardo",
            {"--partition": "boost_usr_prod", "--gres": "gpu:4", "--cpus-per-task": "32"},
            [],
            ["/leonardo_work"],
        ),
        (
            "lonestar6",
            {"--nodes": "1", "--ntasks-per-node": "1"},
            ["--gres", "--gpus-per-task", "--mem", "--export", "--requeue"],
            ["module load tacc-apptainer"],
        ),
        (
            "marenostrum5",
            {"--partition": "acc", "--qos": "acc_ehpc", "--gres": "gpu:4", "--cpus-per-task": "80"},
            [],
            ["module load singularity", "(/gpfs"],
        ),
        ("neuronic", {"--gres": "gpu:8", "--cpus-per-task": "104", "--mem": "480000M"}, [], ["/n/fs"]),
    ],
)
def test_scripts_obey_their_site(dry_run, site, required, refused, lines):
    for script in (dry_run(site).stdout, (ROOT / f"slurm/{site}.sh").read_text()):
        assert required.items() <= header(script).items()
        assert not header(script).keys() & set(refused)
        assert all(line in script for line in lines)
        assert "scontrol requeue" not in script
        assert not any(line.startswith("sbatch") for line in script.splitlines())


def test_every_script_passes_shellcheck(dry_run, byte_tokenizer, tmp_path):
    odd = {"job.dump_folder": tmp_path / "it's $(odd) `here`"}
    scripts = [dry_run(site, "--mail-user=a@example.org", settings=odd).stdout for site in SITES]
    tokenize = ["--shards=2", "tokenize", "$HOME's*.jsonl", "--tokenizer", byte_tokenizer, "--output=tokens"]
    scripts.append(oellm("submit", "--cluster=juwels", "--dry-run", *tokenize).stdout)
    for number, script in enumerate(scripts):
        (tmp_path / f"{number}.sh").write_text(script)
    run([SHELLCHECK, *tmp_path.glob("*.sh")])


def test_shared_nodes_are_asked_for_in_proportion(dry_run):
    result = dry_run("capella", "--gpus-per-node=1", "--time=2:00:00", "--chain=3")
    assert {"--cpus-per-task": "14", "--mem": "193250M"}.items() <= header(result.stdout).items()
    assert "2 GPU hours a job, in up to 3 jobs (6 GPU hours at most)" in result.stderr


def test_options_for_sbatch_are_passed_on_in_any_spelling(dry_run):
    options = ["-N2", "-t", "90", "-Aproject", "--exclude", "n[1-3]", "--exclusive", "--gres=gpu:2", "-J", "a b"]
    result = dry_run("juwels", *options, "--optimizer.lr", "1e-3", "--mail-user", "a@example.org")
    expected = {"--nodes": "2", "--time": "01:30:00", "--account": "project", "--exclude": '"n[1-3]"'}
    expected |= {"--exclusive": "", "--gres": "gpu:2", "--job-name": '"a b"', "--mail-type": "END,FAIL"}
    assert expected.items() <= header(result.stdout).items()
    assert "--nproc=2" in result.stdout


@pytest.mark.parametrize(
    ("site", "options", "complaint"),
    [
        ("jupiter", ["--time=13:00:00"], "allows 12:00:00"),
        ("jupiter", ["--continue-by=requeue"], "refuses requeueing"),
        ("jupiter", ["-C", "gpu"], "refuses jobs with --constraint"),
        ("jupiter", ["-p", "develbooster", "--chain=5"], "queue 4 jobs"),
        ("lonestar6", ["--gpus-per-node=4"], "takes 1 to 3"),
        ("lonestar6", ["--mem=1G"], "refuses jobs with --mem"),
        ("lonestar6", ["-p", "gpu-h100", "-N2"], "takes 1 to 1"),
        ("leonardo", ["--nodes=65"], "boost_qos_bprod"),
        ("leonardo", ["--qos=boost_qos_dbg", "--time=31"], "allows 00:30:00"),
        ("juwels", ["--partition=boster"], "Did you mean booster"),
        ("juwels", ["--time=soon"], "--time must be"),
        ("juwels", ["--dryrun"], "Did you mean --dry-run"),
        ("juwels", ["--ntasks=8"], "one task on each node"),
        ("juwels", ["--signal=USR1"], "B:USR1@SECONDS"),
        ("juwels", ["--comment", "a\nb"], "line break"),
        ("juwels", ["-N3", "--training.global_batch_size=16"], "multiple of 24"),
        ("juwels", ["--training.stpes=3"], "Did you mean training.steps"),
        ("jupiter", ["--job.dump_folder=/p/scratch/run"], "compute nodes lack"),
        ("jewels", [], "Did you mean juwels"),
    ],
)
def test_what_cannot_work_is_refused(dry_run, site, options, complaint):
    assert complaint in dry_run(site, *options, code=2).stderr


def test_a_dry_run_only_warns_of_what_it_cannot_see(dry_run, tmp_path):
    far = {
        "data.chunks_dir": "/p/data/tokens",
        "model.tokenizer_path": "/p/neox",
        "job.dump_folder": "/p/scratch/x/run",
    }
    result = dry_run("juwels", settings=far)
    assert all(word in result.stderr for word in ("no image", "needs an account", "/p/neox", "after 90 days"))
    assert result.stdout.startswith("#!/bin/bash")
    assert not Path("/p/scratch/x").exists()
    assert "multiple of 8" in dry_run("juwels", "--training.global_batch_size=6", settings=far, code=2).stderr


def test_a_job_that_will_not_fit_draws_a_warning(dry_run):
    warnings = dry_run("juwels", "--model.dim=16384", "--model.hidden_dim=200000").stderr
    assert "will probably not fit" in warnings and "training.global_batch_size = 8" in warnings


def test_a_local_job_refuses_to_promise_json(tiny_job):
    result = in_process("submit", tiny_job(), "--local", "--dry-run", "--json", code=2)
    assert "takes no --json" in result.stderr


def test_a_site_refuses_a_run_on_node_local_storage(tiny_job, monkeypatch):
    def submit(folder, *options, **more):
        job = tiny_job({"training.global_batch_size": None, "job.dump_folder": folder})
        return in_process("submit", job, "--dry-run", *options, **more).stderr

    assert "stay on its node" in submit("/scratch/run", "--cluster=neuronic", code=2)
    assert "warning: /tmp/some-run is on node-local" in submit("/tmp/some-run", "--cluster=local")
    monkeypatch.setenv("SYSTEMNAME", "juwels")
    assert "stay on its node" in submit("/tmp/some-run", code=2)


FAR = {"data.chunks_dir": "/p/data/tokens", "model.tokenizer_path": "/p/neox", "training.global_batch_size": None}


@pytest.mark.parametrize("absent", [["data.chunks_dir"], ["model.tokenizer_path"], list(FAR)])
@pytest.mark.parametrize("where", ["--cluster=juwels", "--local"])
@pytest.mark.parametrize(
    ("mistake", "complaint"),
    [
        ("--model.flavor=nonsense", "nonsense"),
        ("--model.n_kv_heads=3", "n_kv_heads"),
        ("--compile.components=all", "compile.components"),
        ("--job.dump_folder=runs/${USER}", "expands no variables"),
    ],
)
def test_a_dry_run_finds_the_mistakes_that_need_no_file(tiny_job, absent, where, mistake, complaint):
    job = tiny_job({"training.global_batch_size": None, **{key: FAR[key] for key in absent}})
    assert complaint in in_process("submit", job, where, "--dry-run", mistake, code=2).stderr


def test_a_dry_run_needs_neither_the_parent_nor_the_plugin(tiny_job):
    def dry_run(*flags, **options):
        job = tiny_job({"training.global_batch_size": None})
        return in_process("submit", job, "--cluster=juwels", "--dry-run", *flags, **options).stderr

    parent = "--checkpoint.initial_load_path=/p/runs/first"
    assert "/p/runs/first is not on this machine" in dry_run(parent)
    assert "/p/mine.py is not on this machine" in dry_run("--job.plugin=/p/mine.py", "--plugin.gain=2")
    assert "nonsense" in dry_run(parent, "--model.flavor=nonsense", code=2)


def test_a_dry_run_forgives_only_that_an_absent_input_cannot_be_opened(tiny_job, tmp_path):
    def dry_run(settings, **options):
        job = tiny_job({"training.global_batch_size": None, **settings})
        return in_process("submit", job, "--cluster=juwels", "--dry-run", **options).stderr

    assert "/p/held is not on this machine" in dry_run({"validation.data_prefix": "/p/held/part-*"})
    assert "/p/own.jsonl is not on this machine" in dry_run({"benchmarks.lambada_path": "/p/own.jsonl"})
    # The name of the absent file is part of this message, which is about a folder that is here.
    (tmp_path / "tokens-empty").mkdir()
    settings = {"data.chunks_dir": str(tmp_path / "tokens-empty"), "validation.data_prefix": str(tmp_path / "tokens-e")}
    assert "data.chunks_dir cannot be read" in dry_run(settings, code=2)


def test_on_the_cluster_itself_a_dry_run_refuses_a_missing_path(tiny_job, monkeypatch):
    job = tiny_job(FAR)
    assert "not on this machine" in in_process("submit", job, "--cluster=juwels", "--dry-run").stderr
    monkeypatch.setenv("SYSTEMNAME", "juwels")
    assert "/p/neox" in in_process("submit", job, "--dry-run", code=2).stderr


def test_dozens_of_epochs_on_a_cluster_must_be_meant(tiny_job):
    job = tiny_job({"training.global_batch_size": None, "training.steps": 10**6})
    for words in (["submit", job, "--dry-run", "--cluster=juwels"], ["check", job, "--cluster=juwels"]):
        assert "training.max_epochs is not set" in in_process(*words, code=2).stderr
        in_process(*words, "--training.max_epochs=1e6")
        in_process(*words, "--training.steps=1000")  # Seventy epochs of a first try.
    in_process("check", job, "--cluster=local")
    assert "training.max_epochs is 2" in in_process("check", job, "--training.max_epochs=2", code=2).stderr


def test_an_image_for_a_newer_driver_must_be_named(tiny_job, tmp_path):
    image = stand_in_image(tmp_path / "titan_leonardo_0.2.1.sif", "cuda13", "x86_64")
    words = ["submit", tiny_job({"training.global_batch_size": None}), "--cluster=leonardo", "--dry-run"]
    assert "--stack cuda12" in in_process(*words, code=2).stderr
    assert str(image) in in_process(*words, f"--image={image}").stdout
    image.rename(tmp_path / "titan_juwels_0.2.1.sif")
    assert "which juwels may lack" in in_process(*words, "--cluster=juwels").stderr


def test_a_job_inherits_no_other_jobs_shape(monkeypatch):
    kept = {"SLURM_CONF", "SLURM_JWT", "HF_TOKEN", "SBATCH_RESERVATION"}
    of_a_login = {"SLURM_CPU_BIND", "MASTER_PORT", "TMPDIR"}
    never = {"SLURM_MEM_PER_CPU", "SRUN_CPUS_PER_TASK", "SBATCH_MEM_PER_CPU", "SBATCH_ARRAY_INX", "SBATCH_GPUS"}
    monkeypatch.setattr(os, "environ", dict.fromkeys(kept | of_a_login | never, "1"))
    assert os.environ.keys() - set(variables_to_hide({"--mem": "1G"}, [])) == kept | of_a_login
    os.environ["SLURM_JOB_ID"] = "7"
    assert os.environ.keys() - set(variables_to_hide({"--mem": "1G"}, [])) == kept


def test_a_run_without_checkpoints_is_not_continued(dry_run):
    result = dry_run("local", "--checkpoint.enable=false", "--json")
    assert json.loads(result.stdout)["continue_by"] == "none"
    assert "start again from nothing" in result.stderr


def test_a_real_submission_needs_a_whole_image(tiny_job, tmp_path):
    assert "make build CLUSTER=juwels" in refusal("submit", tiny_job(), "--cluster=juwels")
    (tmp_path / "cut.sif").write_bytes(b"#!/usr/bin/env run-singularity\n\0SIF_MAGIC")
    assert "not a whole SIF" in refusal("submit", tiny_job(), "--image=cut.sif")


@pytest.mark.parametrize(
    ("site", "start"),
    [("capella", "srun --job-name"), ("juwels", "salloc --job-name"), ("lonestar6", "idev -p gpu-a100 -N 1 -n 1 -t")],
)
def test_a_shell_is_allocated_the_sites_way(site, start):
    assert oellm("shell", "--cluster", site, "--dry-run").stdout.startswith(start)


def test_commands_get_the_gpus_and_nodes_that_they_use(tiny_job, tokens):
    def script(*words, **options):
        return in_process("submit", "--cluster=capella", "--dry-run", *words, **options)

    tuning = script("--nodes=2", "tune", tiny_job(), "--steps=6").stdout
    assert {"--nodes": "2", "--gres": "gpu:4"}.items() <= header(tuning).items()
    assert str(tokens) in tuning and tuning.endswith("run.toml --steps=6\n")
    others = (["gpu-check"], ["export", "run", "--output=model"])
    assert [header(script(*words).stdout)["--gres"] for words in others] == ["gpu:4", "gpu:1"]
    assert "nonsense" in script("tune", tiny_job(), "--model.flavor=nonsense", code=2).stderr
    assert "runs on one node" in script("--nodes=2", "gpu-check", code=2).stderr


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("export run --outptu model", "--output"),
        ("benchmarks run run --limit=none", "--limit"),
        ("benchmarks score run", "No such command"),
        ("data", "No such command"),
        ("tune", "Give one job file"),
        ("--nproc=2 generate run", "--nproc"),
        ("--dataset=slim generate run", "--dataset has no meaning"),
    ],
)
def test_a_slip_in_a_command_is_named_before_it_queues(words, complaint):
    assert complaint in in_process("submit", "--cluster=capella", "--dry-run", *words.split(), code=2).stderr


def test_a_queued_command_needs_what_its_path_parameters_name(tmp_path, monkeypatch):
    for name in ("model", "words"):
        (tmp_path / name).mkdir()
    (tmp_path / "passages.jsonl").touch()
    needed = []
    monkeypatch.setattr("oellm.cli.submit.run_locally", lambda words, paths, *_: needed.append(set(paths)))
    in_process("submit", "--local", "--dry-run", "generate", "model", "--prompt", "words", code=None)
    scoring = ["benchmarks", "run", "model", "--lambada=passages.jsonl", "--items=new/items.jsonl"]
    in_process("submit", "--local", "--dry-run", *scoring, code=None)
    assert needed[0] == {tmp_path / "model"}
    assert needed[1] == {tmp_path / "model", tmp_path / "passages.jsonl", tmp_path / "new/items.jsonl"}


def test_a_run_in_the_output_dir_keeps_its_short_name(tiny_job, tmp_path):
    in_process("init", "--cluster=local", "--output-dir=output")
    (tmp_path / "output/runs/first").mkdir(parents=True)
    script = in_process("submit", "--cluster=local", "--dry-run", "export", "runs/first", "--output", "runs").stdout
    assert script.endswith(f" export {tmp_path}/output/runs/first --output runs\n")
    branch = tiny_job({"checkpoint.initial_load_path": "runs/first"})
    paths = read_cluster_paths("local")
    assert load_launched_job([str(branch)], paths)["checkpoint.initial_load_path"] == f"{tmp_path}/output/runs/first"
    (tmp_path / "runs/first").mkdir(parents=True)
    assert load_launched_job([str(branch)], paths)["checkpoint.initial_load_path"] == "runs/first"
