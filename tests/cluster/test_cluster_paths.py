import json
import os
import re
import shlex
import shutil
from pathlib import Path
from unittest import mock

import pytest

from oellm.cluster.submitting.launched_job import load_launched_job, read_job
from oellm.config.cluster_paths import read_cluster_paths
from oellm.config.load import job_from_arguments
from oellm.errors import UserError
from tests.cluster.in_process import in_process
from tests.support.commands import ROOT, oellm, refusal, run

TITAN_OELLMS = """
["cluster.juwels"]
output_dir = "$SCRATCH/out"
cache_base = "~/cache"
hf_home = "${SCRATCH}/hf"
account = "project"
["cluster.capella"]
output_dir = "$NOT_SET_HERE/<YOUR_PROJECT>"
["tokenizer.neox.juwels"]
path = "%s"
[dataset.slim.neox.juwels]
train_prefix = "/elsewhere/train"
train_chunks = "%s"
validation_prefix = "/elsewhere/validation"
dataloader = "BestFitPackedDataset"
min-doc-len = 3
["benchmarks.neox.juwels"]
path = "$SCRATCH/benchmarks"
"""


@pytest.fixture
def paths_file(tmp_path, byte_tokenizer, tokens, monkeypatch):
    monkeypatch.setenv("SCRATCH", str(tmp_path / "scratch"))
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "user/configs").mkdir(parents=True)
    (tmp_path / "user/cluster_paths.toml").write_text(TITAN_OELLMS % (byte_tokenizer, tokens))
    return tmp_path / "user/cluster_paths.toml"


def test_tables_beat_the_job_file_and_flags_beat_both(paths_file, tiny_job, tokens, tmp_path):
    file, paths = str(tiny_job({"data.chunks_dir": "stale", "job.dump_folder": "a"})), read_cluster_paths("juwels")
    job = load_launched_job([file, "--data.min_doc_len=5"], paths, "slim")
    assert (job["data.chunks_dir"], job["data.data_prefix"]) == ([str(tokens)], [])
    assert (job["data.packing"], job["data.min_doc_len"]) == ("best_fit", 5)
    assert job["job.dump_folder"] == str(tmp_path / "scratch/out/a")
    plain = load_launched_job([file, "--job.dump_folder=./a"], paths)
    assert (plain["data.chunks_dir"], plain["job.dump_folder"]) == (["stale"], "./a")


def test_only_a_flag_that_names_data_sets_the_dataset_aside(paths_file, tiny_job, tokens):
    file, paths = str(tiny_job({"data.chunks_dir": "stale"})), read_cluster_paths("juwels")
    job = load_launched_job([f"--job.config-file={file}", "--data.dataloader=ChunkedMMapDataset"], paths, "slim")
    assert (job["data.chunks_dir"], job["data.packing"]) == ([str(tokens)], "concat")
    job = load_launched_job([file, "--data.chunks-dir", "mine", "--job.description", file], paths, "slim")
    assert (job["data.chunks_dir"], job["data.min_doc_len"]) == (["mine"], 1)


@pytest.mark.parametrize("command", ["tune", "doctor", "data pack"])
def test_a_queued_command_gets_the_job_that_training_would(paths_file, tiny_job, tokens, command):
    file = str(tiny_job({"data.chunks_dir": None, "model.tokenizer_path": None, "job.dump_folder": "a"}))
    words = ["--cluster=juwels", "--dry-run", "--dataset=slim", *command.split(), file, "--data.min_doc_len=5"]
    *opening, last = in_process("submit", *words).stdout.splitlines()
    queued = job_from_arguments(shlex.split(last.partition(f'"$image" {command} ')[2]))
    assert queued.values == load_launched_job(words[-2:], read_cluster_paths("juwels"), "slim").values
    assert queued["data.packing"] == "best_fit" and str(tokens) in "".join(opening)


def test_the_doctor_examines_a_node_with_the_paths_of_the_named_cluster(paths_file, tiny_job, tmp_path):
    file = tiny_job({"job.dump_folder": "a"})
    with (
        mock.patch("oellm.diagnostics.doctor.login_node.examine", return_value=[]),
        mock.patch("oellm.diagnostics.doctor.compute_node.examine", return_value=[]) as examine,
    ):
        in_process("doctor", file, "--cluster=juwels", "--cpu")
    job = examine.call_args.args[0]
    assert job["job.dump_folder"] == str(tmp_path / "scratch/out/a")


def test_validation_and_benchmarks_are_looked_up_for_a_job_that_uses_them(paths_file, tiny_job, tmp_path):
    file, paths, folder = str(tiny_job()), read_cluster_paths("juwels"), f"{tmp_path}/scratch/benchmarks"
    job = load_launched_job([file, "--validation.enable", "--benchmarks.tasks=piqa"], paths, "slim")
    assert (job["validation.data_prefix"], job["benchmarks.folder"]) == (["/elsewhere/validation"], folder)
    job = load_launched_job([file], paths, "slim")
    assert (job["validation.data_prefix"], job["benchmarks.folder"]) == ([], None)
    script = oellm("submit", "--cluster=juwels", "--dry-run", "benchmarks", "run", "runs/a").stdout
    assert script.endswith(f"benchmarks run --folder={folder} runs/a\n")


