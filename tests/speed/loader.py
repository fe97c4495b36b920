"""batches of 32 sequences of 2,048 tokens, against slices of a raw memory map"""

import itertools
import os
from functools import partial

import numpy as np

from oellm.config.load import load_job
from oellm.data.loading.loader import Loader
from oellm.data.loading.mixing import Cursor
from oellm.planning.plan import make_plan
from tests.speed.corpora import SEQ_LEN, job_for, web_lengths, write_tokens
from tests.speed.measure import Result, medians, seconds_of

DOCUMENTS, CHUNKS, SEQUENCES = 1_000_000, 16, 32
STEPS, COLD_STEPS = 3000, 16


def read_raw(files, steps):
    """Random sequences, copied into int32 batches. Plain arrays, whose slices cost less than `np.memmap`'s."""
    maps, generator = [np.asarray(np.memmap(file, np.uint16, "r")) for file in files], np.random.default_rng(0)
    chosen = generator.integers(0, len(maps), (steps, SEQUENCES)).tolist()
    starts = generator.integers(0, min(map(len, maps)) - SEQ_LEN - 1, (steps, SEQUENCES)).tolist()
    for step_files, step_starts in zip(chosen, starts):
        batch = np.empty((SEQUENCES, SEQ_LEN + 1), np.int32)
        for sequence, (file, start) in enumerate(zip(step_files, step_starts)):
            batch[sequence] = maps[file][start : start + SEQ_LEN + 1]


def read_batches(plan, steps):
    for _ in itertools.islice(Loader(plan.dataset, plan.timeline(Cursor())), steps):
        pass


def cold_seconds_of(work, files):
    for file in files:
        with file.open() as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return seconds_of(work)


def compare(measure, steps, ours, raw, least=None):
    ours_rate, raw_rate = (steps * SEQUENCES * SEQ_LEN / seconds / 1e6 for seconds in (ours, raw))
    rates = f"{ours_rate:,.0f}M tokens/s", f"raw {raw_rate:,.0f}M; {raw / ours:.0%}"
    return Result(measure, *rates, *((f"at least {least:.0%}", raw / ours >= least) if least else ()))


def run(scratch):
    tokens = write_tokens(scratch / "tokens", web_lengths(DOCUMENTS), CHUNKS)
    files = sorted(tokens.glob("*.bin"))
    plans = {packing: make_plan(load_job(job_for(tokens, packing, SEQUENCES))) for packing in ("concat", "best_fit")}
    for packing, plan in plans.items():
        works = partial(read_batches, plan, STEPS), partial(read_raw, files, STEPS)
        yield compare(packing, STEPS, *medians(*(partial(seconds_of, work) for work in works), repeats=5), least=0.1)
    works = partial(read_batches, plans["concat"], COLD_STEPS), partial(read_raw, files, COLD_STEPS)
    seconds = medians(*(partial(cold_seconds_of, work, files) for work in works))
    yield compare("concat, from the disk", COLD_STEPS, *seconds)
