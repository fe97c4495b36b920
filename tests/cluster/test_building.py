"""How and where a build runs, and which files it takes, as far as that can be shown without building an image."""

import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
from spython.main.parse.parsers import SingularityParser

from oellm import versions
from oellm.cluster.image import ability, definition, scratch
from oellm.cluster.image.sif import image_path
from oellm.cluster.image.stacks import STACKS
from oellm.cluster.sites.profile import load_profile
from oellm.places import PROFILES
from tests.support.commands import ROOT, run

CLUSTERS = sorted(path.stem for path in PROFILES.glob("*.toml"))
# What each program allows a user without subordinate ids.
PROGRAMS = {
    "apptainer": ("apptainer version 1.4.5", "true"),
    "singularity-4": ("singularity-ce version 4.1.5", '[ "$2" != --fakeroot ] && command -v proot'),
    "singularity-3": ("singularity-ce version 3.9.5", "false"),
}


@pytest.fixture
def site(tmp_path, monkeypatch):
    """Puts programs on the PATH of a user who has no subordinate ids."""
    monkeypatch.setattr(os, "geteuid", lambda: 54321)
    monkeypatch.setattr(ability, "_has_user_namespaces", lambda: True)

    def install(*kinds):
        for kind in kinds:
            version, may_build = PROGRAMS.get(kind, ("", "true"))
            program = tmp_path / kind / kind.split("-")[0]
            program.parent.mkdir()
            refusal = "{ echo 'FATAL:   no mapping entry found' >&2; exit 255; }"
            program.write_text(
                f'#!/bin/sh\n[ "$1" != --version ] || {{ echo {version}; exit; }}\n{may_build} || {refusal}\n'
            )
            program.chmod(0o755)
        monkeypatch.setenv("PATH", os.pathsep.join(str(tmp_path / kind) for kind in kinds))

    return install


@pytest.mark.parametrize(
    ("kinds", "chosen"),
    [
        (["singularity-4", "proot"], "singularity-4/singularity build"),
        (["singularity-4", "apptainer"], "apptainer/apptainer build --fakeroot"),
        (["singularity-4", "proot", "apptainer"], "apptainer/apptainer build --fakeroot"),
    ],
)
def test_the_program_and_the_mode_that_can_build_are_taken(site, tmp_path, kinds, chosen):
    site(*kinds)
    assert str(ability.require_way(load_profile("leonardo"))) == f"{tmp_path}/{chosen}"


@pytest.mark.parametrize(("kind", "has_proot"), [("singularity-4", True), ("singularity-3", False)])
def test_only_the_remedies_that_apply_are_named(site, monkeypatch, kind, has_proot):
    site(kind)
    found = ability.build_ability(load_profile("local"))
    assert not found.can_build and "no mapping entry" in found.summary
    advice = " ".join(found.remedies)
    assert ("proot" in advice) == has_proot and "micromamba" in advice and "singularity config fakeroot" in advice
    monkeypatch.setattr(ability, "_has_user_namespaces", lambda: False)
    advice = " ".join(ability.build_ability(load_profile("local")).remedies)
    assert "User namespaces are off" in advice and "micromamba" not in advice and "another machine" in advice


@pytest.fixture
def disks(tmp_path, monkeypatch):
    """Gives folders of the test their own file systems, each as (kind, options, GB free)."""
    for name in ("APPTAINER_TMPDIR", "SINGULARITY_TMPDIR", "APPTAINER_CACHEDIR", *scratch.VARIABLES):
        monkeypatch.delenv(name, raising=False)

    def mount(**found):
        lines = [
            "home / gpfs rw 0 0",
            *(f"x {tmp_path / name} {kind} {flag} 0 0" for name, (kind, flag, _) in found.items()),
        ]
        (tmp_path / "mounts").write_text("\n".join(lines))
        for name in found:
            (tmp_path / name).mkdir(exist_ok=True)
        monkeypatch.setattr(scratch, "MOUNTS", tmp_path / "mounts")
        monkeypatch.setattr(scratch, "FOLDERS", [str(tmp_path / name) for name in found])
        free = {name: gigabytes * 1e9 for name, (*_, gigabytes) in found.items()}
        monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=free.get(path.name, 1e15)))
        return scratch.choose_scratch(STACKS["cuda12"], tmp_path / "cache")

    return mount


def test_a_build_takes_a_local_disk_with_room(disks, tmp_path):
    unfit = {"shared": ("lustre", "rw", 900), "small": ("xfs", "rw", 8), "closed": ("xfs", "rw,noexec", 99)}
    memory = {"memory": ("tmpfs", "rw", 99)}
    chosen = disks(**unfit, **memory, disk=("ext4", "rw", 40))
    assert chosen.variables() == dict.fromkeys(("APPTAINER_TMPDIR", "SINGULARITY_TMPDIR"), str(tmp_path / "disk"))
    assert disks(**unfit, **memory) == scratch.Scratch(tmp_path / "memory")
    last = disks(**unfit)
    assert last.folder == tmp_path / "cache" and "is on gpfs" in last.warning


