"""`init`, and `doctor` on a login node."""

import grp
import json
import os
from pathlib import Path
from unittest import mock

import pytest

from oellm.cluster.sites.profile import read_profile
from oellm.config.cluster_paths import read_cluster_paths
from oellm.diagnostics.doctor import compute_node as checks
from oellm.places import PROFILES
from tests.cluster.in_process import in_process
from tests.system.slurm_cluster import stand_in_image

FOLDERS = [f"{program}_{kind}" for program in ("APPTAINER", "SINGULARITY") for kind in ("TMPDIR", "CACHEDIR")]


@pytest.fixture(autouse=True)
def fresh_login(monkeypatch, tmp_path):
    """Without Slurm and Apptainer."""
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/bash").symlink_to("/bin/bash")
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    with mock.patch.dict(os.environ):
        for name in FOLDERS:
            os.environ.pop(name, None)
        yield


@pytest.mark.parametrize(
    ("site", "words"),
    [
        ("juwels", ["`container` group", "jutil env activate", "oellm build", "submit --nodes 2 doctor"]),
        ("capella", ["ws_allocate", "oellm build", "oellm doctor"]),
        ("marenostrum5", ["/gpfs/scratch/p1/", "oellm gather", "transfer1.bsc.es"]),
    ],
)
def test_init_prints_the_first_steps_in_order(site, words):
    said = in_process("init", f"--cluster={site}", "--account=p1").stdout
    places = [said.index(word) for word in words]
    assert places == sorted(places)


def test_every_site_has_steps_and_sources():
    sites = [profile for profile in map(read_profile, PROFILES.glob("*.toml")) if profile.partitions]
    assert sites and all(site.sources and any(step.source for step in site.first_steps) for site in sites)


def test_builds_get_no_temporary_folder_on_shared_storage(tmp_path):
    in_process("init", "--cluster=local", "--output-dir=out")
    cache = f"{tmp_path}/out/cache/apptainer"
    assert read_cluster_paths("local").build_variables() == {"APPTAINER_CACHEDIR": cache, "SINGULARITY_CACHEDIR": cache}
    with Path("user/cluster_paths.toml").open("a") as file:
        file.write('apptainer_tmpdir = "written"\n')
    paths = read_cluster_paths("local")
    paths.export(for_builds=False)
    assert not os.environ.keys() & set(FOLDERS)
    assert paths.build_variables()["SINGULARITY_TMPDIR"] == f"{tmp_path}/written"
    os.environ.update(SINGULARITY_TMPDIR=f"{tmp_path}/mine", APPTAINER_CACHEDIR=f"{tmp_path}/mine")
    paths.export()
    assert [os.environ[name] for name in FOLDERS] == [f"{tmp_path}/mine"] * 4


def examine(*words):
    found = json.loads(in_process("doctor", "--json", *words, code=1).stdout)["checks"]
    return [f"{finding['check']} {finding['verdict']} {finding['detail']}" for finding in found]


def has(findings, start, remedy):
    return any(finding.startswith(start) and remedy in finding for finding in findings)


def test_the_doctor_names_what_a_newcomer_has_not_done():
    in_process("init", "--cluster=juwels")
    findings = examine("--cluster=juwels")
    for start, remedy in [
        ("site FAILED", "JuDoor"),
        ("site FAILED", "jutil env activate"),
        ("storage FAILED", "$SCRATCH"),
        ("image FAILED", "build"),
        ("slurm FAILED", "Set `account`"),
    ]:
        assert has(findings, start, remedy), findings
    findings = examine("--cluster=capella")
    assert has(findings, "site FAILED", "ws_allocate") and has(findings, "build FAILED", "conda-forge"), findings
    assert has(examine("--cluster=marenostrum5"), "internet note", "oellm gather")


def test_the_doctor_sees_what_is_done_and_starts_the_image_as_a_job_would(tmp_path, tiny_job):
    group = grp.getgrgid(os.getgid()).gr_name
    Path("site.toml").write_text(
        f'may_be_one_machine = true\n[[first_steps]]\ndo = "Join."\ngroup = "{group}"\nfolder = "{tmp_path}/b*"\n'
    )
    in_process("init", "--cluster=site.toml", "--output-dir=out")
    stand_in_image(tmp_path / "titan_site_0.2.1.sif", "cuda13", "x86_64")
    Path("bin/apptainer").write_text('#!/bin/bash\n[[ $* == *--userns* ]] || { echo "no setuid" >&2; exit 1; }\n')
    Path("bin/apptainer").chmod(0o755)
    findings = examine("--cluster=site.toml", tiny_job())
    assert has(findings, "site ok", group) and has(findings, "image ok", "cuda13") and has(findings, "job ok", "agree")
    assert has(findings, "container FAILED", 'container_options = ["--userns"]'), findings
    Path("site.toml").write_text('container_options = ["--userns"]\nstack = "cuda13"')
    findings = examine("--cluster=site.toml", tiny_job(), "--model.n_heads=3")
    assert has(findings, "container ok", "starts") and has(findings, "job FAILED", "n_heads"), findings
    Path("site.toml").write_text('stack = "cuda12"')
    assert has(examine("--cluster=site.toml"), "image FAILED", "--stack cuda12")


@pytest.mark.parametrize(
    ("wanted", "verdict"),
    [("lo", "ok"), ("l", "ok"), ("=l", "FAILED"), ("nowhere0,lo", "ok"), ("^=l", "ok"), ("nowhere0", "FAILED")],
)
def test_the_doctor_reads_the_interface_as_nccl_does(wanted, verdict):
    assert checks.interface(wanted).verdict == verdict


def test_the_doctor_notes_too_few_cores():
    assert "--cpus-per-task=4000" in checks.cores(1000).detail
