"""The real SIF, used as the README says."""

import json
import math
import os
import re
import shutil
from importlib import metadata

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from oellm.cluster.image.sif import open_image
from oellm.cluster.image.stacks import STACKS, read_lock
from oellm.cluster.sites.profile import load_profile
from oellm.data.tokenizer.tokenizer import find_tokenizer
from oellm.files import sha256_file
from tests.support.commands import ROOT, oellm, run
from tests.support.jobs import losses, write_job


def test_wikitext_becomes_tokens_and_a_model_learns(apptainer, public_data, tmp_path):
    articles = re.split(r"\n(?= = [^=].* = \n)", (public_data / "wiki.test.raw").read_text())
    (tmp_path / "wiki.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in articles))
    shutil.copytree(find_tokenizer("openai-community/gpt2", download=True).file.parent, tmp_path / "gpt2")
    settings = {"job.dump_folder": "run", "model.tokenizer_path": "gpt2", "data.chunks_dir": "tokens", "model.dim": 64}
    settings |= {"training.seq_len": 128, "training.local_batch_size": 2, "training.steps": 30, "optimizer.lr": 5e-3}
    write_job(tmp_path / "cfg.toml", settings)

    apptainer("run", "tokenize", "wiki.jsonl", "--tokenizer", "gpt2", "--output", "tokens", cwd=tmp_path)
    apptainer("run", "train", "cfg.toml", "--nproc", "2", cwd=tmp_path)

    curve = losses(tmp_path / "run")
    assert curve[0] == pytest.approx(math.log(50257), abs=0.7)
    assert curve[-1] < curve[0] - 2
    events = EventAccumulator(str(tmp_path / "run/tb")).Reload().Scalars("loss_metrics/global_avg_loss")
    assert (events[-1].step, events[-1].value) == (30, pytest.approx(curve[-1]))
    (allocation,) = json.loads((tmp_path / "run/provenance.json").read_text())["allocations"]
    assert allocation["image"] == json.loads(apptainer("run", "version", "--json").stdout)["image"]
    assert allocation["dev"] is None


def test_the_runscript_lists_commands_and_passes_arguments_and_exit_codes(apptainer, tmp_path):
    listing = apptainer("run").stdout
    assert all(f"\n  {command} " in listing for command in ("train", "tokenize", "check"))
    name = "a b 'c' \"d\" $(touch x) *.toml"
    assert f"Cannot read {name}:" in apptainer("run", "train", name, code=2, cwd=tmp_path).stderr
    assert not list(tmp_path.iterdir())


def test_the_labels_and_the_help_describe_it(apptainer, image):
    labels = json.loads(run(["apptainer", "inspect", "--json", image]).stdout)["data"]["attributes"]["labels"]
    record = json.loads(apptainer("run", "version", "--json").stdout)["image"]
    assert labels["oellm.lock_sha256"] == sha256_file(STACKS["cpu"].lock("x86_64"))
    assert labels["oellm.torchtitan"] == "0.2.1"
    assert {name: labels[f"oellm.{name}"] for name in record.keys() - {"debian", "added"}}.items() <= record.items()
    assert open_image(load_profile("local"), str(image)).labels["digest"] == record["digest"]
    assert "train job.toml" in apptainer("run-help").stdout


def test_it_holds_the_locked_packages_and_an_unmodified_torchtitan(apptainer):
    script = """
import hashlib, json
from importlib import metadata
files = metadata.distribution("torchtitan").files
sources = {str(f): hashlib.sha256(f.read_binary()).hexdigest() for f in files if f.suffix == ".py"}
versions = {d.name.lower().replace("_", "-").replace(".", "-"): d.version for d in metadata.distributions()}
print(json.dumps([versions, sources]))
"""
    installed, sources = json.loads(apptainer("exec", "python", "-c", script).stdout)
    locked = {pin.name: pin.version for pin in read_lock(STACKS["cpu"].lock("x86_64"))}
    assert {name: installed[name] for name in installed.keys() - {"oellm", "pip"}} == locked
    files = metadata.distribution("torchtitan").files
    assert sources == {str(file): sha256_file(file.locate()) for file in files if file.suffix == ".py"}


def test_nothing_of_the_host_shadows_it(image, apptainer_env, tmp_path):
    home = tmp_path / "home"
    user_site = home / ".local/lib/python3.11/site-packages"
    for package in (user_site / "numpy", tmp_path / "modules/numpy", tmp_path / "oellm", tmp_path / "numpy"):
        package.mkdir(parents=True)
        (package / "__init__.py").write_text("raise SystemExit('the decoy was imported')")
    hostile = {"PYTHONPATH": tmp_path / "modules", "PYTHONHOME": tmp_path, "PYTHONUSERBASE": home / ".local"}
    hostile |= {"CC": "/modules/icx", "CXX": "/modules/icpx", "TRITON_CACHE_DIR": "/shared/triton"}
    wanted = {"SLURM_JOB_ID": "7", "NCCL_DEBUG": "INFO", "CUDA_VISIBLE_DEVICES": "2,3"}
    probe = "import json, os, numpy, oellm; print(json.dumps([numpy.__file__, oellm.__file__, dict(os.environ)]))"

    def inside(verb, *arguments, **options):
        command = ["apptainer", verb, "--home", home, "--bind", tmp_path, image, *arguments]
        return run(command, env={**apptainer_env, **hostile, **wanted}, cwd=tmp_path, **options).stdout

    for output in (inside("exec", "python", "-c", probe), inside("shell", input=f"python -c '{probe}'")):
        *files, variables = json.loads(output)
        assert all(file.startswith("/opt/oellm/venv/") for file in files)
        assert wanted.items() <= variables.items()
        assert (variables["CC"], variables["CXX"]) == ("gcc", "g++")
        assert variables["TRITON_CACHE_DIR"].startswith("/tmp/oellm-")
    assert "debugmodel" not in inside("run", "check", "--help")  # It imports numpy, and exits with 0.


def test_caches_are_node_local_and_for_one_job(apptainer, tmp_path):
    script = '. /opt/oellm/entrypoints/prepare; echo "$TORCHINDUCTOR_CACHE_DIR"; touch /opt/oellm/x 2>/dev/null'
    result = apptainer("exec", "sh", "-c", script, env={"SLURM_JOB_ID": 7, "OELLM_NODE_CACHE": tmp_path}, code=1)
    assert result.stdout == f"{tmp_path}/oellm-{os.getuid()}/job-7/inductor\n"


def test_a_job_that_was_given_gpus_does_not_fall_back(apptainer, tiny_job, tmp_path):
    message = apptainer("run", "train", tiny_job(), env={"CUDA_VISIBLE_DEVICES": "0"}, code=2).stderr
    assert "built for CPUs only" in message
    assert not (tmp_path / "run").exists()


def test_dev_runs_the_working_copy_and_marks_the_run(image, apptainer_env, tiny_job, tmp_path):
    copy = tmp_path / "copy"
    shutil.copytree(ROOT / "oellm", copy / "oellm", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    launch = copy / "oellm/launch/node.py"
    launch.write_text(launch.read_text() + "\nconsole.note('the working copy speaks')\n")
    env = {**apptainer_env, "PYTHONPATH": copy}
    result = oellm("submit", "--local", "--dev", "--image", image, tiny_job(), env=env, cwd=tmp_path)
    assert "the working copy speaks" in result.stderr
    assert json.loads((tmp_path / "run/provenance.json").read_text())["allocations"][0]["dev"]


def test_rebuilds_keep_the_digest_and_never_touch_an_earlier_image(image, tmp_path):
    def build(profile, **options):
        oellm("build", "--cluster", profile, cwd=tmp_path, env={"OELLM_HOME": tmp_path}, **options)

    earlier = tmp_path / "images" / image.resolve().name
    earlier.parent.mkdir()
    os.link(image.resolve(), earlier)
    build("local")
    assert (tmp_path / "titan.sif").resolve() == earlier, "nothing changed, so nothing is built"

    # Another name makes another file, of the same content.
    (tmp_path / "twin.toml").write_text('based_on = "local"')
    build(tmp_path / "twin.toml")
    twin = open_image(load_profile("local"), str(tmp_path / "titan.sif"))
    assert twin.path != earlier
    assert twin.labels["digest"] == open_image(load_profile("local"), str(earlier)).labels["digest"]

    (tmp_path / "broken.sif").write_text("not an image")
    result = oellm(*("build", "--cluster", tmp_path / "twin.toml", "--base", "broken.sif"), cwd=tmp_path, code=1)
    assert "Apptainer failed" in result.stderr
    assert (tmp_path / "titan.sif").resolve() == twin.path
    assert {path.name for path in earlier.parent.iterdir()} == {earlier.name, twin.path.name}
