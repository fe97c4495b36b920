import random
from collections import Counter

import numpy as np
import pytest

from oellm.config.load import load_job
from oellm.data.loading.loader import Loader
from oellm.data.loading.mixing import Cursor, Timeline, whole_weights
from oellm.data.store.permutation import permute
from oellm.errors import UserError
from oellm.planning.plan import make_plan
from tests.support.commands import oellm, oellm_json
from tests.support.corpora import tokens_of
from tests.support.token_files import write_pair


def drawn(timeline, first, count):
    """The source of each sequence, and its number there."""
    sequences = {}
    for draw in timeline.draws(first + np.arange(count)):
        sequences.update(
            {which: (draw.source, sequence) for which, sequence in zip(draw.which.tolist(), draw.sequences.tolist())}
        )
    return [sequences[number] for number in range(count)]


def test_decimal_weights_are_met_exactly_in_every_period():
    timeline = Timeline(Cursor(), [(1, whole_weights({"a": 0.7, "b": 0.2, "c": 0.1, "d": 0}))], 8)
    for first in (0, 10, 10**15):
        assert Counter(source for source, _ in drawn(timeline, first, 10)) == {"a": 7, "b": 2, "c": 1}


@pytest.mark.parametrize("count", [1, 2, 3, 7, 100])
def test_every_source_stays_within_a_few_sequences_of_its_share_and_skips_none(count):
    generator = random.Random(count)
    weights = {f"source{number}": generator.random() ** 3 for number in range(count)}
    timeline = Timeline(Cursor(), [(1, whole_weights(weights))], 1)
    sequences, bound = drawn(timeline, 0, 5000), 0.5 * np.ceil(np.log2(count)) + 0.01
    for name, weight in weights.items():
        given = np.cumsum([source == name for source, _ in sequences])
        assert np.abs(given - np.arange(1, 5001) * weight / sum(weights.values())).max() <= bound
        assert [sequence for source, sequence in sequences if source == name] == list(range(given[-1]))
        assert timeline.cursor_after(5000).phase.positions_at(5000)[name] == given[-1]


def test_a_resumed_job_may_change_its_mix_and_batch_size_without_losing_a_sequence():
    before = Timeline(Cursor(), [(1, {"a": 2, "b": 1})], 4)
    after = Timeline(before.cursor_after(5), [(1, {"b": 1, "c": 1}), (8, {"a": 1, "b": 1})], 6)
    sequences = drawn(before, 0, 20) + drawn(after, 20, 24)
    assert Counter(source for source, _ in sequences[20:32]) == {"b": 6, "c": 6}
    for name, count in {"a": 19, "b": 19, "c": 6}.items():
        assert [sequence for source, sequence in sequences if source == name] == list(range(count))


def test_a_change_that_was_dropped_before_its_step_leaves_no_trace():
    steady = [(1, {"a": 5, "b": 2})]
    saved = Timeline(Cursor(), [*steady, (4, {"a": 1})], 3).cursor_after(3)
    assert drawn(Timeline(saved, steady, 3), 9, 30) == drawn(Timeline(Cursor(), steady, 3), 9, 30)


@pytest.mark.parametrize("count", [1, 2, 3, 4, 5, 255, 256, 257, 10_000])
def test_a_permutation_is_a_bijection(count):
    assert sorted(permute(np.arange(count), count, "key", count).tolist()) == list(range(count))


def test_check_shows_each_sources_tokens_and_epochs(tmp_path, tiny_job):
    write_pair(tmp_path / "web", [[1] * 32] * 100)
    write_pair(tmp_path / "books", [[2] * 65] * 4)
    sources = [{"name": name, "path": str(tmp_path / name), "weight": w} for name, w in (("web", 3), ("books", 1))]
    mix = [{"step": 5, "weights": {"web": 1, "books": 1}}]
    job = tiny_job({"data.chunks_dir": None, "data.sources": sources, "data.mix": mix})
    facts = oellm_json("check", job)["sources"]
    assert {name: (s["tokens"], s["epochs"]) for name, s in facts.items()} == {"web": (3300, 0.48), "books": (264, 3)}
    assert "books: 264 tokens in 4 documents, 3 epochs" in oellm("check", job).stdout


def test_sources_without_weights_are_mixed_by_size(tmp_path, dataset):
    sources = [{"name": f"s{n}", "path": str(write_pair(tmp_path / f"s{n}", [[1] * 9] * n))} for n in (6, 2)]
    assert dataset(sources=sources).mix == [(1, {"s2": 1, "s6": 3})]


@pytest.mark.parametrize(
    ("weights", "mix", "shares"),
    [((None, None), [], [0.5, 0.5]), ((1, 3), [{"step": 2, "weights": {"full": 4, "short": 1}}], [0.25, 0.8])],
)
def test_weights_are_shares_of_the_tokens_however_full_the_sequences_are(tmp_path, tiny_job, weights, mix, shares):
    write_pair(tmp_path / "full", [[1] * 32] * 200)
    write_pair(tmp_path / "short", [[2] * 21] * 300)  # With its EOS, each fills two thirds of a sequence.
    sources = [
        {"name": name, "path": str(tmp_path / name), **({"weight": weight} if weight else {})}
        for name, weight in zip(("full", "short"), weights)
    ]
    settings = {"data.chunks_dir": None, "data.sources": sources, "data.mix": mix, "data.packing": "best_fit"}
    plan = make_plan(load_job(tiny_job({**settings, "training.global_batch_size": 600})))
    for step, share in enumerate(shares, 1):
        sequences = tokens_of(Loader(plan.dataset, plan.timeline()).read(step))
        assert sum(len(sequence) for sequence in sequences if sequence[0] == 1) / sum(
            map(len, sequences)
        ) == pytest.approx(share, abs=0.002)


@pytest.mark.parametrize(
    ("sources", "mix", "message"),
    [
        ([("a", 1), ("a", 1)], [], 'two sources named "a"'),
        ([("a", 1), ("b", None)], [], "a weight for every source"),
        ([("a", 0), ("b", 0)], [], "one of them above 0"),
        ([("a", -1), ("b", 2)], [], "weight"),
        ([("a", float("nan")), ("b", 2)], [], "weight"),
        ([("web", 1)], [(5, {"wbe": 1})], "Did you mean web"),
        ([("a", 1), ("b", 1)], [(5, {"a": 1})], 'gives "b" no weight'),
        ([("a", 1)], [(5, {"a": 0})], "one of them above 0"),
        ([("a", 1)], [(5, {"a": float("inf")})], "weights"),
        ([("a", 1)], [(5, {"a": 1}), (5, {"a": 2})], "in order of step"),
    ],
)
def test_a_mix_that_means_nothing_is_refused(tmp_path, dataset, sources, mix, message):
    path = str(write_pair(tmp_path / "pair", [[1, 2]]))
    sources = [{"name": name, "path": path, **({} if w is None else {"weight": w})} for name, w in sources]
    with pytest.raises(UserError, match=message):
        dataset(sources=sources, mix=[{"step": step, "weights": weights} for step, weights in mix])
