import shutil

import pytest

from oellm.cluster.sites.profile import load_profile, read_profile, recognise
from oellm.errors import UserError
from oellm.places import PROFILES
from scripts.render import rendered_files
from tests.support.commands import ROOT

ALL_PROFILES = [read_profile(path) for path in PROFILES.glob("*.toml")]


def test_the_rendered_files_are_current():
    stale = [path.name for path, text in rendered_files().items() if not path.exists() or path.read_text() != text]
    assert not stale, "run `make render`"
    names = {"juwels", "jupiter", "capella", "leonardo", "lonestar6", "marenostrum5", "neuronic", "local"}
    assert {p.stem for p in ROOT.glob("slurm/*.sh")} == {p.stem for p in ROOT.glob("containers/*.def")} == names


@pytest.mark.parametrize(
    ("hostname", "variables", "cluster"),
    [
        ("jwlogin22.juwels", {}, "juwels"),
        ("jwb0021", {}, "juwels"),
        ("anything", {"SYSTEMNAME": "juwelsbooster"}, "juwels"),
        ("jpbl-s01-02", {}, "jupiter"),
        ("login1.capella.hpc.tu-dresden.de", {}, "capella"),
        ("c301-002.ls6.tacc.utexas.edu", {}, "lonestar6"),
        ("c301-002", {"TACC_SYSTEM": "ls6"}, "lonestar6"),
        ("login05.leonardo.local", {}, "leonardo"),
        ("lrdn0042", {}, "leonardo"),
        ("neu317", {}, "neuronic"),
        ("alogin2", {}, "marenostrum5"),
        ("as01r1b02", {"BSC_MACHINE": "mn5"}, "marenostrum5"),
        ("c12", {}, None),
        ("jrlogin01.jureca", {"SYSTEMNAME": "jurecadc"}, None),
    ],
)
def test_detection(hostname, variables, cluster):
    assert recognise(ALL_PROFILES, hostname, variables) == cluster


def test_a_site_that_names_an_interface_for_nccl_names_it_for_gloo_too():
    """Checkpoints go through Gloo."""
    for path in PROFILES.glob("*.toml"):
        variables = dict(setting.split("=", 1) for setting in load_profile(path.stem).environment)
        assert variables.get("GLOO_SOCKET_IFNAME") == variables.get("NCCL_SOCKET_IFNAME"), path.stem


def test_a_new_site_takes_one_file(tmp_path, dry_run):
    (tmp_path / "user/clusters").mkdir(parents=True)
    shutil.copy(ROOT / "user/example/my-site.toml", tmp_path / "user/clusters")
    script = dry_run("my-site").stdout
    assert all(line in script for line in ("#SBATCH --partition=gpu\n", "module load apptainer", "scontrol requeue"))


def test_a_correction_keeps_the_rest_of_a_shipped_profile(tmp_path):
    (tmp_path / "user/clusters").mkdir(parents=True)
    text = '\ufeffbased-on = "juwels"\r\n[partitions.booster]\r\nmax-nodes = 2.56e2\r\n'
    (tmp_path / "user/clusters/juwels.toml").write_bytes(text.encode())
    partition = load_profile("juwels").partition()
    assert (partition.name, partition.max_nodes, partition.gpus_per_node) == ("booster", 256, 4)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("stak = 'cpu'", "Did you mean stack"),
        ("stack = 'cuda11'", "stack must be one of"),
        ("binds = '/data'", "binds must be a list"),
        ("hostnames = ['(']", "regular expressions"),
        ("environment = ['A B=c']", "NAME=value"),
        ("options = ['-N2']", "long sbatch options"),
        ("partitions = 3", r"\[partitions.NAME\]"),
        ("[partitions]\ngpu = 3", "partitions.gpu must be a table"),
        ("[partitions.gpu]\nmax_time = '1 day'", "partitions.gpu.max_time must be"),
        ("[[storage]]\npurge = 'soon'", "storage.path is missing"),
        ("[[first_steps]]\ngroup = 'container'", "first_steps.do is missing"),
        ("based_on = 'lumi'", "based_on must be one of"),
        ("binds = ['/p/<YOUR_PROJECT>']", "placeholder"),
    ],
)
def test_a_mistake_in_a_profile_is_named(tmp_path, text, complaint):
    (tmp_path / "site.toml").write_text(text)
    with pytest.raises(UserError, match=f"site.toml: .*{complaint}"):
        load_profile("site.toml")
