"""Finding and checking token files, and the indexes that are cached for them."""

import json
import os
import re
import resource
import shutil
import subprocess
import sys

import numpy as np
import pytest

from oellm.data.loading import loader
from oellm.data.tokenizer.byte_tokenizer import write_byte_tokenizer
from oellm.errors import UserError
from tests.support.commands import environment, oellm_json
from tests.support.corpora import EOS, loader_of, shell_words, tokens_of, with_mounts
from tests.support.token_files import write_pair


@pytest.fixture
def copied(tmp_path, tokens):
    return shutil.copytree(tokens, tmp_path / "copied", ignore=shutil.ignore_patterns(".oellm-cache"))


def all_sequences(data):
    return sorted(tokens_of(loader_of(data, sum(s.summary()["rows_per_epoch"] for s in data.sources.values())).read(1)))


def overwrite(path, place, content):
    with path.open("r+b") as file:
        file.seek(place)
        file.write(content)


def test_titan_oellm_folders_are_read_with_their_gaps_and_extras(tmp_path, dataset):
    write_pair(tmp_path / "a/chunks/chunk_0000", [[EOS, 1, EOS]], style="titan")
    write_pair(tmp_path / "a/chunks/chunk_0007", [[2, 3], [4, 5]], "int32", style="titan")
    write_pair(tmp_path / "a/validation", [[9, 9]], style="titan")
    write_pair(tmp_path / "b/chunk_0000", [[6, 7]], style="titan")
    (tmp_path / "a/chunks/chunking_metadata.txt").write_text("notes")
    (tmp_path / "b/manifest.json").write_text('["of another tool"]')
    data = dataset(2, chunks_dir=[str(tmp_path / "a/chunks"), str(tmp_path / "b")], packing="best_fit")
    assert all_sequences(data) == [[2, 3, EOS], [4, 5, EOS], [6, 7, EOS], [EOS, 1, EOS]]
    with pytest.raises(UserError, match=r"Did you mean .*a/chunks"):
        dataset(chunks_dir=tmp_path / "a")


def test_a_manifest_vouches_for_the_eos_of_its_own_files_only(dataset, copied):
    write_pair(copied / "extra.v2", [[1] * 500])
    data = dataset(500, data_prefix=[str(copied / "chunk_0000.bin"), str(copied / "extra.v2")], packing="best_fit")
    assert [*[1] * 500, EOS] in all_sequences(data)