@pytest.mark.parametrize("prefix", ["APPTAINER", "SINGULARITY"])
def test_the_users_own_folders_win_under_both_names(disks, tmp_path, monkeypatch, prefix):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(f"{prefix}_TMPDIR", "not/made/yet")
    monkeypatch.setenv(f"{prefix}_CACHEDIR", "/my/cache")
    variables = disks(disk=("ext4", "rw", 40)).variables()
    assert variables["APPTAINER_TMPDIR"] == variables["SINGULARITY_TMPDIR"] == str(tmp_path / "not/made/yet")
    assert variables["APPTAINER_CACHEDIR"] == variables["SINGULARITY_CACHEDIR"] == "/my/cache"


def compile_folder(folder, prelude=""):
    script = f"import os, sys; sys.path[0] = 'containers'; import bytecode; {prelude}\nbytecode.main([sys.argv[1]])"
    return run([sys.executable, "-B", "-c", script, folder], cwd=ROOT, code=None)


def test_only_files_that_cannot_compile_are_excused(tmp_path):
    for name, text in {"good": "x = 1", "old": "print 'x'", "zero": "\0"}.items():
        (tmp_path / f"{name}.py").write_text(text)
    assert compile_folder(tmp_path, "bytecode.py_compile.compile = lambda *_, **__: os.kill(os.getpid(), 9)").returncode
    (tmp_path / "__pycache__").touch()  # Nothing can be written.
    assert compile_folder(tmp_path).returncode
    (tmp_path / "__pycache__").unlink()
    many_cores = "os.sched_getaffinity = lambda _: range(256); os.register_at_fork(before=lambda: print(flush=True))"
    result = compile_folder(tmp_path, many_cores)
    assert (result.returncode, result.stdout.count("\n")) == (0, 4)
    assert [path.name.split(".")[0] for path in tmp_path.glob("__pycache__/*")] == ["good"]


@pytest.mark.parametrize("cluster", CLUSTERS)
def test_a_definition_names_only_what_a_clone_has(cluster):
    file = ROOT / f"containers/{cluster}.def"
    sources = [line.split()[0] for line in SingularityParser(str(file)).recipe["spython-base"].files]
    assert "oellm" in sources and all(source.startswith("/etc/ssl") or list(ROOT.glob(source)) for source in sources)
    if load_profile(cluster).container_command == "singularity":
        assert "%setup" not in file.read_text()
    staged = definition.on_layer(file.read_text())
    assert "%setup" not in staged and staged.count("%files") == 1 and "checkout/" not in staged


def test_a_users_edits_to_a_definition_reach_oellms_build():
    text = (ROOT / "containers/local.def").read_text().replace("%files\n", "%files\n    /data/my.so /usr/lib/\n")
    assert "%files\n    /data/my.so /usr/lib/\n\n%post" in definition.on_layer(text)


@pytest.mark.parametrize(
    ("image", "cluster"),
    [("out/titan_jupiter_0.2.1.sif", "jupiter"), ("titan_Lonestar6_0.2.1.sif", "lonestar6"), ("titan.sif", "neuronic")],
)
def test_the_images_name_picks_the_cluster(tmp_path, image, cluster):
    for program in ("tr", "sed", "head", "mkdir", "cat", "uname"):  # Without Python, it only notes its choice.
        (tmp_path / program).symlink_to(shutil.which(program))
    env = {"PATH": tmp_path, "APPTAINER_ROOTFS": tmp_path, "CLUSTER": "neuronic"}
    run(["/bin/sh", "-c", "OELLM_BUILDER=$$ /bin/sh containers/setup.sh; exit", image], cwd=ROOT, env=env)
    profile = load_profile(cluster)
    assert (tmp_path / "opt/build/target").read_text().split() == [cluster, profile.stack, profile.architecture]


def test_staging_needs_only_the_standard_library():
    run([sys.executable, "-S", "-c", "import oellm.cluster.image.stage"])


def test_an_image_built_by_hand_is_found_for_its_own_cluster(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("CONTAINER", raising=False)
    (labels := tmp_path / "titan.sif/.singularity.d/labels.json").parent.mkdir(parents=True)
    labels.write_text('{"oellm.cluster": "juwels"}')
    assert image_path(load_profile("juwels")).name == "titan.sif"
    assert image_path(load_profile("capella")).name == "titan_capella_0.2.1.sif"
    (tmp_path / "titan.sif").rename(tmp_path / "titan_juwels_0.2.1.sif")
    assert image_path(load_profile("local")).name == "titan_juwels_0.2.1.sif"


def test_what_else_lies_in_a_checkout_stays_out_and_leaves_the_commit_clean(tmp_path, monkeypatch):
    def write(*names):
        for name in names:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(os.urandom(4).hex())

    monkeypatch.setattr(versions, "ASSETS", tmp_path)
    write("oellm/a.py", "recipes/smoke.toml", "containers/local.def")
    for words in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=test", "commit", "-m", "test"]):
        subprocess.run(["git", *words], cwd=tmp_path, check=True, capture_output=True)
    write("oellm/__pycache__/a.pyc", "oellm/notes.txt", "recipes/mine.toml", "user/cluster_paths.toml", ".venv/b.py")
    write("containers/local.def", "containers/base.sif", "slurm/slurm-7.out")
    assert list(versions.source_files()) == ["oellm/a.py", "recipes/smoke.toml"]
    assert len(versions.revision().commit) == 40
    write("oellm/my_layer.py")
    assert "oellm/my_layer.py" in versions.source_files() and versions.revision().commit.endswith("-dirty")
