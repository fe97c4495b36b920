"""The `tokenize` command: its output, and that workers, shards, kills and full disks do not change it."""

import gzip
import hashlib
import json
import os
import signal
import subprocess

import pytest

from oellm.data.tokenizer.byte_tokenizer import write_byte_tokenizer
from oellm.data.tokenizer.tokenizer import find_tokenizer
from tests.support.commands import OELLM, environment, oellm, refusal
from tests.support.corpora import EOS, jsonl, kill_when, shell_words, some_texts, with_mounts
from tests.support.reading import write_files, zip_bytes
from tests.support.token_files import contents, read_documents, read_texts

TEXTS = some_texts(3000)


@pytest.fixture(scope="module")
def job(tmp_path_factory, byte_tokenizer):
    """The arguments of a job of some 70 chunks with every kind of result, and the files that it writes."""
    folder = tmp_path_factory.mktemp("job")
    (folder / "a.jsonl").write_bytes(jsonl(TEXTS[:2500]) + b"broken\n" + jsonl(["", *TEXTS[2500:2900]]))
    (folder / "b.jsonl.gz").write_bytes(gzip.compress(b"{\n" + jsonl(TEXTS[2900:])))
    inputs = [folder / "a.jsonl", folder / "b.jsonl.gz"]
    flags = ["--tokenizer", byte_tokenizer, "--chunk-mb", 0.01, "--validation-fraction", 0.1, "--skip-bad"]
    oellm("tokenize", *inputs, *flags, "--workers", 1, "--output", folder / "out")
    return ["tokenize", *inputs, *flags], folder / "out"


