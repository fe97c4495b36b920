"""`oellm gather` on a connected machine, and its folder on a cluster that reaches no hub."""

import json
import shutil
import struct
import subprocess
import zipfile

import pytest

from oellm.cluster.offline.gather import Gathering
from oellm.cluster.offline.gather_parts import gather_wheels
from tests.cluster.in_process import in_process
from tests.support.hub import serving_this_process
from tests.support.jobs import write_job
from tests.support.model_folders import write_llama
from tests.support.tokenizer_folders import put

NAME = "someone/model"
IMAGE = "titan_marenostrum5_0.2.1.sif"
GATHER = ("gather", "job.toml", "--cluster=marenostrum5", "--no-wheels", "--json")


def write_sif(path, digest="0"):
    """A header, one descriptor and the labels that it points to."""
    labels = {"architecture": "x86_64", "stack": "cuda12", "digest": digest, "commit": "unknown"}
    document = json.dumps({"data": {"attributes": {"labels": {f"oellm.{k}": v for k, v in labels.items()}}}}).encode()
    header = struct.pack("<32x10s46xqq", b"SIF_MAGIC", 1, 128).ljust(128, b"\0")
    descriptor = struct.pack("<i?12xqq", 0x4006, True, 128 + 585, len(document)).ljust(585, b"\0")
    path.write_bytes(header + descriptor + document)


