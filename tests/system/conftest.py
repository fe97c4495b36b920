import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from oellm.cluster.image.apptainer import working_options
from tests.support.commands import oellm, run
from tests.system import slurm_cluster

# Builds have these too, so that the cached layers are searched for them as well.
SECRETS = {
    "HF_TOKEN": "canary-of-the-hub",
    "WANDB_API_KEY": "canary-of-wandb",
    "APPTAINERENV_OTHER_TOKEN": "canary-passed-on",
    "SINGULARITYENV_OTHER_TOKEN": "canary-passed-on-long-ago",
    "ftp_proxy": "http://someone:canary-of-a-proxy@127.0.0.1:9",
}


def lacking(reason):
    """CI must not pass by skipping."""
    (pytest.fail if os.environ.get("OELLM_REQUIRE_SYSTEM_TESTS") else pytest.skip)(reason)


@pytest.fixture(scope="session")
def image(tmp_path_factory):
    """titan.sif, as `make build` makes it. The first build on a machine takes minutes."""
    if not shutil.which("apptainer"):
        lacking("Apptainer is not on the PATH: `micromamba create -p DIR -c conda-forge apptainer` gives it")
    folder = tmp_path_factory.mktemp("image")
    oellm("build", "--cluster=local", cwd=folder, env=SECRETS, timeout=1800)
    return folder / "titan.sif"


@pytest.fixture(scope="session")
def apptainer_env(image):
    """The variables with which a plain `apptainer run` works on this machine."""
    return {f"APPTAINER_{option[2:].upper()}": "1" for option in working_options("apptainer", image)}


@pytest.fixture(scope="session")
def apptainer(image, apptainer_env):
    def call(verb, *arguments, env=None, **options):
        command = ["apptainer", "--quiet", verb, *(["--nv"] if verb == "run" else []), image, *arguments]
        return run(command, env={**apptainer_env, **(env or {})}, **options)

    return call


@pytest.fixture(scope="module")
def slurm():
    if absent := slurm_cluster.missing():
        packages = "slurmctld slurmd slurmdbd slurm-client munge mariadb-server iproute2"
        lacking(f"{absent[0]} is missing: `apt-get install {packages}` gives it")
    if subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
        lacking("the test Slurm needs a network namespace, so run the tests as root")
    with tempfile.TemporaryDirectory(prefix="slurm-") as folder:  # A socket's path must be short.
        cluster = slurm_cluster.Slurm(Path(folder))
        try:
            cluster.start()
            yield cluster
        finally:
            cluster.stop()


@pytest.fixture
def login(slurm, image, apptainer_env, tmp_path):
    """oellm on the test cluster's login node, in `tmp_path`. No job outlives its test."""
    env = {**slurm.env, **apptainer_env, "CONTAINER": image, "CLUSTER": "local"}
    env |= {"OELLM_HOME": tmp_path, "XDG_STATE_HOME": tmp_path / "state"}

    def call(*arguments, **options):
        return oellm(*arguments, env=env, cwd=tmp_path, **options)

    call.env = env
    yield call
    for log in sorted(tmp_path.rglob("[0-9]*.log")):
        print(f"==> {log}\n{log.read_text()}")
    slurm.run("scancel", "--user=root")
    slurm_cluster.wait_for(lambda: not slurm.queued(), "the queue to empty")