DAMAGE = {
    "chunk_0000.bin is truncated": lambda f: os.truncate(f / "chunk_0000.bin", 100),
    "chunk_0000.idx is truncated": lambda f: os.truncate(f / "chunk_0000.idx", 100),
    "chunk_0000.idx is not a Megatron index": lambda f: os.truncate(f / "chunk_0000.idx", 0),
    "chunk_0000.bin does not belong to its index": lambda f: os.truncate(f / "chunk_0000.bin", 10**6),
    "chunk_0000.idx is damaged": lambda f: overwrite(f / "chunk_0000.idx", 34, b"\xff"),
    "chunk_0000.idx has version 1 and token type 7": lambda f: overwrite(f / "chunk_0000.idx", 17, b"\7"),
    "chunk_0000.bin does not have the checksum": lambda f: overwrite(f / "chunk_0000.bin", 8, b"?"),
    "chunk_0000.bin is missing": lambda f: (f / "chunk_0000.bin").unlink(),
    "chunk_0000.idx is missing": lambda f: (f / "chunk_0000.idx").unlink(),
    "chunk_0001 is not in manifest.json": lambda f: write_pair(f / "chunk_0001", [[1]]),
    "manifest.json is not valid JSON": lambda f: os.truncate(f / "manifest.json", 100),
    "manifest.json is damaged": lambda f: (f / "manifest.json").write_text(
        '{"kind": "oellm-tokens", "format_version": 1}'
    ),
    "manifest.json has format version 2": lambda f: (f / "manifest.json").write_text(
        '{"kind": "oellm-tokens", "format_version": 2}'
    ),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_is_named_before_training_even_after_a_sound_start(dataset, copied, message):
    for path in copied.iterdir():
        os.utime(path, (0, 0))  # The clock may not tick between the copy and the damage.
    dataset(chunks_dir=copied)
    DAMAGE[message](copied)
    with pytest.raises(UserError, match=re.escape(message)):
        dataset(chunks_dir=copied)


def test_data_that_does_not_suit_the_job_is_refused(tmp_path, dataset, copied):
    other = write_byte_tokenizer(tmp_path / "other")
    spec = json.loads((other / "tokenizer.json").read_text())
    spec["model"]["vocab"].update(a=98, b=97)
    (other / "tokenizer.json").write_text(json.dumps(spec))
    (tmp_path / "link").symlink_to(copied)
    for message, settings in {
        "is not the tokenizer that made": {"chunks_dir": copied, "tokenizer": other},
        "end in 256": {"chunks_dir": copied, "eos_id": 3},
        "has no document of data.min_doc_len": {"chunks_dir": copied, "min_doc_len": 10**6},
        "is named twice": {"chunks_dir": [str(copied), str(tmp_path / "link")]},
        "are both set": {"chunks_dir": copied, "data_prefix": copied / "chunk_0000"},
        "neither a folder nor the prefix": {"data_prefix": tmp_path / "typo"},
        "holds the token id 257": {"data_prefix": write_pair(tmp_path / "high", [[257]]), "vocab_size": 257},
        "holds the negative id -5": {"data_prefix": write_pair(tmp_path / "wrapped", [[-5]], "int16")},
        "needs an EOS": {"chunks_dir": copied, "eos_id": "None", "mask_eot_loss": True},
    }.items():
        with pytest.raises(UserError, match=message):
            dataset(**settings)


def test_an_index_is_keyed_by_content(tmp_path, dataset):
    def source(name):
        return dataset(3, data_prefix=tmp_path / name, packing="best_fit", cache_dir=tmp_path / "cache")

    for name in ("a", "copy"):
        os.utime(f"{write_pair(tmp_path / name, [[1, 2, 3], [4, 5]])}.bin", (0, 0))
    assert source("a").sources["train"].plan == source("copy").sources["train"].plan
    write_pair(tmp_path / "a", [[1, 2], [3, 4, 5]])  # Equal in counts and sizes.
    assert all_sequences(source("a")) == [[1, 2, EOS], [3, 4, 5, EOS]]
    assert not (tmp_path / ".oellm-cache").exists()


def test_a_damaged_index_is_named(dataset, copied):
    os.truncate(dataset(chunks_dir=copied).sources["train"].index / "start.npy", 160)
    with pytest.raises(UserError, match=r"The index .* is damaged"):
        dataset(chunks_dir=copied)


RANK = """
import sys, time
from pathlib import Path
import numpy
from oellm.data.store.cache import cached_arrays, open_array

def build():
    print("built", flush=True)
    time.sleep(float(sys.argv[2]))
    return {"numbers": numpy.arange(1000)}

print("ready", flush=True)
sys.stdin.read()
print(open_array(cached_arrays([Path(sys.argv[1])], "test", "key", build), "numbers").sum())
"""


def test_of_many_ranks_one_builds_even_after_a_builder_was_killed(tmp_path):
    def start(count, seconds):
        command = [sys.executable, "-c", RANK, str(tmp_path / "cache"), str(seconds)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        ranks = [subprocess.Popen(command, env=environment(), text=True, **pipes) for _ in range(count)]
        assert [rank.stdout.readline() for rank in ranks] == ["ready\n"] * count
        for rank in ranks:
            rank.stdin.close()
        return ranks

    (doomed,) = start(1, 600)
    assert doomed.stdout.readline() == "built\n"
    ranks = start(8, 0.3)
    doomed.kill()
    assert sorted(word for rank in ranks for word in rank.stdout.read().split()) == ["499500"] * 8 + ["built"]
    assert [rank.wait() for rank in (doomed, *ranks)] == [-9] + [0] * 8
    assert not list((tmp_path / "cache").glob(".*"))


def test_jobs_that_start_together_share_one_index_and_plan(tiny_job, copied):
    command = shell_words("data", "pack", tiny_job({"data.chunks_dir": copied, "data.packing": "best_fit"}), "--json")
    jobs = [subprocess.Popen(command, shell=True, env=environment(), stdout=subprocess.PIPE) for _ in range(6)]
    assert len({job.communicate()[0] for job in jobs}) == 1 and not any(job.returncode for job in jobs)
    assert sum(path.is_dir() for path in (copied / ".oellm-cache").iterdir()) == 2


def test_read_only_data_uses_its_own_indexes_or_the_users_cache(tmp_path, tiny_job, copied):
    job = tiny_job({"data.chunks_dir": copied})
    expected = oellm_json("data", "inspect", job, "--step", 2)
    commands = [
        f"mount --bind {copied} {copied}; mount -o remount,bind,ro {copied}",
        shell_words("data", "inspect", job, "--step", 2, "--json"),
        shell_words("data", "pack", job, "--data.packing=best_fit", "--json"),
        f"OELLM_CACHE_DIR={copied} {shell_words('data', 'pack', job, '--data.min_doc_len=2')}",
    ]
    result = with_mounts("\n".join(commands), code=2)
    sequences, packed = map(json.loads, result.stdout.splitlines())
    assert sequences == expected
    assert packed["sources"]["train"]["index"].startswith(str(copied))
    assert packed["sources"]["train"]["plan"].startswith(str(tmp_path / "user-cache"))
    assert "Set data.cache_dir" in result.stderr

    shutil.rmtree(copied / ".oellm-cache")
    assert json.loads(with_mounts("\n".join(commands[:2])).stdout) == expected
    assert not (copied / ".oellm-cache").exists()


def test_a_full_disk_leaves_no_half_index(tmp_path, tiny_job):
    disk, prefix = tmp_path / "disk", write_pair(tmp_path / "a", [[1]] * 50_000)
    disk.mkdir()
    job = tiny_job({"data.chunks_dir": None, "data.data_prefix": prefix, "data.cache_dir": disk})
    result = with_mounts(f"mount -t tmpfs -o size=100k none {disk}; {shell_words('check', job)} || find {disk} -type d")
    assert f"Cannot write to {disk}: No space left" in result.stderr and result.stdout == f"{disk}\n"


def few_handles():
    resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))


