"""planning web-like lengths, against textbook best-fit decreasing"""

import bisect
from functools import partial

import numpy as np

from oellm.data.loading.best_fit import plan
from tests.speed.corpora import SEQ_LEN, web_lengths
from tests.speed.measure import Result, medians, seconds_of


def textbook_rows(lengths, row_tokens):
    """The longest piece first, each into the fullest row that has room."""
    whole_rows, rests = np.divmod(lengths, row_tokens)
    rows, gaps, rows_with_gap = int(whole_rows.sum()), [], [0] * (row_tokens + 1)
    for length in np.sort(rests[rests > 0])[::-1].tolist():
        place = bisect.bisect_left(gaps, length)
        if place == len(gaps):
            rows, gap = rows + 1, row_tokens
        else:
            gap = gaps[place]
            rows_with_gap[gap] -= 1
            if not rows_with_gap[gap]:
                del gaps[place]
        if not rows_with_gap[gap - length]:
            bisect.insort(gaps, gap - length)
        rows_with_gap[gap - length] += 1
    return rows


def run(scratch):
    for millions, seq_len in ((1, SEQ_LEN), (10, SEQ_LEN), (10, 8192), (10, 32768)):
        lengths, row_tokens = web_lengths(millions * 10**6), seq_len + 1
        works = (partial(planner, lengths, row_tokens) for planner in (plan, textbook_rows))
        rates = [millions / seconds for seconds in medians(*(partial(seconds_of, work) for work in works))]
        rows = plan(lengths, row_tokens)["pattern_rows"][-1], textbook_rows(lengths, row_tokens)
        paddings = [1 - lengths.sum() / (count * row_tokens) for count in rows]
        ours, textbook = (f"{rate:.1f}M documents/s, {padding:.4%} padding" for rate, padding in zip(rates, paddings))
        yield Result(
            f"{millions}M documents, length {seq_len:,}",
            ours,
            f"textbook {textbook}",
            "1M documents/s, under 0.1%",
            rates[0] >= 1 and paddings[0] < 0.001,
        )
