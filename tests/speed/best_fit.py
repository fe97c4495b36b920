"""planning web-like lengths, against textbook best-fit decreasing"""

import bisect
from functools import partial

import numpy as np

from oellm.data.loading.best_fit import plan
from tests.speed.corpora import SEQ_LEN, web_lengths
from tests.speed.measure import Result, medians, seconds_of


def textbook_sequences(lengths, sequence_tokens):
    """The longest piece first, each into the fullest sequence that has room."""
    whole_sequences, rests = np.divmod(lengths, sequence_tokens)
    sequences, gaps, sequences_with_gap = int(whole_sequences.sum()), [], [0] * (sequence_tokens + 1)
    for length in np.sort(rests[rests > 0])[::-1].tolist():
        place = bisect.bisect_left(gaps, length)
        if place == len(gaps):
            sequences, gap = sequences + 1, sequence_tokens
        else:
            gap = gaps[place]
            sequences_with_gap[gap] -= 1
            if not sequences_with_gap[gap]:
                del gaps[place]
        if not sequences_with_gap[gap - length]:
            bisect.insort(gaps, gap - length)
        sequences_with_gap[gap - length] += 1
    return sequences


def run(scratch):
    for millions, seq_len in ((1, SEQ_LEN), (10, SEQ_LEN), (10, 8192), (10, 32768)):
        lengths, sequence_tokens = web_lengths(millions * 10**6), seq_len + 1
        works = (partial(planner, lengths, sequence_tokens) for planner in (plan, textbook_sequences))
        rates = [millions / seconds for seconds in medians(*(partial(seconds_of, work) for work in works))]
        sequences = plan(lengths, sequence_tokens)["pattern_rows"][-1], textbook_sequences(lengths, sequence_tokens)
        paddings = [1 - lengths.sum() / (count * sequence_tokens) for count in sequences]
        ours, textbook = (f"{rate:.1f}M documents/s, {padding:.4%} padding" for rate, padding in zip(rates, paddings))
        yield Result(
            f"{millions}M documents, length {seq_len:,}",
            ours,
            f"textbook {textbook}",
            "1M documents/s, under 0.1%",
            rates[0] >= 1 and paddings[0] < 0.001,
        )
