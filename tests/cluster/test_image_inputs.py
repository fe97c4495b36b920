"""What goes into an image, as far as that can be shown without building one."""

import os
import platform
import re
import zipfile

import pytest

from oellm.cluster.image.package import build_wheel
from oellm.cluster.image.seal import content_digest
from oellm.cluster.image.stacks import STACKS, read_lock, transformers_lock
from oellm.diagnostics.doctor.compute_node import infiniband
from oellm.errors import UserError
from oellm.hub import transformers_process
from tests.support.commands import refusal

LOCKS = [(stack, architecture) for stack in STACKS.values() for architecture in stack.architectures]


@pytest.mark.parametrize(("stack", "architecture"), LOCKS, ids=lambda value: getattr(value, "name", value))
def test_a_lock_has_hashes_and_no_addresses(stack, architecture):
    pins = read_lock(stack.lock(architecture))
    assert all(pin.hashes and all(re.fullmatch("[0-9a-f]{64}", digest) for digest in pin.hashes) for pin in pins)
    assert "/" not in stack.lock(architecture).read_text()
    versions = {pin.name: pin.version for pin in pins}
    assert versions["torch"] == {"cpu": "2.13.0+cpu", "cuda13": "2.13.0", "cuda12": "2.10.0"}[stack.name]
    assert (versions["torchtitan"], versions["tokenizers"][:2]) == ("0.2.1", "1.")
    assert "wandb" in versions
    assert ("torchao" in versions) == ("fla-core" in versions) == stack.has_cuda


@pytest.mark.parametrize("architecture", ["x86_64", "aarch64"])
def test_transformers_is_locked_with_the_tokenizers_that_it_needs(architecture):
    pins = {pin.name: pin for pin in read_lock(transformers_lock(architecture))}
    assert all(pin.hashes for pin in pins.values())
    for requirement in transformers_process.REQUIREMENTS:
        name, _, version = requirement.partition("==")
        assert pins[name].version.startswith(version)


def test_a_script_gets_transformers_or_the_user_learns_how_to(tmp_path, monkeypatch):
    script = tmp_path / "script.py"
    script.write_text("import json, sys, tokenizers; print('noise'); print(json.dumps(tokenizers.__version__))")
    assert transformers_process.run_with_transformers(script, needed_for="This").startswith("0.23.")
    script.write_text("raise ValueError('no such tokenizer')")
    with pytest.raises(UserError, match="This needs Transformers, which failed: ValueError: no such tokenizer"):
        transformers_process.run_with_transformers(script, needed_for="This")
    monkeypatch.setattr(transformers_process, "FOLDER", tmp_path / "absent")
    with pytest.raises(UserError, match=r"pip install --no-deps --target=.*absent transformers=="):
        transformers_process.run_with_transformers(script, needed_for="This")


def test_the_wheel_is_reproducible_and_carries_what_a_build_needs(tmp_path):
    first, second = build_wheel(tmp_path / "a"), build_wheel(tmp_path / "b")
    assert first.read_bytes() == second.read_bytes()
    needed = ["assets/containers/locks/cpu-x86_64.txt", "assets/entrypoints/train", "assets/pyproject.toml"]
    needed += ["assets/recipes/130m.toml", "assets/slurm/juwels.sh"]
    needed += [
        "cluster/profiles/juwels.toml",
        "cluster/submitting/train.sh.in",
        "assets/user/example/cluster_paths.toml",
    ]
    assert {f"oellm/{name}" for name in needed} <= set(zipfile.ZipFile(first).namelist())


def test_the_digest_follows_content_and_not_times(tmp_path):
    file = tmp_path / "file"
    file.write_text("a")
    before = content_digest([tmp_path])
    os.utime(file, (1, 1))
    assert content_digest([tmp_path]) == before
    digests = {before}
    for change in (lambda: file.write_text("b"), lambda: file.chmod(0o755), lambda: file.rename(tmp_path / "other")):
        change()
        digests.add(content_digest([tmp_path]))
    assert len(digests) == 4


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it needs a machine that is not JUPITER's kind")
def test_a_build_for_another_architecture_is_refused():
    assert "another aarch64 machine" in refusal("build", "--cluster=jupiter")
    assert "Use STACK=cuda13" in refusal("build", "--cluster=jupiter", "--stack=cuda12")


def test_infiniband_fails_only_where_it_is_needed(tmp_path):
    assert [infiniband(needed, tmp_path).verdict for needed in (False, True)] == ["note", "FAILED"]