def test_caches_lie_under_the_base_unless_named(paths_file, tmp_path):
    variables = read_cluster_paths("juwels").job_variables()
    assert (variables["HF_HOME"], variables["TORCH_HOME"]) == (f"{tmp_path}/scratch/hf", f"{tmp_path}/cache/torch")


def test_mistakes_are_named(paths_file, monkeypatch):
    with pytest.raises(UserError, match="placeholder <YOUR_PROJECT>"):
        read_cluster_paths("capella").path("cluster", "output_dir")
    with pytest.raises(UserError, match=r'no table \["dataset.pile.neox.juwels"\]. It has: slim.neox'):
        read_cluster_paths("juwels").dataset("pile", "neox")
    monkeypatch.delenv("SCRATCH")
    with pytest.raises(UserError, match="jutil env activate"):
        read_cluster_paths("juwels").job_variables()
    paths_file.write_text('["cluster.juwels"]\noutput_folder = "x"')
    with pytest.raises(UserError, match="Did you mean output_dir"):
        read_cluster_paths("juwels")


def test_submit_job_works_as_in_titan_oellm(paths_file, tiny_job, tmp_path):
    job = tiny_job({"data.chunks_dir": None, "model.tokenizer_path": None, "training.global_batch_size": None})
    job.rename(tmp_path / "user/configs/base.toml")
    script, env = ["bash", ROOT / "submit_job.sh"], {"CONFIG": "base.toml", "DATASET": "slim", "TOKENIZER": "neox"}

    queued = run([*script, "--dry-run", "--nodes=2", "slurm/juwels.sh", "--", "--training.steps=9"], env=env).stdout
    assert all(line in queued for line in ("--nodes=2\n", "--account=project\n", "--partition=booster\n", "HF_HOME"))
    here = run([*script, "--local", "--dry-run"], env={**env, "CLUSTER": "juwels", "NPROC": 2, "CONTAINER": "my.sif"})
    assert "my.sif" in here.stdout
    assert here.stdout.endswith("--nproc=2\n")
    assert "DATASET" in run([*script, "--help"]).stdout


def test_init_adds_a_cluster_and_overwrites_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("SCRATCH", "/scratch/me")
    oellm("init", "--cluster=lonestar6")
    (file := tmp_path / "user/cluster_paths.toml").write_text(file.read_text(), "utf-16")  # As PowerShell saves it.
    assert "jutil" not in oellm("init", "--cluster=juwels", "--account=p1", "--output-dir=~/o").stderr
    before = (tmp_path / "user/cluster_paths.toml").read_text()
    assert "already" in refusal("init", "--cluster=juwels")
    assert (tmp_path / "user/cluster_paths.toml").read_text() == before
    assert str(read_cluster_paths("lonestar6").path("cluster", "output_dir")) == "/scratch/me/oellm"
    assert read_cluster_paths("juwels").text("cluster", "account") == "p1"


def write_paths(text):
    Path("user").mkdir(exist_ok=True)
    Path("user/cluster_paths.toml").write_text(text)


@pytest.mark.parametrize(
    "text",
    [
        '["cluster.JUWELS"]\noutput_dir = "/out"',
        '[Cluster.Juwels]\nOutput-Dir = " /out "',
        '["cluster. juwels "]\noutput_dir = "/out/"',
        '["cluster.lumi"]\noutput_dir = "/other"\n["cluster.juwels"]\noutput_dir = "/out"',
    ],
)
def test_a_table_applies_however_it_is_typed(text):
    write_paths(text)
    assert read_cluster_paths("juwels").path("cluster", "output_dir") == Path("/out")


@pytest.mark.parametrize(
    "table",
    [
        *("cluster.juwles", "cluster.juwels-booster", "cluster.booster", "cluster.juwels.gpu", "cluster.gpu.juwels"),
        *("clusters.juwels", "juwels", "tokenizer.neox.jewels", "dataset.slim.juwels", "benchmarks.juwels"),
    ],
)
def test_a_table_that_would_be_passed_over_is_refused(table):
    write_paths(f'["{table}"]\npath = "/out"')
    with pytest.raises(UserError, match=re.escape(table)):
        read_cluster_paths("juwels")


