"""A fresh clone in which oellm was never installed: the plain build, and Titan-OELLM's Quick Start."""

import json
import os
import re
import sys
from pathlib import Path

import pytest

from oellm.cluster.image.ability import require_way
from oellm.cluster.sites.profile import load_profile
from oellm.files import user_cache
from tests.support.commands import run
from tests.support.jobs import losses, status
from tests.system.conftest import SECRETS
from tests.system.test_first_hour import repository  # noqa: F401

IMAGE = "titan_local_0.2.1.sif"
LITTER = (".venv/lib/canary.py", "oellm/__pycache__/canary.pyc", "recipes/canary.toml", "user/canary.toml")


@pytest.fixture(scope="module")
def clone(repository, image, tmp_path_factory):  # noqa: F811
    """With its image built. The base is the one that `oellm build` has cached, since there may be no registry."""
    folder = tmp_path_factory.mktemp("clone")
    run(["git", "clone", repository, folder])
    for name in LITTER:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("# canary")
    (base,) = (user_cache() / "images").glob("base-*.sif")
    definition = folder / "containers/local.def"
    header = f"Bootstrap: localimage\nFrom: {base}"
    definition.write_text(re.sub("Bootstrap: .*\nFrom: .*", header, definition.read_text()))
    way = require_way(load_profile("local"))
    quick_packing = "--mksquashfs-args=-comp zstd -Xcompression-level 1"
    command = [way.program, "build", *way.options, quick_packing, IMAGE, "containers/local.def"]
    run(command, cwd=folder, env={**SECRETS, "PYTHONPATH": "", "PIP_TRUSTED_HOST": "canary.invalid"}, timeout=1800)
    return folder


@pytest.fixture
def plain(clone, apptainer_env):
    return lambda verb, *words: (
        run(["apptainer", verb, "--containall", clone / IMAGE, *words], env=apptainer_env).stdout
    )


def test_the_plain_build_has_the_content_of_oellms_and_knows_its_commit(plain, clone, apptainer):
    ours, theirs = (
        json.loads(apptainer("run", "version", "--json").stdout),
        json.loads(plain("run", "version", "--json")),
    )
    assert theirs["image"]["commit"] == run(["git", "rev-parse", "HEAD"], cwd=clone).stdout.strip()
    debian = ("exec", "cat", "/opt/oellm/debian-packages.txt")
    if ours["image"]["debian"] == "unpinned" and plain(*debian) != apptainer(*debian).stdout:
        pytest.skip("Debian's snapshot is out of reach, and its packages have changed since the stack was cached")
    assert re.fullmatch("[0-9a-f]{64}", ours["digest"]) and theirs["digest"] == ours["digest"]


def test_nothing_of_the_checkout_or_the_hosts_settings_stays(plain):
    """The digest covers /usr and /opt/oellm. This looks at the rest."""
    search = "ls /opt; grep -rlsI canary /.singularity.d/env /.singularity.d/labels.json /etc /root /var; true"
    assert plain("exec", "sh", "-c", search) == "oellm\n"


def test_the_quick_start_trains_to_its_end(clone, apptainer_env):
    folders = [folder for folder in os.get_exec_path() if not Path(folder, "oellm").exists()]
    env = {**apptainer_env, "PYTHONPATH": "", "OELLM_HOME": "", "CLUSTER": "", "CONTAINER": ""}
    env["PATH"] = os.pathsep.join([str(Path(sys.executable).resolve().parent), *folders])
    lines = """
        cp user/example/cluster_paths.toml.example user/cluster_paths.toml
        cp user/example/config.toml.example user/configs/debug.toml
        bash submit_job.sh --local
    """
    run(["bash", "-ec", lines], cwd=clone, env=env)
    folder = clone / "outputs/runs/debug"
    assert status(folder)["state"] == "finished" and losses(folder)[-1] < losses(folder)[0] - 1
    (allocation,) = json.loads((folder / "provenance.json").read_text())["allocations"]
    assert allocation["image_file"] == str(clone / IMAGE)
