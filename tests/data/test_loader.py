"""Properties of the sequences, on seeded random corpora in which no token occurs twice."""

import hashlib
import itertools
import json
import random
from collections import Counter
from dataclasses import asdict

import numpy as np
import pytest

from oellm.data.loading.loader import IGNORED
from oellm.data.loading.mixing import Cursor, Timeline
from tests.support.corpora import EOS, loader_of, numbered_documents, tokens_of
from tests.support.token_files import write_index, write_pair

each_packing = pytest.mark.parametrize("packing", ["concat", "best_fit"])


def random_corpus(folder, seed, first=1000, count=None, longest=None):
    """Chunks of both styles, with empty documents, and an EOS on only some. Returns what an epoch must hold."""
    generator = random.Random(seed)
    count, longest = count or generator.choice([1, 2, 30, 300, 700]), longest or generator.choice([1, 5, 40, 150])
    documents = numbered_documents([generator.randint(1, longest) for _ in range(count)], first)
    chunks = [[] for _ in range(generator.randint(1, 5))]
    for document in documents:
        generator.choice(chunks).extend([document + [EOS] * generator.randint(0, 1)] + [[]] * generator.randint(0, 1))
    for number, chunk in enumerate(chunks):
        dtype, style = generator.choice(["int32", "int64"]), generator.choice(["megatron", "titan"])
        write_pair(folder / f"chunk_{2 * number:04d}", chunk, dtype, style)
    return [[*document, EOS] for document in documents]


def epochs_of(data, count):
    """The tokens of each of the first epochs."""
    summary = data.sources["train"].summary()
    sequences = tokens_of(loader_of(data, int(count * summary["rows_per_epoch"]) + 1).read(1))
    stream, size = list(itertools.chain(*sequences)), summary["tokens"]
    return [stream[number * size : (number + 1) * size] for number in range(count)]


def split_at_eos(stream):
    ends = [place + 1 for place, token in enumerate(stream) if token == EOS]
    return [stream[first:end] for first, end in zip([0, *ends], ends)]


@each_packing
@pytest.mark.parametrize("seed", range(25))
def test_every_token_appears_once_in_each_epoch(tmp_path, dataset, packing, seed):
    documents = random_corpus(tmp_path / "tokens", seed)
    data = dataset(
        random.Random(-seed).choice([1, 2, 7, 16, 100]), chunks_dir=tmp_path / "tokens", packing=packing, seed=seed
    )
    for epoch in epochs_of(data, 3):
        assert sorted(epoch) == sorted(itertools.chain(*documents))
    firsts, lasts = {document[0] for document in documents}, {document[-2] for document in documents}
    for sequence in tokens_of(loader_of(data, 300).read(1)):
        for token, following in zip(sequence, sequence[1:]):
            if token != EOS:
                assert following == (EOS if token in lasts else token + 1)
            elif packing == "concat":  # Best fit may go on with the rest of a long document.
                assert following in firsts


@each_packing
def test_each_epoch_and_seed_has_a_new_order_that_mixes_the_whole_corpus(tmp_path, dataset, packing):
    documents = random_corpus(tmp_path / "tokens", 0, count=40_000, longest=6)  # More than two windows.
    first, second = epochs_of(dataset(chunks_dir=tmp_path / "tokens", packing=packing), 2)
    (reseeded,) = epochs_of(dataset(chunks_dir=tmp_path / "tokens", packing=packing, seed=1), 1)
    neighbours, firsts = [], {document[0] for document in documents}
    for epoch in (first, second, reseeded):
        starts = [token for token in epoch if token in firsts]
        assert sorted(starts) == sorted(firsts)
        assert abs(np.corrcoef(starts, range(len(starts)))[0, 1]) < 0.03
        neighbours.append(set(zip(starts, starts[1:])))
    assert all(len(a & b) < 0.02 * len(a) for a, b in itertools.combinations(neighbours, 2))


@each_packing
def test_a_long_document_does_not_fill_a_batch_by_itself(tmp_path, dataset, packing):
    books = write_pair(tmp_path / "books", [[number] * 2000 for number in range(100)])
    batches = loader_of(dataset(data_prefix=books, packing=packing), 16).read(1, 20).inputs[:, 0].reshape(20, 16)
    assert min(len(set(batch)) for batch in batches.tolist()) >= 10


@pytest.mark.parametrize("seed", range(8))
def test_best_fit_cuts_only_documents_longer_than_a_sequence(tmp_path, dataset, seed):
    documents = random_corpus(tmp_path / "tokens", seed, count=400, longest=60)
    data = dataset(24, chunks_dir=tmp_path / "tokens", packing="best_fit")
    sequences = tokens_of(loader_of(data, data.sources["train"].summary()["rows_per_epoch"]).read(1))
    pieces = [piece for sequence in sequences for piece in (split_at_eos(sequence) or [sequence])]
    assert sorted(pieces) == sorted(d[first : first + 25] for d in documents for first in range(0, len(d), 25))
    assert len(sequences) <= 1.03 * sum(map(len, documents)) / 25


