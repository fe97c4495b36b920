"""`oellm data`."""

import json
import os
import resource
import shutil
from collections import Counter

import numpy as np
import pytest

from oellm.config.load import load_job
from oellm.data.loading.loader import Loader
from oellm.data.tokenizer.byte_tokenizer import write_byte_tokenizer
from oellm.planning.plan import make_plan
from tests.support.commands import oellm, oellm_json, refusal
from tests.support.corpora import EOS, jsonl, kill_when, numbered_documents, shell_words, some_texts, with_mounts
from tests.support.token_files import contents, read_documents, read_pair, read_texts, write_index, write_pair
from tests.test_sides import on_login_node


@pytest.mark.parametrize("name", ["inspect", "verify", "shuffle", "pack"])
def test_each_help_has_an_example(name):
    assert f"  oellm data {name} " in oellm("data", name, "--help").stdout.partition("Example")[2]


def test_inspect_counts_and_bins_the_lengths(tmp_path):
    write_pair(tmp_path / "a/chunk_0000", [[1], [2] * 3, []])
    write_pair(tmp_path / "a/chunk_0001", [], "int32")
    write_pair(tmp_path / "a/chunk_0002", [[3] * 2, [4] * 8], style="titan")
    before, facts = contents(tmp_path), oellm_json("data", "inspect", tmp_path / "a", "--samples", 9)
    assert (facts["files"], facts["documents"], facts["tokens"]) == (3, 5, 14)
    assert facts["lengths"] == {"min": 0, "median": 2, "p90": 8, "p99": 8, "max": 8}
    bins = [(0, 0, 1, 0), (1, 1, 1, 1), (2, 3, 2, 5), (4, 7, 0, 0), (8, 15, 1, 8)]
    assert [tuple(entry.values()) for entry in facts["histogram"]] == bins
    assert [sample["ids"] for sample in facts["samples"]] == read_documents(tmp_path / "a")
    assert contents(tmp_path) == before and not (tmp_path / "a/.oellm-cache").exists()
    assert "documents  0" in oellm("data", "inspect", tmp_path / "a/chunk_0001").stdout


def test_inspect_decodes_samples_with_the_tokenizer_that_made_them(tokens, tiny_job):
    texts, samples = read_texts(tokens), oellm_json("data", "inspect", tokens)["samples"]
    assert [s["text"] for s in samples] == [f"{texts[s['document']]}<|endoftext|>" for s in samples] != []
    assert oellm_json("data", "inspect", tiny_job())["sources"]["train"]["samples"] == samples
    shown = oellm("data", "inspect", tokens).stdout
    assert "documents  60" in shown and "###" in shown and samples[0]["text"] in shown
    assert "not the tokenizer that made" in refusal("data", "inspect", tokens, "--tokenizer", "openai-community/gpt2")


@pytest.mark.parametrize("packing", ["concat", "best_fit"])
def test_inspect_shows_the_sequences_of_a_step_and_where_they_are_stored(tmp_path, tiny_job, tokens, packing):
    write_pair(tmp_path / "bare", [list(b"no EOS here"), list(b"nor here, in a document longer than a row")])
    sources = [{"name": n, "path": str(p), "weight": 1} for n, p in (("bare", tmp_path / "bare"), ("ours", tokens))]
    job = tiny_job({"data.chunks_dir": None, "data.sources": sources, "data.packing": packing})
    plan, sequences = make_plan(load_job(job)), oellm_json("data", "inspect", job, "--step", 3)["rows"]
    for name, array in Loader(plan.dataset, plan.timeline()).read(3)._asdict().items():
        assert [sequence[name] for sequence in sequences] == array.tolist()
    assert Counter(sequence["source"] for sequence in sequences) == (
        {"bare": 6, "ours": 6} if packing == "concat" else {"bare": 7, "ours": 5}  # Its sequences hold fewer tokens.
    )
    assert {sequence["epoch"] == 1 for sequence in sequences if sequence["source"] == "ours"} == {True}
    assert min(sequence["epoch"] for sequence in sequences if sequence["source"] == "bare") > 5
    for sequence in sequences:
        stored = []
        for piece in sequence["pieces"]:
            stored += np.fromfile(piece["file"], np.uint16)[piece["first_token"] :][: piece["tokens"]].tolist()
            stored += [EOS] * piece["eos_added"]
        assert stored == [sequence["inputs"][0], *(label for label in sequence["labels"] if label >= 0)]
        assert sequence["text"] == "".join("<|endoftext|>" if token == EOS else chr(token) for token in stored[:32])
    assert "bare.bin: 11 tokens from token 0, and an EOS" in oellm("data", "inspect", job, "--step", 3, "--full").stdout


