"""from the start of Python to the first batch, once indexed"""

import sys
from functools import partial

import numpy as np

from tests.speed.corpora import job_for, write_tokens
from tests.speed.measure import SCALE, Result, cost_of, medians, scaling
from tests.support.commands import OELLM

DOCUMENTS = 100_000_000
DOCUMENTS_PER_CHUNK = 1_000_000
RESUMED_STEP = 1_234_567

FIRST_BATCH = """
import sys
from oellm.config.load import load_job
from oellm.data.loading.loader import Loader
from oellm.data.loading.mixing import Cursor
from oellm.planning.plan import make_plan
plan = make_plan(load_job(sys.argv[1]))
saved = plan.timeline().cursor_after(int(sys.argv[2]))
next(iter(Loader(plan.dataset, plan.timeline(saved))))
"""
# The least that a loader does which shuffles the documents when it starts.
SHUFFLE = "import sys, numpy; numpy.random.default_rng(0).permutation(int(sys.argv[1]))"


def run(scratch):
    indexing = []
    for count in (DOCUMENTS // SCALE, DOCUMENTS):
        # Short, to spare the disk. A batch then takes more documents, not fewer.
        lengths = np.random.default_rng(0).integers(8, 33, count, np.int32)
        tokens = write_tokens(scratch / f"tokens-{count}", lengths, count // DOCUMENTS_PER_CHUNK)
        indexing.append(cost_of([*OELLM, "data", "pack", job_for(tokens, "best_fit")]))
        (shuffle,) = medians(partial(cost_of, [sys.executable, "-c", SHUFFLE, count]))
        for packing in ("concat", "best_fit"):
            command = [sys.executable, "-c", FIRST_BATCH, job_for(tokens, packing)]
            fresh, resumed = medians(*(partial(cost_of, [*command, step]) for step in (0, RESUMED_STEP)))
            yield Result(
                f"{packing}, {count // 10**6}M documents",
                f"fresh {fresh.seconds:.2f} s, resumed {resumed.seconds:.2f} s",
                f"one permutation of the documents {shuffle.seconds:.2f} s",
                "under 1 s",
                max(fresh.seconds, resumed.seconds) < 1,
            )
    yield scaling("checking, indexing and planning", *indexing)