def test_best_fit_pads_web_like_lengths_by_under_a_thousandth(tmp_path, dataset):
    lengths = np.random.default_rng(0).lognormal(6, 1.1, 50_000).astype(int) + 1
    write_index(tmp_path / "web", lengths.tolist(), "uint8", [])
    with (tmp_path / "web.bin").open("wb") as file:
        file.truncate(lengths.sum())
    assert dataset(2048, data_prefix=tmp_path / "web", packing="best_fit").sources["train"].summary()["padding"] < 0.001


@each_packing
@pytest.mark.parametrize("mask_eot_loss", [False, True])
def test_labels_and_positions_follow_the_documents(tmp_path, dataset, packing, mask_eot_loss):
    random_corpus(tmp_path / "tokens", 0, count=31, longest=30)
    plain, data = (
        dataset(chunks_dir=tmp_path / "tokens", packing=packing, mask_eot_loss=m) for m in (False, mask_eot_loss)
    )
    batch, sequences = loader_of(data, 100).read(1), tokens_of(loader_of(plain, 100).read(1))
    assert all(array.shape == (100, 16) and array.dtype == np.int32 for array in batch)
    assert (min(map(len, sequences)) < 17) == (packing == "best_fit")
    for sequence, inputs, labels, positions in zip(sequences, *(array.tolist() for array in batch)):
        padding, expected = 17 - len(sequence), [0]
        for token in sequence[:-1]:
            expected.append(0 if token == EOS else expected[-1] + 1)
        assert inputs == [*sequence, *[0] * padding][:-1]
        assert labels == [IGNORED if mask_eot_loss and t == EOS else t for t in sequence[1:]] + [IGNORED] * padding
        assert positions == [*expected, *range(padding)][:-1]


@each_packing
def test_min_doc_len_counts_stored_tokens(tmp_path, dataset, packing):
    write_pair(tmp_path / "a", [[1, 2], [3, EOS], [4, 5, EOS], [6, 7, 8]])
    data = dataset(data_prefix=tmp_path / "a", packing=packing, min_doc_len=3)
    assert sorted(epochs_of(data, 1)[0]) == [4, 5, 6, 7, 8, EOS, EOS]
    assert data.sources["train"].summary()["skipped_documents"] == 2


def test_the_eos_can_be_chosen_or_left_out(tmp_path, dataset):
    write_pair(tmp_path / "a", [[1, 2], [3, 9]], "uint8")
    assert sorted(epochs_of(dataset(data_prefix=tmp_path / "a", eos_id="None"), 1)[0]) == [1, 2, 3, 9]
    assert sorted(epochs_of(dataset(data_prefix=tmp_path / "a", eos_id=9), 1)[0]) == [1, 2, 3, 9, 9]
    assert sorted(epochs_of(dataset(data_prefix=tmp_path / "a"), 1)[0]) == [1, 2, 3, 9, EOS, EOS]


def mixture(tmp_path, dataset, packing, seed):
    """Three sources, whose tokens begin at one, two and three million."""
    generator, names = random.Random(seed), ["a", "b", "c"]
    for number, name in enumerate(names, 1):
        random_corpus(tmp_path / name, seed + number, first=number * 10**6, count=20 * number, longest=40)
    sources = [{"name": name, "path": str(tmp_path / name), "weight": generator.uniform(0.1, 1)} for name in names]
    mix = [{"step": 4, "weights": {"a": 0, "b": 1, "c": 2}}, {"step": 9, "weights": {"a": 5, "b": 1, "c": 1}}]
    return dataset(sources=sources, mix=mix, packing=packing, seed=seed)


def first_batches(data, sequences, count, ranks=1, start=None):
    """Shape (step, inputs / labels / positions, sequence, token), with the ranks' sequences side by side."""
    loaders = (loader_of(data, sequences, start, rank, ranks) for rank in range(ranks))
    return np.concatenate([np.array(list(itertools.islice(loader, count))) for loader in loaders], axis=2)


