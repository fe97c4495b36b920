"""Titan-OELLM's Quick Start, up to where the image starts. tests/system/test_fresh_clone.py goes on from there."""

import shutil

import pytest

from oellm.cli import submit
from oellm.data.store.sample import paragraphs
from oellm.data.tokenizer.byte_tokenizer import EOS_ID
from tests.cluster.in_process import in_process
from tests.support.commands import ROOT, run

EXAMPLES = ROOT / "user/example"


@pytest.fixture
def local_job(tmp_path, monkeypatch):
    """The job that `submit_job.sh --local` would train."""
    (tmp_path / "user/configs").mkdir(parents=True)
    jobs = []
    monkeypatch.setattr(submit, "train_locally", lambda job, *_: jobs.append(job) or 0)

    def call(*arguments, **variables):
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, value)
            in_process("submit_job", "--local", "--dry-run", *arguments)
        return jobs.pop()

    return call


def test_each_step_of_the_set_up_trains_on_the_sample(local_job, tmp_path):
    sample = [str(tmp_path / "outputs/sample/tokens")]
    spelt_out = {"DATASET": "test_dataset", "TOKENIZER": "neox", "CONFIG": "user/configs/debug.toml"}
    assert local_job()["data.data_prefix"] == sample
    shutil.copy(EXAMPLES / "cluster_paths.toml.example", tmp_path / "user/cluster_paths.toml")
    assert local_job(**spelt_out)["job.dump_folder"] == str(tmp_path / "outputs/runs/debug")
    (tmp_path / "user/configs/debug.toml").write_text(
        (EXAMPLES / "config.toml.example").read_text().replace("50", "77")
    )
    for job in (local_job(), local_job(**spelt_out)):
        assert (job["data.data_prefix"], job["training.steps"]) == (sample, 77)
    first = next(paragraphs()).encode()
    stored = memoryview((tmp_path / "outputs/sample/tokens.bin").read_bytes()).cast("H")
    assert list(stored[: len(first) + 1]) == [*first, EOS_ID]


def test_the_sample_never_takes_the_place_of_a_users_data(local_job, tiny_job, tokens, byte_tokenizer, tmp_path):
    assert local_job(tiny_job())["data.chunks_dir"] == [str(tokens)]
    with pytest.raises(AssertionError, match=r'no table \["dataset.pile'):
        local_job(DATASET="pile")
    tables = f'[tokenizer.neox.local]\npath = "{byte_tokenizer}"\n'
    tables += f'[dataset.test_dataset.neox.local]\ntrain_chunks = "{tokens}"'
    (tmp_path / "user/cluster_paths.toml").write_text(tables)
    assert local_job()["data.chunks_dir"] == [str(tokens)]
    assert not (tmp_path / "outputs/sample").exists()


@pytest.mark.parametrize("cluster", ["juwels", "jupiter", "capella"])
def test_the_filled_in_template_gives_a_batch_script(tmp_path, monkeypatch, cluster):
    template = (EXAMPLES / "cluster_paths.toml.example").read_text()
    (tmp_path / "user").mkdir()
    (tmp_path / "user/cluster_paths.toml").write_text(template)
    assert "placeholder <YOUR_" in in_process("submit_job", "--dry-run", f"slurm/{cluster}.sh", code=2).stderr
    filled_in = template.replace("<YOUR_PROJECT>", "lm").replace("<YOUR_USER_ID>", "me")
    (tmp_path / "user/cluster_paths.toml").write_text(filled_in)
    assert "slimpajama_627b/train" in in_process("submit_job", "--dry-run", f"slurm/{cluster}.sh").stderr
    for name, value in {"CLUSTER": cluster, "DATASET": "fineweb_edu", "CONFIG": "qwen3_custom.toml"}.items():
        monkeypatch.setenv(name, value)
    result = in_process("submit_job", "--dry-run")
    assert "#SBATCH" in result.stdout and "fineweb_edu/train" in result.stderr


def test_where_oellm_cannot_be_installed_a_local_job_runs_in_the_image(tmp_path):
    shutil.copy(ROOT / "submit_job.sh", tmp_path)
    (tmp_path / "titan_capella_0.2.1.sif").touch()
    (programs := tmp_path / "bin").mkdir()
    for name, real in {"dirname": "dirname", "readlink": "readlink", "singularity": "echo"}.items():
        (programs / name).symlink_to(shutil.which(real))
    script, env = [shutil.which("bash"), tmp_path / "submit_job.sh"], {"PATH": programs, "CONTAINER": "", "CLUSTER": ""}
    assert run([*script, "--local"], env=env).stdout.endswith("/titan_capella_0.2.1.sif submit_job --local\n")
    assert "Python 3.9 or later" in run(script, env=env, code=2).stderr