@pytest.fixture
def hub(tmp_path, monkeypatch, byte_tokenizer, tokens):
    """The connected machine has the job, an image behind a link as `build` leaves it, and one benchmark."""
    write_sif(tmp_path / "built.sif")
    (tmp_path / IMAGE).symlink_to("built.sif")
    monkeypatch.setenv("OELLM_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "cache/benchmarks").mkdir(parents=True)
    (tmp_path / "cache/benchmarks/lambada.jsonl").write_text('{"text": "one two"}\n{"text": "three four"}\n')
    settings = {"checkpoint.initial_load_path": NAME, "data.chunks_dir": tokens, "benchmarks.tasks": ["lambada"]}
    write_job(tmp_path / "job.toml", {**settings, "training.seq_len": 16, "training.steps": 2})
    with serving_this_process(monkeypatch, tmp_path / "home") as hub:
        hub.push(NAME, write_llama(shutil.copytree(byte_tokenizer, tmp_path / "model")))
        yield hub


@pytest.fixture
def move_to_cluster(hub, tmp_path, monkeypatch):
    def move(copy=("cp", "-r")):
        (cluster := tmp_path / "cluster").mkdir()
        subprocess.run([*copy, "gathered", "job.toml", cluster], check=True)
        for name in ("gathered", "home", "cache"):
            shutil.rmtree(tmp_path / name, ignore_errors=True)
        monkeypatch.setenv("OELLM_HOME", str(cluster))
        monkeypatch.chdir(cluster)
        hub.requests.clear()
        return cluster / "gathered"

    return move


def gather(*more):
    return json.loads(in_process(*GATHER, *more).stdout)


def stamps(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("copy", [("scp", "-r"), ("rsync", "-r"), ("rsync", "-a")], ids=" ".join)
def test_the_same_job_is_planned_from_a_copy_without_the_hub(hub, move_to_cluster, copy):
    if not shutil.which(copy[0]):
        pytest.skip(f"{copy[0]} is not installed")
    gather()
    folder = move_to_cluster(copy)
    assert not any(path.is_symlink() for path in folder.rglob("*"))
    subprocess.run(["sha256sum", "--check", "--quiet", "SHA256SUMS"], cwd=folder, check=True)
    assert "is whole" in in_process("gather", "--check").stdout
    plan = in_process("check", "job.toml").stdout
    assert f"from {folder}/hub/models--someone--model/snapshots/" in plan and "lambada" in plan
    script = in_process("submit", "job.toml", "--cluster=marenostrum5", "--qos=acc_debug", "--dry-run").stdout
    assert f"image={folder / IMAGE}\n" in script and f"export OELLM_GATHERED={folder}\n" in script
    assert json.loads(in_process("benchmarks", "run", NAME, "--json").stdout)["lambada"]["items"] == 2
    assert hub.requests == []


def test_a_second_run_repeats_nothing_even_without_the_caches(hub, tmp_path):
    first, before = gather(), stamps(tmp_path / "gathered")
    shutil.rmtree(tmp_path / "home")
    shutil.rmtree(tmp_path / "cache")
    hub.requests.clear()
    assert gather() == {**first, "copied_bytes": 0} and first["copied_bytes"] == first["bytes"]
    assert stamps(tmp_path / "gathered") == before and hub.requests == []


def test_a_second_run_takes_a_new_image_and_mends_what_was_damaged(hub, tmp_path):
    gather()
    write_sif(tmp_path / "built.sif", digest="1")
    (weights,) = tmp_path.glob("gathered/hub/*/snapshots/*/model.safetensors")
    weights.write_bytes(bytes(weights.stat().st_size))
    shutil.rmtree(tmp_path / "home")
    assert gather()["copied_bytes"] == (tmp_path / "built.sif").stat().st_size + weights.stat().st_size
    assert weights.read_bytes() == (tmp_path / "model/model.safetensors").read_bytes()
    assert (tmp_path / "gathered" / IMAGE).read_bytes() == (tmp_path / "built.sif").read_bytes()


def test_a_bad_copy_is_found_by_the_check_and_one_cut_short_by_any_command(move_to_cluster):
    gather()
    folder = move_to_cluster()
    (folder / "benchmarks/lambada.jsonl").write_text('{"text": "one two"}\n')
    assert "lambada.jsonl has 20 bytes, and was gathered with 43" in in_process("check", "job.toml", code=2).stderr
    write_sif(folder / IMAGE, digest="1")
    (folder / "marenostrum5.sh").unlink()
    problems = in_process("gather", "--check", folder, code=2).stderr
    for problem in ("lambada.jsonl has 20 bytes", f"{IMAGE} has another checksum", "marenostrum5.sh is missing"):
        assert problem in problems


def test_a_gathering_that_failed_does_not_pass_the_check_and_is_taken_up(hub, tmp_path):
    hub.status = 503
    assert "give this command --checkpoint.initial_load_path=''" in in_process(*GATHER, code=2).stderr
    assert "did not finish" in in_process("gather", "--check", code=2).stderr
    image = stamps(tmp_path / "gathered")[tmp_path / "gathered" / IMAGE]
    assert not any(name.startswith("hub/") for name in gather("--checkpoint.initial_load_path=")["files"])
    in_process("gather", "--check")
    assert stamps(tmp_path / "gathered")[tmp_path / "gathered" / IMAGE] == image


def test_a_tokenizer_of_this_machine_is_found_under_its_old_path(move_to_cluster, tmp_path, tiny_job, monkeypatch):
    tiny_job({"model.tokenizer_path": "./model/", "job.dump_folder": "run"}, name="job")
    assert not any(name.endswith(".safetensors") for name in gather()["files"])
    folder = move_to_cluster()
    monkeypatch.setenv("OELLM_GATHERED", str(folder.rename(tmp_path / "elsewhere")))
    assert json.loads(in_process("check", "job.toml", "--json").stdout)["parameters"] == 35_072


def test_a_folder_with_other_files_and_a_manifest_that_leads_outside_are_refused(hub, tmp_path):
    assert "holds other files" in in_process(*GATHER, f"--output={tmp_path}/model", code=2).stderr
    files = {"../job.toml": {"bytes": 0, "sha256": ""}}
    put(tmp_path / "gathered/gathered.json", {"format_version": 1, "tokenizers": {}, "files": files})
    assert "damaged entry" in in_process(*GATHER, code=2).stderr and (tmp_path / "job.toml").exists()


def test_an_image_for_another_machine_is_not_gathered(hub):
    assert "Give --cluster" in in_process("gather", "job.toml", code=2).stderr
    assert "jupiter is aarch64" in in_process("gather", "--cluster=jupiter", f"--image={IMAGE}", code=2).stderr


def write_wheel(folder, name, *needs):
    path = folder / f"{name}-1-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        lines = ["Metadata-Version: 2.1", f"Name: {name}", "Version: 1", *(f"Requires-Dist: {n}" for n in needs)]
        wheel.writestr(f"{name}-1.dist-info/METADATA", "\n".join(lines))
        wheel.writestr(f"{name}-1.dist-info/WHEEL", "Wheel-Version: 1.0\n")
    return path


def test_wheels_are_those_of_the_login_nodes_python_and_are_fetched_once(tmp_path, monkeypatch):
    (index := tmp_path / "index").mkdir()
    write_wheel(index, "client", "backport; python_version < '3.11'")
    write_wheel(index, "backport")
    own = write_wheel(tmp_path, "oellm", "client", "torch; extra == 'train'")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(index))
    monkeypatch.setattr("oellm.cluster.offline.gather_parts.build_wheel", lambda _: own)
    gather_wheels(Gathering(tmp_path / "gathered"), "3.9", "x86_64")
    before = stamps(tmp_path / "gathered")
    assert {path.name.partition("-")[0] for path in before if path.suffix == ".whl"} == {"oellm", "client", "backport"}
    shutil.rmtree(index)
    gather_wheels(Gathering(tmp_path / "gathered"), "3.9", "x86_64")
    assert stamps(tmp_path / "gathered") == before