def test_inspect_shows_a_trained_step_as_it_was_before_the_job_changed(tiny_job):
    job = tiny_job({"training.steps": 2, "training.global_batch_size": 4})
    planned = [oellm_json("data", "inspect", job, "--training.steps=4", "--step", step)["rows"] for step in (2, 3, 4)]
    oellm("train", job)
    job = tiny_job({"training.steps": 4, "training.global_batch_size": 8})
    assert oellm_json("data", "inspect", job, "--step", 2)["rows"] == planned[0]
    next_step = oellm_json("data", "inspect", job, "--step", 3)["rows"]
    assert [sequence["inputs"] for sequence in next_step] == [
        sequence["inputs"] for sequence in planned[1] + planned[2]
    ]


def test_inspect_says_when_it_cannot_know_the_step(tiny_job, tokens):
    job = tiny_job({"training.global_batch_size": None})
    assert "give --ranks" in oellm("data", "inspect", job, "--step", 1).stderr
    assert len(oellm_json("data", "inspect", job, "--step", 1, "--ranks", 3)["rows"]) == 6
    assert "has no step 7" in refusal("data", "inspect", job, "--step", 7)
    assert "Give a job file" in refusal("data", "inspect", tokens, "--step", 1)
    assert "--sample" in refusal("data", "inspect", tokens, "--sample", 1)


def test_verify_reads_everything_and_names_every_bad_file(tmp_path, tokenize, byte_tokenizer):
    (tmp_path / "a.jsonl").write_bytes(jsonl(some_texts(200)))
    tokenize(tmp_path / "a.jsonl", "--chunk-mb", 0.01, "--validation-fraction", 0.3)
    output = tmp_path / "out"
    facts = oellm_json("data", "verify", output, "--tokenizer", byte_tokenizer)
    assert (facts["documents"], facts["highest_id"], facts["files_without_checksums"]) == (200, EOS, 0)
    assert "not the tokenizer that made" in refusal("data", "verify", output, "--tokenizer", "openai-community/gpt2")

    rotten = output / "validation/chunk_0001.bin"
    status = rotten.stat()
    rotten.write_bytes(b"?" + rotten.read_bytes()[1:])
    os.utime(rotten, ns=(status.st_atime_ns, status.st_mtime_ns))
    os.truncate(output / "chunk_0000.bin", 10)
    (output / "chunk_0002.idx").unlink()
    lines = refusal("data", "verify", output).splitlines()
    problems = ["chunk_0000.bin is truncated", "chunk_0002.idx is missing", f"{rotten} does not have the checksum"]
    assert all(problem in line for problem, line in zip(problems, lines, strict=True))


def test_verify_says_what_it_cannot_check_in_the_files_of_others(tmp_path, byte_tokenizer):
    prefix = write_pair(tmp_path / "a", [[1, 300]], style="titan")
    assert "only their structure" in oellm("data", "verify", prefix).stdout
    assert "holds the id 300" in refusal("data", "verify", prefix, "--tokenizer", byte_tokenizer)


@pytest.fixture(scope="module")
def unshuffled(tmp_path_factory):
    """The arguments for 4 MB in two token types, the documents, and what they shuffle to."""
    folder, documents = (
        tmp_path_factory.mktemp("shuffle"),
        numbered_documents([1 + n * n % 97 for n in range(20_000)], 0),
    )
    write_pair(folder / "in/chunk_0000", documents[:500], style="titan")
    write_pair(folder / "in/chunk_0001", documents[500:], "int32")
    arguments = ["data", "shuffle", folder / "in", "--chunks", 70]
    oellm(*arguments, "--output", folder / "out")
    return arguments, documents, folder / "out"


def test_shuffle_keeps_every_document_and_mixes_them(unshuffled):
    _, documents, output = unshuffled
    shuffled = read_documents(output)
    assert sorted(shuffled) == documents
    starts = [document[0] for document in shuffled]
    assert abs(np.corrcoef(starts, range(len(starts)))[0, 1]) < 0.03
    assert abs(np.corrcoef(starts[1:], starts[:-1])[0, 1]) < 0.03
    assert {len(read_pair(path.with_suffix(""))) for path in output.glob("*.idx")} == {285, 286}
    assert oellm_json("data", "verify", output)["files_without_checksums"] == 0


def test_the_order_follows_from_the_seed_alone(tmp_path, unshuffled):
    arguments, _, output = unshuffled
    assert len(oellm_json(*arguments[:3], "--output", tmp_path / "a", "--chunk-mb", 1, "--memory-mb", 1)["chunks"]) == 4
    assert read_documents(tmp_path / "a") == read_documents(output)
    oellm(*arguments[:3], "--output", tmp_path / "b", "--seed", 1)
    assert read_documents(tmp_path / "b")[:5] != read_documents(output)[:5]


def test_a_killed_shuffle_is_finished_by_the_same_command(tmp_path, unshuffled):
    arguments, output = [*unshuffled[0], "--output", tmp_path / "out"], tmp_path / "out"
    kill_when(lambda: any(output.glob(".unfinished/piles-*/1")), *arguments, "--memory-mb", 1)
    kill_when((output / "chunk_0003.bin").exists, *arguments, "--memory-mb", 2)
    assert "is unfinished" in refusal("data", "verify", output)
    assert "unfinished job that differs in: seed" in refusal(*arguments, "--seed", 1)
    oellm(*arguments, "--memory-mb", 2)
    assert contents(output) == contents(unshuffled[2])


