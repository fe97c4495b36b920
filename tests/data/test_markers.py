"""The tokenizer, the training data and the validation sets of a job agree, or the job is refused."""

import json
import shutil

import pytest

from oellm.config.load import load_job
from oellm.data.store.corpus import open_corpus
from oellm.data.store.manifest import write_manifest
from oellm.data.store.markers import markers_of
from oellm.data.tokenizer.tokenizer import find_tokenizer
from oellm.errors import UserError
from oellm.files import sha256_file, sha256_json
from oellm.planning.data.agreement import FRESH, Earlier, settle_sources, settle_validation
from tests.support.jobs import write_job
from tests.support.token_files import write_index, write_pair
from tests.support.tokenizer_folders import byte_level, change, listed, token

EOS, OTHER_END, BOS, VOCABULARY = 256, 257, 258, 300
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False}
LOWER_CASE = {"normalizer": {"type": "Lowercase"}}


@pytest.fixture
def job(tmp_path):
    return load_job(write_job(tmp_path / "job.toml", {"training.seq_len": 8}))


@pytest.fixture
def warnings():
    return []


@pytest.fixture
def tokenizer(tmp_path):
    return find_tokenizer(str(byte_level(tmp_path / "tokenizer", specials=["<|end|>", "<s>"])))


@pytest.fixture
def files(tmp_path):
    """Another program's token files, or with `made_by`, ours."""

    def write(name, first=(), last=(), made_by=None, **options):
        documents = [[*first, *f"text {number}.".encode(), *last] for number in range(50)]
        prefix = write_pair(tmp_path / name / "chunk_0000", documents, **options)
        if made_by:
            checksums = {f"{kind}_sha256": sha256_file(prefix.with_suffix(f".{kind}")) for kind in ("bin", "idx")}
            chunk = {"name": prefix.name, "documents": 50, "tokens": sum(map(len, documents)), **checksums}
            write_manifest(prefix.parent, [chunk], eos_id=last[0], bos_id=None, tokenizer=made_by)
        return open_corpus([str(prefix.parent)])

    return write


def first_release_record(folder):
    """Its digests are of `tokenizer.json` alone, as that is spelt."""
    spec = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = {**spec["model"]["vocab"], **{each["content"]: each["id"] for each in spec["added_tokens"]}}
    rules = [spec.get("normalizer"), spec.get("pre_tokenizer")]
    return {"name": str(folder), "digest": sha256_json([vocabulary, []]), "rules_digest": sha256_json(rules)}


@pytest.mark.parametrize("style", ["megatron", "titan"])
def test_markers_are_the_special_tokens_that_most_documents_have(files, tokenizer, style):
    assert markers_of(files("both", [BOS], [OTHER_END], style=style), tokenizer) == (BOS, OTHER_END)
    assert markers_of(files("neither", style=style), tokenizer) == (None, None)  # Though all end in a full stop.


def test_markers_are_those_of_documents_and_not_of_their_sentences(tmp_path, tokenizer):
    prefix = write_pair(tmp_path / "a", [[BOS, 1, 2, 3, 4, OTHER_END]] * 9)
    write_index(prefix, [2] * 27, "uint16", range(0, 28, 3))
    assert markers_of(open_corpus([str(prefix)]), tokenizer) == (BOS, OTHER_END)


def test_documents_get_one_end_token_and_it_is_that_of_the_other_sources(job, warnings, files, tokenizer):
    bare, ended = files("bare"), files("ended", last=[OTHER_END])
    assert settle_sources(job, [bare], tokenizer, VOCABULARY, FRESH, warnings) == [EOS]
    assert settle_sources(job, [bare, ended], tokenizer, VOCABULARY, FRESH, warnings) == [OTHER_END, OTHER_END]
    assert settle_validation(job, bare, [(ended, OTHER_END)], tokenizer, VOCABULARY, FRESH, warnings) == OTHER_END


