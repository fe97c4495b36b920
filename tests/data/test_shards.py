"""Token files of other tools, as they lie in folders: which are read, and for what."""

import os
import sys
import tempfile
from pathlib import Path, PurePath

import numpy as np
import pytest

from oellm.data.store.cache import cached_arrays, open_array
from oellm.data.store.corpus import open_corpus, verify_files
from oellm.data.store.prefixes import find_files
from oellm.data.store.splits import splits_of
from oellm.errors import UserError
from tests.support.commands import run
from tests.support.token_files import write_pair


def write_shards(folder, *names):
    return [write_pair(folder / name, [[number, 256]]) for number, name in enumerate(names)]


def found(*paths, **options):
    return find_files(list(map(str, paths)), **options)[0]


@pytest.mark.parametrize("name", ["", "*", "*_tokens", "*.idx", "*.bin", "**/*.bin", "*_tokens.*", "../sh*"])
def test_a_folder_or_a_pattern_names_all_shards_in_order(tmp_path, name):
    shards = write_shards(tmp_path / "shards", "2_tokens", "10_tokens", "11_tokens")
    (tmp_path / "shards/README.md").write_text("Notes")
    assert [prefix.resolve() for prefix in found(tmp_path / "shards" / name)] == shards


def test_both_files_of_a_pair_may_be_named_as_a_shell_does(tmp_path):
    shards = write_shards(tmp_path, "a", "b.v2")
    assert found(*sorted(tmp_path.iterdir())) == shards


def test_every_data_key_reads_shards(tmp_path, dataset):
    write_shards(tmp_path / "shards", "de/00000_tokens", "de/00001_tokens", "fr/00000_tokens")
    for path in (str(tmp_path / "shards"), str(tmp_path / "shards/*/*_tokens")):
        for keys in ({"chunks_dir": path}, {"data_prefix": path}, {"sources": [{"name": "train", "path": path}]}):
            assert dataset(2, **keys).sources["train"].summary()["documents"] == 3


def test_held_out_shards_are_not_trained_on(tmp_path):
    names = ["pile_train_0_text_document", "pile_train_1_text_document", "pile_valid_text_document", "test/0"]
    shards = write_shards(tmp_path, *names)
    assert found(tmp_path) == found(tmp_path / "*") == shards[:2]
    assert found(tmp_path, split="validation") == [shards[2]]
    assert found(tmp_path / "test") == [shards[3]]
    assert len(verify_files([str(tmp_path)]).files) == 4
    shards = write_shards(tmp_path / ".nested", "validation", "train/0")
    assert found(tmp_path / ".nested") == shards[1:]
    write_shards(tmp_path / ".other", "train", "test")
    with pytest.raises(UserError, match="no validation split"):
        found(tmp_path / ".other", split="validation")


def test_no_shard_is_read_twice(tmp_path):
    shards = write_shards(tmp_path, "a/0", "a/1", "b/0")
    (tmp_path / "a/all").symlink_to("..")
    (tmp_path / "b/all").symlink_to("..")
    for suffix in (".bin", ".idx"):
        os.link(f"{shards[0]}{suffix}", tmp_path / f"b/hard{suffix}")
        os.symlink(f"{shards[1]}{suffix}", tmp_path / f"b/soft{suffix}")
    assert found(tmp_path) == found(tmp_path / "**/*.idx") == shards
    write_pair(tmp_path / "b/merged", [[0, 256], [1, 256], [2, 256]])
    with pytest.raises(UserError, match="merged is a merge"):
        found(tmp_path)


def test_half_a_pair_and_an_empty_pattern_are_refused(tmp_path):
    write_shards(tmp_path, "0", "1")
    (tmp_path / "1.idx").unlink()
    with pytest.raises(UserError, match=r"1\.idx is missing"):
        open_corpus([str(tmp_path)])
    with pytest.raises(UserError, match="matches no"):
        found(tmp_path / "x*")


@pytest.mark.parametrize(
    "expected",
    [
        {"train.jsonl": "train", "Validation.jsonl.gz": "validation", "test-00000-of-00002.parquet": "test"},
        {"web.jsonl": None, "val.jsonl": "validation", "test/a.txt": "test", "train/test.txt": "train"},
        {"wiki.train.raw": "train", "wiki.valid.raw": "validation", "more.txt": None},
        {"c4-train.00000-of-01024.json.gz": "train", "c4-validation.00000-of-00008.json.gz": "validation"},
        {"news_train.csv": "train", "books_test.csv": "test"},
        {"corpus.jsonl": None, "corpus_test.jsonl": "test"},
        {"train.tsv": "train", "dev.tsv": "validation"},
        {"training-manuals.jsonl": None, "blood-test.txt": None, "contest.txt": None, "dev/0.txt": None},
        {"data/train-00000-of-00001.parquet": "train", "data/extra-00000-of-00001.parquet": "extra"},
    ],
)
def test_only_whole_split_names_count(expected):
    assert splits_of(list(map(PurePath, expected))) == list(expected.values())


AS_USER = """
import os, sys
from oellm.data.store.corpus import open_corpus
from oellm.data.loading.documents import index_documents
from oellm.data.store.cache import open_array

os.chdir(sys.argv[1])
# This imports all that is needed, from a Python that other users may be unable to read.
open_array(index_documents(open_corpus(["shards"], "elsewhere"), 256, 1), "length")
os.setgroups([])
os.setgid(4200)
for user, umask in ((4201, 0o077), (4202, 0o002), (4202, 0o002)):
    if not os.fork():
        os.setuid(user)
        os.umask(umask)
        index = index_documents(open_corpus(["shards"]), 256, 1)
        print(open_array(index, "length").sum(), flush=True)
        os._exit(0)
    assert os.wait()[1] == 0
"""


@pytest.mark.skipif(os.getuid() != 0, reason="only root can act as two users")
def test_a_colleagues_strict_umask_closes_no_index_to_others():
    with tempfile.TemporaryDirectory() as name:  # pytest's own folders are private.
        write_shards(Path(name, "shards"), "0", "1")
        Path(name, "shards/.oellm-cache").mkdir()
        run(["chmod", "-R", "a+rwX", name])
        assert run([sys.executable, "-c", AS_USER, name]).stdout.split() == ["4"] * 3
        assert len(list(Path(name).glob("shards/.oellm-cache/documents-*/"))) == 2


KILLED_BUILDER = """
import os, sys
from pathlib import Path
from oellm.data.store.cache import cached_arrays
cached_arrays([Path(sys.argv[1])], "test", "never asked for again", lambda: os.kill(os.getpid(), 9))
"""


def test_the_draft_of_a_killed_builder_goes_when_any_index_is_next_used(tmp_path):
    def use():
        return open_array(cached_arrays([tmp_path], "test", "key", lambda: {"n": np.arange(3)}), "n").tolist()

    use()
    run([sys.executable, "-c", KILLED_BUILDER, tmp_path], code=-9)
    assert list(tmp_path.glob(".*.partial"))
    assert use() == [0, 1, 2]
    assert not list(tmp_path.glob(".*.partial"))