def test_shuffle_on_a_full_disk_is_an_error_and_can_go_on(tmp_path, unshuffled):
    disk, command = tmp_path / "disk", shell_words(*unshuffled[0], "--memory-mb", 1, "--output", tmp_path / "disk/out")
    disk.mkdir()
    attempts = "".join(
        f"mount -o remount,size={size} {disk}; {command} || echo exit $?;" for size in ("2m", "6m", "20m")
    )
    result = with_mounts(f"mount -t tmpfs none {disk}; {attempts} cp -r {disk}/out {tmp_path}")
    assert result.stdout == "exit 1\n" * 2 and result.stderr.count("No space left on device. Make room") == 2
    assert contents(tmp_path / "out") == contents(unshuffled[2])


def test_shuffle_never_overwrites(unshuffled, tokens):
    arguments, _, output = unshuffled
    before = contents(output.parent)
    assert "complete already" in oellm(*arguments, "--output", output).stderr
    assert "finished shuffle that differs in: seed" in refusal(*arguments, "--output", output, "--seed", 1)
    assert "holds other files" in refusal(*arguments, "--output", arguments[2])
    assert "holds other token files" in refusal(*arguments, "--output", tokens)
    assert "cannot fill 70 chunks" in refusal(
        "data", "shuffle", tokens, "--chunks", 70, "--output", output.parent / "new"
    )
    assert contents(output.parent) == before


def test_shuffle_takes_files_larger_than_memory(tmp_path):
    limit = 150 << 20
    write_index(tmp_path / "a", [10_000] * 12_000, "uint16", [])
    with (tmp_path / "a.bin").open("wb") as file:
        file.truncate(240_000_000)
    options = {
        "preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_DATA, (limit, limit)),
        "env": {"OPENBLAS_NUM_THREADS": 1},
    }
    arguments = ["data", "shuffle", tmp_path / "a", "--output", tmp_path / "out"]
    assert "fewer --memory-mb" in oellm(*arguments, code=1, **options).stderr
    assert oellm_json(*arguments, "--memory-mb", 16, **options)["tokens"] == 120_000_000
    shutil.rmtree(tmp_path / "out")


def test_shuffle_hands_on_the_tokenizer_and_promises_no_eos_that_an_input_lacks(tmp_path, tokens, tokenize):
    original = json.loads((tokens / "manifest.json").read_text())
    alone = oellm_json("data", "shuffle", tokens, "--output", tmp_path / "alone")
    assert (alone["tokenizer"], alone["eos_id"]) == (original["tokenizer"], EOS)
    joined = oellm_json(
        "data", "shuffle", tokens, write_pair(tmp_path / "bare", [[1]]), "--output", tmp_path / "joined"
    )
    assert (joined["tokenizer"], joined["eos_id"]) == (original["tokenizer"], None)

    file = write_byte_tokenizer(tmp_path / "other") / "tokenizer.json"
    file.write_text(file.read_text().replace("endoftext", "end"))
    (tmp_path / "a.txt").write_text("a")
    tokenize(tmp_path / "a.txt", "--eos-id", EOS, tokenizer=file)
    assert "different tokenizers" in refusal(
        "data", "shuffle", tokens, tmp_path / "out", "--output", tmp_path / "mixed"
    )


def test_pack_builds_all_that_the_job_will_need(tmp_path, tiny_job):
    prefix = write_pair(tmp_path / "a/pair", [[1] * 20, [2] * 11, [3] * 21])
    job = tiny_job({"data.chunks_dir": None, "data.data_prefix": prefix, "data.packing": "best_fit"})
    source = oellm_json("data", "pack", job)["sources"]["train"]
    assert (source["rows_per_epoch"], source["padding"]) == (2, pytest.approx(11 / 66))
    built = {path: path.stat().st_mtime_ns for path in (tmp_path / "a").rglob("*")}
    assert str(make_plan(load_job(job)).dataset.sources["train"].plan) == source["plan"]
    assert {path: path.stat().st_mtime_ns for path in (tmp_path / "a").rglob("*")} == built
    assert "needs no plan" in oellm("data", "pack", job, "--data.packing=concat").stderr


def test_every_data_command_works_on_the_login_side(tmp_path, tiny_job, tokens):
    job = tiny_job({"data.packing": "best_fit"})
    assert "60 documents" in on_login_node("data", "verify", tokens).stdout
    assert "60 documents" in on_login_node("data", "shuffle", tokens, "--output", tmp_path / "out").stderr
    assert "padding" in on_login_node("data", "pack", job).stdout
    for arguments, expected in (([tokens], "documents  60"), ([job, "--step", 1], "sequence 11")):
        result = on_login_node("data", "inspect", *arguments)
        assert expected in result.stdout and "decoding needs the tokenizers library" in result.stderr