@each_packing
@pytest.mark.parametrize("is_mixed", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_any_number_of_ranks_gets_the_same_global_batches_and_resumes_anywhere(
    tmp_path, dataset, packing, is_mixed, seed
):
    random_corpus(tmp_path / "tokens", seed, count=30 * 3**seed, longest=40)
    data = dataset(chunks_dir=tmp_path / "tokens", packing=packing, seed=seed)
    data = mixture(tmp_path, dataset, packing, seed) if is_mixed else data
    unbroken = first_batches(data, 24, 14)
    for ranks in (2, 3, 8):
        assert np.array_equal(first_batches(data, 24, 14, ranks), unbroken)
    cursor = Cursor()
    for step, ranks in ((1, 3), (3, 8), (4, 1), (8, 2), (11, 3)):
        saved = json.dumps(asdict(Timeline(cursor, data.mix, 24).cursor_after(step)))
        cursor = Cursor.from_record(json.loads(saved))
        assert np.array_equal(first_batches(data, 24, 14 - step, ranks, cursor), unbroken[step:])


@each_packing
@pytest.mark.parametrize("seed", range(3))
def test_a_mixture_takes_each_sources_own_sequences_in_turn(tmp_path, dataset, packing, seed):
    data = mixture(tmp_path, dataset, packing, seed)
    loader = loader_of(data, 24)
    sequences, source_of = tokens_of(loader.read(1, 30)), {}
    for draw, _ in loader.pieces(1, 30):
        source_of.update(dict.fromkeys(draw.which.tolist(), draw.source))
    assert Counter(source_of[sequence] for sequence in range(3 * 24, 8 * 24)) == {"b": 40, "c": 80}
    for name in "abc":
        own = [sequence for number, sequence in enumerate(sequences) if source_of[number] == name]
        alone = dataset(chunks_dir=tmp_path / name, packing=packing, seed=seed)
        assert len(own) > alone.sources["train"].summary()["rows_per_epoch"] / 2
        assert own == tokens_of(loader_of(alone, len(own)).read(1))


@each_packing
def test_a_sequence_does_not_depend_on_the_batch_size_however_late_it_comes(tmp_path, dataset, packing):
    random_corpus(tmp_path / "tokens", 0, count=300, longest=40)
    data = dataset(chunks_dir=tmp_path / "tokens", packing=packing)
    for sequence in (0, 6 * 2**32, 6 * 10**13):
        by_two, by_six = loader_of(data, 2).read(sequence // 2 + 1, 3), loader_of(data, 6).read(sequence // 6 + 1)
        assert np.array_equal(by_two, by_six)
    assert not np.array_equal(loader_of(data, 1).read(1), loader_of(data, 1).read(2**32 + 1))


@each_packing
def test_a_corpus_shorter_than_a_sequence_goes_round_and_round(tmp_path, dataset, packing):
    data = dataset(5, data_prefix=write_pair(tmp_path / "a", [[7]]), packing=packing)
    (last,) = itertools.islice(loader_of(data, 2), 99, 100)
    assert tokens_of(last) == [[7, EOS] * (3 if packing == "concat" else 1)] * 2


def test_a_sparse_file_past_2_to_the_32_tokens_reads_correctly(tmp_path, dataset):
    filler, marked = 2**31 - 100, numbered_documents([90, 70, 80], first=1)
    lengths = [90, filler, 70, filler, 100, 80]  # The marked ones begin at 0, across 2^31 and past 2^32.
    write_index(tmp_path / "huge", lengths, "uint8", range(7))
    with (tmp_path / "huge.bin").open("wb") as file:
        for document, start in zip(marked, (0, sum(lengths[:2]), sum(lengths[:5]))):
            file.seek(start)
            file.write(bytes(document))
    assert sum(lengths[:5]) > 2**32
    for packing in ("concat", "best_fit"):
        data = dataset(2**16 - 1, data_prefix=tmp_path / "huge", packing=packing)
        summary, loader = data.sources["train"].summary(), loader_of(data, 1)
        assert summary["tokens"] == sum(lengths) + 6
        ((_, pieces),) = loader.pieces(1, int(np.ceil(summary["rows_per_epoch"])))
        is_short = loader.sources["train"][0].lengths[pieces.document] < 2000
        sequences = [
            tokens_of(loader.read(sequence + 1))[0] for sequence in np.unique(pieces.place[is_short] // 2**16).tolist()
        ]
        assert {token for sequence in sequences for token in sequence} == {0, EOS, *itertools.chain(*marked)}
        stream = list(itertools.chain(*sequences))
        assert all(stream[stream.index(d[0]) :][: len(d) + 1] == [*d, EOS] for d in marked)


GOLDEN = {
    "concat": ([121049, 1000136, 47759, 306043, 281253, 1000041], "47054380c6ee1624"),
    "best_fit": ([1274, 1000066, 37282, 124153, 198387, 1000075], "562b6dd4b5b5f91e"),
}


@each_packing
def test_the_order_for_a_seed_never_changes(tmp_path, dataset, packing):
    """A checkpoint stores only a count of sequences. If this fails, every run in progress resumes on other data."""
    write_pair(tmp_path / "a", numbered_documents([1 + n * n % 37 for n in range(20_000)]), "int32")
    write_pair(tmp_path / "b", numbered_documents([1 + n % 5 for n in range(50)], 10**6), "int32")
    sources = [{"name": name, "path": str(tmp_path / name), "weight": w} for name, w in (("a", 0.7), ("b", 0.3))]
    data = dataset(sources=sources, mix=[{"step": 3, "weights": {"a": 9, "b": 1}}], packing=packing, seed=7)
    batch = loader_of(data, 1000).read(1, 60)
    digest = hashlib.sha256(np.array(batch, "<i4").tobytes()).hexdigest()[:16]
    assert (batch.inputs[:6, 0].tolist(), digest) == GOLDEN[packing]