@pytest.fixture
def text(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(jsonl(TEXTS[:200]))
    return tmp_path / "a.jsonl"


def test_every_text_is_in_one_part_in_the_order_of_the_input(job):
    train, held_out = read_texts(job[1]), read_texts(job[1] / "validation")
    chosen = set(held_out)
    assert train == [text for text in TEXTS if text not in chosen]
    assert held_out == [text for text in TEXTS if text in chosen]
    assert 250 < len(held_out) < 350


def test_the_manifest_records_inputs_tokenizer_counts_and_checksums(job, byte_tokenizer):
    files, documents = contents(job[1]), read_documents(job[1])
    manifest = json.loads(files["manifest.json"])
    assert (manifest["documents"], manifest["tokens"]) == (len(documents), sum(map(len, documents)))
    assert (manifest["format_version"], manifest["dtype"], manifest["eos_id"], manifest["bos_id"]) == (
        1,
        "uint16",
        EOS,
        None,
    )
    assert (manifest["skipped_records"], manifest["empty_records"]) == (2, 1)
    assert manifest["tokenizer"]["digest"] == find_tokenizer(str(byte_tokenizer)).digest
    assert len(manifest["chunks"]) > 50
    for chunk in manifest["chunks"]:
        for kind in ("bin", "idx"):
            assert chunk[f"{kind}_sha256"] == hashlib.sha256(files[f"{chunk['name']}.{kind}"]).hexdigest()
    for path, entry in zip(job[0][1:3], manifest["inputs"], strict=True):
        parts = [path.read_bytes()[span["start"] : span["end"]] for span in entry["spans"]]
        assert entry["path"] == str(path) and b"".join(parts) == path.read_bytes()
        assert [span["sha256"] for span in entry["spans"]] == [hashlib.sha256(part).hexdigest() for part in parts]


def test_a_large_input_has_its_checksum_and_every_text(tmp_path, tokenize, text):
    text.write_bytes(jsonl(TEXTS) * 8)  # Several batches, and hashed in a thread.
    ((span,),) = (entry["spans"] for entry in json.loads(tokenize(text, "--json").stdout)["inputs"])
    assert span["end"] > 5e6 and span["sha256"] == hashlib.sha256(text.read_bytes()).hexdigest()
    assert read_texts(tmp_path / "out") == TEXTS * 8


def test_skipped_records_are_listed_by_file_and_line(job):
    listed = map(json.loads, (job[1] / "skipped.jsonl").read_text().splitlines())
    assert [(entry["path"], entry["line"]) for entry in listed] == [(str(job[0][1]), 2501), (str(job[0][2]), 1)]


def test_more_workers_write_the_same_bytes(job, tmp_path):
    result = oellm(*job[0], "--workers", 3, "--output", tmp_path / "out", "--json")
    assert contents(tmp_path / "out") == contents(job[1])
    assert json.loads(result.stdout)["skipped_records"] == 2 and "skipped 2 broken" in result.stderr


def test_shards_one_after_the_other_write_the_same_bytes(job, tmp_path):
    for shard in (2, 0):
        oellm(*job[0], "--shard", f"{shard}/3", "--workers", 1, "--output", tmp_path / "out")
    for folder in (tmp_path / "out", tmp_path / "out/validation", tmp_path / "out/chunk_0000"):
        assert "is unfinished" in refusal("data", "inspect", folder)
    oellm(*job[0], "--shard", "1/3", "--workers", 1, "--output", tmp_path / "out")
    assert contents(tmp_path / "out") == contents(job[1])


def test_shards_at_once_write_the_same_bytes_even_if_one_runs_twice(job, tmp_path):
    command = [*OELLM, *job[0], "--workers", 1, "--output", tmp_path / "out", "--shard"]
    shards = [subprocess.Popen([*map(str, command), f"{n}/3"], env=environment()) for n in (0, 1, 2, 1)]
    assert [shard.wait() for shard in shards] == [0] * 4
    assert contents(tmp_path / "out") == contents(job[1])


def test_after_kills_the_same_command_writes_the_same_bytes(job, tmp_path):
    output = tmp_path / "out"
    kill_when(output.exists, *job[0], "--output", output)
    for count, how in ((3, signal.SIGKILL), (12, signal.SIGTERM)):
        kill_when(
            lambda n=count: len(list(output.glob("*.idx"))) >= n,
            *job[0],
            "--workers",
            1,
            "--output",
            output,
            signal=how,
        )
    assert "unfinished job that differs in: bos_id" in refusal(*job[0], "--bos-token", "a", "--output", output)
    assert "chunks are done already" in oellm(*job[0], "--output", output).stderr
    assert contents(output) == contents(job[1])


def test_an_interrupt_ends_the_workers_without_a_traceback(job, tmp_path):
    output = tmp_path / "out"
    errors = kill_when(lambda: any(output.glob("*.idx")), *job[0], "--output", output, signal=signal.SIGINT)
    assert "Traceback" not in errors and not (output / "manifest.json").exists()


def test_a_full_disk_is_an_error_and_the_job_goes_on_when_there_is_room(job, tmp_path):
    disk, command = tmp_path / "disk", shell_words(*job[0], "--output", tmp_path / "disk/out")
    disk.mkdir()
    result = with_mounts(
        f"mount -t tmpfs -o size=700k none {disk}; {command} || echo exit $?; ls {disk}/out;"
        f"mount -o remount,size=20m {disk}; {command}; cp -r {disk}/out {tmp_path}"
    )
    assert "exit 1" in result.stdout and "chunk_" in result.stdout and "manifest" not in result.stdout
    assert "No space left on device. Make room" in result.stderr and "Traceback" not in result.stderr
    assert contents(tmp_path / "out") == contents(job[1])


def test_copies_of_a_text_never_straddle_the_split(tmp_path, tokenize):
    (tmp_path / "a.jsonl").write_bytes(jsonl(TEXTS[:100] * 2) + jsonl(TEXTS[:100], ensure_ascii=True))
    tokenize(tmp_path / "a.jsonl", "--validation-fraction", 0.5, "--chunk-mb", 0.01)
    train, held_out = (set(read_texts(tmp_path / name)) for name in ("out", "out/validation"))
    assert train and held_out and not train & held_out
    # The side of a text is promised: another release must not move held-out texts into training.
    assert held_out == {text for text in TEXTS[:100] if hashlib.sha256(text.encode()).digest()[0] < 128}


def test_a_broken_line_stops_the_job_and_the_corrected_file_finishes_it(tmp_path, tokenize, text):
    text.write_bytes(jsonl(TEXTS[:150]) + b"{\n" + jsonl(TEXTS[150:200]))
    flags = ["--chunk-mb", 0.01, "--workers", 1]
    assert f"{text}, line 151: this is not valid JSON" in tokenize(text, *flags, code=2).stderr
    assert not (tmp_path / "out/manifest.json").exists()
    text.write_bytes(jsonl(TEXTS[:60]))
    tokenize(text, *flags)
    assert read_texts(tmp_path / "out") == TEXTS[:60]


def test_a_wrong_key_lists_the_keys_and_leaves_nothing_in_the_way(tmp_path, tokenize, text):
    text.write_bytes(jsonl(TEXTS[:5], key="content"))
    assert tokenize(text, code=2).stderr.endswith("the keys found are: content.\n")
    assert "5 of 5 records cannot be read" in tokenize(text, "--skip-bad", code=2).stderr
    assert not (tmp_path / "out").exists()
    tokenize(text, "--text-key", "content", "--bos-token", "^")
    assert read_texts(tmp_path / "out") == [f"^{text}" for text in TEXTS[:5]]


@pytest.mark.parametrize("chunk_mb", [256, 0.001])
def test_a_file_of_which_most_records_fail_is_refused_even_with_skip_bad(tmp_path, tokenize, text, chunk_mb):
    # In turns, so that no single chunk shows it.
    (tmp_path / "b.jsonl").write_bytes((jsonl(["a"]) + jsonl(["b", "c"], key="body")) * 100)
    flags = ["--skip-bad", "--chunk-mb", chunk_mb, "--workers", 1]
    assert "b.jsonl: 200 of 300 records cannot be read" in tokenize(text, tmp_path / "b.jsonl", *flags, code=2).stderr
    assert not (tmp_path / "out/manifest.json").exists()


def test_a_folder_of_which_most_files_fail_is_refused_and_one_bad_member_is_listed(tmp_path, tokenize):
    files = {"a.txt": b"plain", "b.txt": b"caf\xe9", "c.txt": b"\xe9t\xe9"}
    assert "2 of 3 records" in tokenize(write_files(tmp_path / "in", files), "--skip-bad", output="o", code=2).stderr
    (tmp_path / "a.zip").write_bytes(zip_bytes({**files, "c.txt": b"mended"}))
    assert tokenize(tmp_path / "a.zip", code=2).stderr.endswith("as with iconv.\n")
    tokenize(tmp_path / "a.zip", "--skip-bad")
    listed = json.loads((tmp_path / "out/skipped.jsonl").read_text())
    assert (read_texts(tmp_path / "out"), listed["member"], listed["line"]) == (["plain", "mended"], "b.txt", 1)


def test_an_empty_part_is_an_error_and_leaves_nothing_in_the_way(tmp_path, tokenize):
    (tmp_path / "a.txt").write_text("".join(f"Line {number}\n" for number in range(100)))
    assert "--text-unit" in tokenize(tmp_path / "a.txt", "--validation-fraction", 0.1, code=2).stderr
    assert not (tmp_path / "out").exists()
    tokenize(tmp_path / "a.txt", "--validation-fraction", 0.1, "--text-unit", "line")
    assert read_texts(tmp_path / "out/validation")


def test_the_tokenizers_own_end_token_separates_documents(tmp_path, tokenize):
    tokenizer = write_byte_tokenizer(tmp_path / "tokenizer")
    for file in tokenizer.iterdir():
        file.write_text(file.read_text().replace("<|endoftext|>", "</s>"))
    (tmp_path / "a.txt").write_text("One\n</s>\nTwo</s>Three\n<|endoftext|>\nFour")
    tokenize(tmp_path / "a.txt", tokenizer=tokenizer)
    assert read_texts(tmp_path / "out") == ["One", "Two", "Three", "Four"]


def as_of_the_first_release(path):
    record = json.loads(path.read_text())
    path.write_text(json.dumps({key: record[key] for key in record.keys() - {"reading_rules", "counts"}}))


@pytest.mark.parametrize(("text", "is_kept"), [("One document", True), ("One\n<|endoftext|>\nTwo", False)])
def test_work_of_the_first_release_is_kept_only_where_it_is_todays(tmp_path, tokenize, text, is_kept):
    folder = write_files(tmp_path / "in", {"a.txt": text, "b.txt": "b" * 2000})
    tokenize(folder, "--chunk-mb", 0.001, "--shard", "0/2")
    as_of_the_first_release(tmp_path / "out/.unfinished/chunk_0000.json")
    assert ("done already" in tokenize(folder, "--chunk-mb", 0.001, "--workers", 1).stderr) == is_kept
    as_of_the_first_release(tmp_path / "out/manifest.json")
    said = tokenize(folder, "--chunk-mb", 0.001, code=0 if is_kept else 2).stderr
    assert ("complete already" if is_kept else "an earlier oellm cut") in said


def test_a_truncated_archive_is_an_error_even_with_skip_bad(tmp_path, tokenize):
    (tmp_path / "a.json.gz").write_bytes(gzip.compress(jsonl(TEXTS))[:-100])
    assert "a.json.gz is truncated" in tokenize(tmp_path / "a.json.gz", "--skip-bad", code=2).stderr
    assert not (tmp_path / "out").exists()


def test_an_endless_record_is_refused_without_being_read(tokenize, text):
    text.write_bytes(b'{"text": "')
    os.truncate(text, 1 << 37)
    assert "line 1: the record is larger than the limit of 64 MB" in tokenize(text, code=2, timeout=120).stderr


def test_other_data_in_the_output_folder_is_never_overwritten(tmp_path, tokenize, text):
    (tmp_path / "other").mkdir()
    (tmp_path / "other/chunk_0000.bin").write_text("precious")
    tokenize(text)
    before = contents(tmp_path)
    assert "holds other files" in tokenize(text, output="other", code=2).stderr
    assert "is a file" in tokenize(text, output="a.jsonl", code=2).stderr
    assert "differs in: eos_id" in tokenize(text, "--eos-id", 0, code=2).stderr
    assert "complete already" in tokenize(text).stderr
    text.write_bytes(before["a.jsonl"].replace(b"fox", b"dog"))
    assert "an earlier version of" in tokenize(text, code=2).stderr
    assert contents(tmp_path) == {**before, "a.jsonl": text.read_bytes()}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--shard", "3/3"], "I from 0 to N - 1"),
        (["--eos-token", "</s>"], 'has no token "</s>"'),
        (["--eos-id", "257"], "beyond the tokenizer's highest id"),
        (["--bos"], "name no BOS"),
        (["--no-bos", "--bos-token", "a"], "not both"),
        (["--split", "test"], "is not one"),
        (["--text-unit", "line"], "--text-unit is for plain text"),
    ],
)
def test_flags_that_cannot_work_are_refused(tokenize, text, flags, message):
    assert message in tokenize(text, *flags, code=2).stderr
