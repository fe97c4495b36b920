"""`data shuffle` with 64 MB of memory, against copying the files"""

import shutil
from functools import partial

from tests.speed.corpora import web_lengths, write_tokens
from tests.speed.measure import SCALE, Result, cost_of, medians, scaling
from tests.support.commands import OELLM

DOCUMENTS_PER_CHUNK = 100_000


def fresh_cost_of(command, output):
    shutil.rmtree(output, ignore_errors=True)
    return cost_of(command)


def run(scratch):
    output, costs = scratch / "output", []
    for chunks in (1, SCALE):
        tokens = write_tokens(scratch / f"tokens-{chunks}", web_lengths(chunks * DOCUMENTS_PER_CHUNK), chunks)
        shuffle = [*OELLM, "data", "shuffle", tokens, "--output", output, "--memory-mb", 64]
        copy = ["sh", "-c", 'cp -r "$0" "$1" && sync "$1"/*', tokens, output]
        ours, copying = medians(*(partial(fresh_cost_of, command, output) for command in (shuffle, copy)))
        costs.append(ours)
    megabytes = sum(file.stat().st_size for file in tokens.glob("*.bin")) / 1e6
    rates = (megabytes / cost.seconds for cost in (ours, copying))
    yield Result(f"{megabytes:,.0f} MB", f"{next(rates):,.0f} MB/s", f"cp and sync {next(rates):,.0f} MB/s")
    yield scaling("shuffle", *costs, memory_limit=1.5)