@pytest.mark.parametrize(
    "form",
    [
        "${SET:-/x}/a",
        "${UNSET:-/x}/a",
        "${UNSET-$SET}/a",
        "${UNSET:-${SET}/b}/a",
        "$SET/$(whoami)",
        "/`id -un`/a",
        "~/a",
    ],
)
def test_a_path_is_expanded_as_the_shell_would(form, monkeypatch):
    monkeypatch.setenv("SET", "/set")
    write_paths(f'["cluster.juwels"]\noutput_dir = "{form}"')
    assert read_cluster_paths("juwels").text("cluster", "output_dir") == run(["bash", "-c", f"printf %s {form}"]).stdout


@pytest.mark.parametrize("form", ["/a/$(date +%F)", "/a/`pwd`", "${HOME%/*}", "${HOME", "%SCRATCH%/a", "/a/{user}"])
def test_what_is_not_expanded_is_refused_in_a_dry_run_too(form, tiny_job):
    write_paths(f'["cluster.juwels"]\noutput_dir = "{form}"')
    assert "output_dir" in in_process("submit", tiny_job(), "--cluster=juwels", "--dry-run", code=2).stderr


@pytest.mark.parametrize(
    "folder",
    ["${SCRATCH:-/x}/a", "runs/$(whoami)", "runs/a-$USER", "runs/a-$(date +%F)", "runs/a ", "runs\\a", "s3://a"],
)
def test_a_job_file_makes_no_folder_of_a_shells_spelling(folder, tiny_job):
    assert "job.dump_folder" in in_process("check", tiny_job({"job.dump_folder": folder}), code=2).stderr


def test_a_dry_run_leaves_out_only_the_key_whose_variable_is_not_set(tiny_job):
    write_paths('["cluster.juwels"]\noutput_dir = "$SCRATCH/a"\naccount = "p1"')
    job = tiny_job({"training.global_batch_size": None})
    result = in_process("submit", job, "--cluster=JUWELS", "--dry-run")
    assert "--account=p1" in result.stdout and "$SCRATCH, which is not set" in result.stderr


def checked(*words):
    return json.loads(in_process("check", *words, "--json").stdout)["config"]


def test_check_and_train_find_the_run_where_submit_puts_it(tiny_job, tmp_path):
    write_paths('["cluster.local"]\noutput_dir = "output"')
    job, run = tiny_job({"job.dump_folder": "runs/a", "training.steps": 1}), tmp_path / "output/runs/a"
    assert json.loads(in_process("submit", job, "--dry-run", "--json").stdout)["run"] == str(run)
    assert checked(job)["job"]["dump_folder"] == str(run)
    oellm("train", job)
    assert f"{run}: finished" in in_process("status", "runs/a").stdout

    shutil.copytree(run, "runs/a")
    assert "names both" in in_process("check", job, code=2).stderr
    shutil.rmtree(run)  # As a run lies that was started by hand before the table was written.
    assert checked(job)["job"]["dump_folder"] == str(tmp_path / "runs/a")
    write_paths("not TOML")
    assert checked("runs/a/config.toml")["training"]["steps"] == 1


def test_check_takes_a_dataset_and_the_clusters_caches(paths_file, tiny_job, tokens, tmp_path):
    job = tiny_job({"data.chunks_dir": "stale"})
    assert checked(job, "--cluster=juwels", "--nproc=1", "--dataset=slim")["data"]["chunks_dir"] == [str(tokens)]
    with mock.patch.dict(os.environ, HF_HOME=str(tmp_path / "own")):
        (tmp_path / "own/hub/models--by--hand").mkdir(parents=True)
        read_job([str(job), "--model.tokenizer_path=by/hand"], "juwels")
        assert os.environ["HF_HOME"] == str(tmp_path / "own")
        read_job([str(job)], "juwels")
        assert os.environ["HF_HOME"] == str(tmp_path / "scratch/hf")


def test_only_submit_job_reads_titan_oellms_variables(paths_file, tiny_job, tokens, monkeypatch):
    job = tiny_job({"data.chunks_dir": "/p/mine", "training.global_batch_size": None})
    for name, value in {"CONFIG": str(job), "DATASET": "slim", "TOKENIZER": "neox", "CLUSTER": "juwels"}.items():
        monkeypatch.setenv(name, value)
    assert "Give one job file" in in_process("submit", "--dry-run", code=2).stderr
    assert str(tokens) not in in_process("submit", job, "--dry-run").stdout
    assert str(tokens) in in_process("submit_job", "--dry-run", "--time", "5").stdout


def test_a_dataset_of_several_tokenizers_needs_one_named():
    tables = ("dataset.v1.5.neox", "dataset.v1.5.qwen2.5", "tokenizer.qwen2.5")
    write_paths("".join(f'["{table}.juwels"]\n' for table in tables))
    assert read_cluster_paths("juwels").split_dataset("v1.5.qwen2.5") == ("v1.5", "qwen2.5")
    with pytest.raises(UserError, match=r"--dataset v1\.5\.neox or v1\.5\.qwen2\.5"):
        read_cluster_paths("juwels").split_dataset("v1.5")
