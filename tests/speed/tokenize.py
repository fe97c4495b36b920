"""JSONL to finished files with GPT-2's tokenizer, against bare `encode_batch`"""

import gzip
import itertools
import json
import os
import shutil
import sysconfig
from functools import partial
from pathlib import Path

import numpy as np
import orjson
import tokenizers

from oellm.data.text.inputs import Span, find_inputs
from oellm.data.text.options import ReadOptions
from oellm.data.text.readers import SpanReader
from oellm.data.text.streams import zstd
from oellm.data.tokenizer.tokenizer import find_tokenizer
from oellm.processes import usable_cores
from tests.speed.corpora import web_lengths
from tests.speed.measure import SCALE, Result, cost_of, medians, scaling, seconds_of
from tests.support.commands import OELLM

MEGABYTES = 2000
CHARACTERS_PER_TOKEN = 4
SHORT = 200
BARE_BATCH = 4096


def sources():
    library = Path(sysconfig.get_path("stdlib"))
    files = sorted(path for path in library.rglob("*.py") if "site-packages" not in path.parts)
    yield "code", "".join(path.read_text(errors="ignore") for path in files)
    if folder := os.environ.get("OELLM_TEST_DATA"):
        passages = (json.loads(line)["text"] for line in Path(folder, "lambada_test.jsonl").read_bytes().splitlines())
        yield "prose", Path(folder, "wiki.test.raw").read_text() + "\n".join(passages)


def write_jsonl(path, text, megabytes, lengths=None):
    """Stretches of `text` of web-like lengths, or else of `lengths`, from random places."""
    lengths = web_lengths(megabytes * 1000) * CHARACTERS_PER_TOKEN if lengths is None else lengths
    starts = np.random.default_rng(0).integers(0, len(text) - lengths)
    with path.open("wb") as file:
        for number, (start, length) in enumerate(zip(starts.tolist(), lengths.tolist())):
            file.write(orjson.dumps({"id": number, "text": text[start : start + length]}) + b"\n")
            if file.tell() >= megabytes * 1e6:
                break
        os.fsync(file.fileno())
    return path


def bare_seconds(tokenizer, path):
    """Only the calls are timed: no start, no loading, no reading, no parsing and no writing."""
    compiled, seconds = tokenizers.Tokenizer.from_file(str(tokenizer)).compile(), 0
    tokenizers.set_max_threads(usable_cores())
    with path.open("rb") as file:
        while texts := [orjson.loads(line)["text"] for line in itertools.islice(file, BARE_BATCH)]:
            seconds += seconds_of(partial(compiled.encode_batch, texts, add_special_tokens=False))
    return seconds


def our_cost(tokenizer, path):
    output = path.with_name("tokens")
    shutil.rmtree(output, ignore_errors=True)
    return cost_of([*OELLM, "tokenize", path, "--tokenizer", tokenizer, "--output", output])


def read_only(path):
    (file,) = find_inputs([str(path)], None, "file", None, None)
    for _ in SpanReader(Span(file, 0, file.size), ReadOptions(), print):
        pass


def compare(measure, megabytes, ours, bare, least=None):
    rates = f"{megabytes / ours.seconds:.0f} MB/s", f"bare {megabytes / bare:.0f} MB/s; {bare / ours.seconds:.0%}"
    return Result(measure, *rates, *((f"at least {least:.0%}", bare / ours.seconds >= least) if least else ()))


def run(scratch):
    tokenizer = find_tokenizer("openai-community/gpt2", download=True).file
    for kind, text in sources():
        costs = []
        for megabytes, least in ((MEGABYTES // SCALE, None), (MEGABYTES, 0.75)):
            path = write_jsonl(scratch / "text.jsonl", text, megabytes)
            ours, bare = medians(partial(our_cost, tokenizer, path), partial(bare_seconds, tokenizer, path))
            costs.append(ours)
            yield compare(f"{kind}, one file of {megabytes:,} MB", megabytes, ours, bare, least)
        yield scaling(kind, *costs, memory_limit=1.5)
    yield from harder_inputs(scratch, tokenizer, kind, text)


def harder_inputs(scratch, tokenizer, kind, text):
    megabytes = MEGABYTES // 4
    path = write_jsonl(scratch / "text.jsonl", text, megabytes, np.full(megabytes * 10**6 // SHORT, SHORT))
    trials = partial(our_cost, tokenizer, path), partial(bare_seconds, tokenizer, path)
    yield compare(f"{kind}, {megabytes} MB in documents of {SHORT} characters", megabytes, *medians(*trials))
    path = write_jsonl(scratch / "text.jsonl", text, megabytes)
    for suffix, packer in (("gz", partial(gzip.open, compresslevel=4)), ("zst", zstd.open)):
        with path.open("rb") as plain, packer(archive := scratch / f"text.jsonl.{suffix}", "wb") as packed:
            shutil.copyfileobj(plain, packed)
        trials = partial(our_cost, tokenizer, archive), partial(bare_seconds, tokenizer, path)
        yield compare(f"{kind}, {megabytes} MB as one .{suffix}", megabytes, *medians(*trials))
        (reading,) = medians(partial(seconds_of, partial(read_only, archive)))
        yield Result(f"reading that .{suffix} alone, which no number of cores beats", f"{megabytes / reading:.0f} MB/s")