def test_a_run_that_began_with_a_second_end_token_keeps_it(job, warnings, files, tokenizer):
    ended = files("ended", last=[OTHER_END])
    resumed = Earlier.of({"sources": {"train": {"digest": ended.digest, "eos_id": EOS}}}, is_resumed=True)
    replayed = Earlier.of_replay({"tokenizer": {}, "data": {"train": {"digest": ended.digest}}}, tokenizer)
    for earlier in (resumed, replayed):
        assert settle_sources(job, [ended], tokenizer, VOCABULARY, earlier, warnings) == [EOS]
        assert settle_validation(job, ended, [(ended, EOS)], tokenizer, VOCABULARY, earlier, warnings) == EOS
    assert warnings == []


@pytest.mark.parametrize(
    ("trained", "validated", "remedy"),
    [
        (([], [EOS]), ([BOS], [EOS]), "--no-bos"),
        (([BOS], [EOS]), ([], [EOS]), "--bos-token '<s>'"),
        (([], [OTHER_END]), ([], [EOS]), "--eos-id 257"),
    ],
)
def test_validation_documents_have_the_markers_of_training(job, warnings, files, tokenizer, trained, validated, remedy):
    training = [(files("training", *trained), trained[1][0])]
    with pytest.raises(UserError, match=remedy):
        settle_validation(job, files("validation", *validated), training, tokenizer, VOCABULARY, FRESH, warnings)


def test_other_rules_or_unknown_ids_are_refused_unless_the_run_began_so(job, warnings, files, tmp_path):
    maker = find_tokenizer(str(byte_level(tmp_path / "maker")))
    other = find_tokenizer(str(byte_level(tmp_path / "other", spec=LOWER_CASE)))
    mistakes = {
        f"which was {maker.name}: it has another normalizer": files("ours", last=[EOS], made_by=maker.record()),
        "has 257 ids, but .* holds the token id 280": files("high", [280]),
    }
    for message, corpus in mistakes.items():
        with pytest.raises(UserError, match=message):
            settle_sources(job, [corpus], other, VOCABULARY, FRESH, warnings)
        assert settle_sources(job, [corpus], other, VOCABULARY, Earlier(is_lenient=True), warnings) == [EOS]
    assert len(warnings) == 2


@pytest.mark.parametrize("is_first_release", [False, True])
@pytest.mark.parametrize(
    "spelling",
    [
        {"pre_tokenizer": BYTE_LEVEL},
        {"pre_tokenizer": {"type": "Sequence", "pretokenizers": [{**BYTE_LEVEL, "trim_offsets": False}]}},
        {"normalizer": {"type": "Sequence", "normalizers": []}},
    ],
)
def test_rules_that_are_only_spelt_differently_are_equal(job, warnings, files, tmp_path, spelling, is_first_release):
    maker = byte_level(tmp_path / "maker")
    record = first_release_record(maker) if is_first_release else find_tokenizer(str(maker)).record()
    other = find_tokenizer(str(byte_level(tmp_path / "other", spec=spelling)))
    assert settle_sources(job, [files("ours", last=[EOS], made_by=record)], other, VOCABULARY, FRESH, warnings) == [EOS]
    assert warnings == []


def test_files_of_the_first_release_still_match_their_folder_and_keep_their_rules(job, warnings, files, tmp_path):
    folder = byte_level(tmp_path / "maker", spec=LOWER_CASE, tokenizer_class="Qwen2Tokenizer")
    change(
        folder / "tokenizer_config.json", added_tokens_decoder=listed(token(EOS, "<|endoftext|>"), token(257, "<a>"))
    )
    record = first_release_record(folder)
    tokenizer = find_tokenizer(str(shutil.move(folder, tmp_path / "moved")))
    assert (tokenizer.vocab_size, tokenizer.spec()["normalizer"]) == (258, {"type": "NFC"})
    corpus = files("ours", last=[EOS], made_by=record)
    assert settle_sources(job, [corpus], tokenizer, VOCABULARY, FRESH, warnings) == [EOS]
    assert tokenizer.with_rules_of(record).spec()["normalizer"] == LOWER_CASE["normalizer"]
    assert tokenizer.as_recorded(record["digest"], record["rules_digest"]).vocab_size == 257
