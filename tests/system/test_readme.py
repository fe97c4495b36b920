"""The README's commands as they are written, with an empty Hugging Face cache and a shorter job."""

import json
import os
import shlex

import pytest

from tests.support.commands import OELLM, run
from tests.support.jobs import losses
from tests.support.manual import README, blocks
from tests.system.slurm_cluster import wait_for

_, ON_A_CLUSTER, WITHOUT_SLURM = blocks(README, "sh")  # The first block starts the demo and these tests.


@pytest.fixture
def shell(tmp_path):
    (job,) = blocks(README, "toml")
    (tmp_path / "job.toml").write_text(job.replace("steps = 100", "steps = 2\nlocal_batch_size = 1"))
    (tmp_path / "text.jsonl").write_text("".join(json.dumps({"text": f"Line {n}."}) + "\n" for n in range(500)))

    def call(line, env):
        script = f'oellm() {{ {shlex.join(OELLM)} "$@"; }}\n{line}'
        return run(["bash", "-c", script], cwd=tmp_path, env={**env, "HF_HOME": tmp_path / "hub"}).stdout

    return call


def test_the_first_cluster_job(slurm, login, shell, image, tmp_path):
    """The nodes have no network. The session's image stands for the one that `oellm build` makes."""
    said = ""
    for line in ON_A_CLUSTER.splitlines():
        said += shell(f"{line} --help" if line == "oellm build" else line, login.env)
        wait_for(lambda: not slurm.queued(), "the queue to empty", seconds=300)
    assert len(losses(tmp_path / "runs/first")) == 2 and "finished" in said
    assert "2 \N{MULTIPLICATION SIGN} " in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_the_image_by_itself(shell, image, apptainer_env, tmp_path):
    (tmp_path / "titan.sif").symlink_to(image)
    authorities = {"APPTAINER_BIND": os.environ["SSL_CERT_FILE"]} if os.environ.get("SSL_CERT_FILE") else {}
    for line in WITHOUT_SLURM.splitlines():
        shell(line, {**apptainer_env, **authorities})
    assert list(tmp_path.glob("hub/hub/models--openai-community--gpt2/snapshots/*/tokenizer.json"))
    assert json.loads((tmp_path / "model/config.json").read_text())["eos_token_id"] == 50256