def test_thousands_of_chunks_and_many_sources_need_few_file_handles(tmp_path, tiny_job):
    for number in range(2000):
        write_pair(tmp_path / f"s{number % 20}/chunk_{number:04d}", [[number // 100, number % 100]])
    sources = [{"name": f"s{number}", "path": str(tmp_path / f"s{number}")} for number in range(20)]
    settings = {"data.sources": sources, "data.packing": "best_fit", "training.global_batch_size": 2000}
    job = tiny_job({**settings, "data.chunks_dir": None, "training.seq_len": 2})
    sequences = oellm_json("data", "inspect", job, "--step", 1, preexec_fn=few_handles)["rows"]
    assert sorted(sequence["inputs"] for sequence in sequences) == [
        [number // 100, number % 100] for number in range(2000)
    ]
    folders = [source["path"] for source in sources]
    shuffled = oellm_json(
        "data", "shuffle", *folders, "--output", tmp_path / "out", "--chunks", 50, preexec_fn=few_handles
    )
    assert shuffled["documents"] == 2000


def test_more_files_than_maps_give_the_same_sequences(tmp_path, dataset, monkeypatch):
    for number in range(30):
        write_pair(tmp_path / f"tokens/chunk_{number:04d}", [[number] * 3, [number + 100] * 5])
    data = dataset(chunks_dir=tmp_path / "tokens")
    expected = loader_of(data, 50).read(1)
    monkeypatch.setattr(loader, "MAX_MAPS", 4)
    limited = loader_of(data, 50)
    assert np.array_equal(limited.read(1), expected)
