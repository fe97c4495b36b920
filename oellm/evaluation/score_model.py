"""Score a stored model on the benchmarks that a user chose. torch is imported only once a model is opened."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from oellm import console
from oellm.errors import UserError
from oellm.evaluation import tasks as known
from oellm.evaluation.tasks import Task
from oellm.evaluation.token_folder import TOKENS, open_token_folder
from oellm.files import FORMAT_VERSION
from oellm.weights.stored import StoredModel


@dataclass(frozen=True)
class ScoringOptions:
    """How `benchmarks run` scores a model. None takes the model's or the device's default."""

    tokenizer_name: str | None
    seq_len: int | None
    batch_tokens: int | None
    device_name: str
    dtype: str | None
    token_folder: Path | None = None  # Token files to score as well.
    limit: int | None = None  # Of their documents.


def published_names(words: Sequence[str]) -> list[str]:
    """Return the benchmarks that `words` name, with commas between. Each must be one that oellm knows."""
    names = list(dict.fromkeys(name.strip() for word in words for name in word.split(",")))
    for name in names:
        known.require_published(name)
    return names


def choose_tasks(names: Sequence[str], folder: Path | None, own: Sequence[Task], limit: int | None) -> list[Task]:
    """Return the named benchmarks of `folder`, then the user's `own`. If neither is given, all that are prepared."""
    names = published_names(names)
    found_in = known.folder_with(names, folder)
    if not names and (folder or not own):
        names = known.prepared_in(found_in)
        if not names:
            remedy = "Run `oellm benchmarks prepare`, or name files of your own."
            raise UserError(f"{found_in} holds no benchmark. {remedy}")
    tasks = [known.prepared_task(name, found_in, limit) for name in names] + list(own)
    known.require_distinct(tasks)
    for task in tasks:  # A mistake in a file shows before a model is loaded.
        task.items()
    return tasks


def score_model(
    stored: StoredModel, tasks: list[Task], options: ScoringOptions, items_file: TextIO | None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return how the model was run, and its scores by benchmark. `items_file` gets a line for each item."""
    tokenizer = stored.tokenizer(options.tokenizer_name)
    seq_len = options.seq_len or stored.max_length
    from oellm.evaluation import standalone
    from oellm.evaluation.protocols import Benchmark, Prompts

    if seq_len > stored.max_length:
        console.warn(f"--seq-len is {seq_len:,}, and the model knows contexts of {stored.max_length:,}.")
    prompts = Prompts(tokenizer, stored.shape.vocab_size)
    benchmarks = [Benchmark(task, prompts, seq_len) for task in tasks]
    token_folder = None
    if options.token_folder:
        token_folder = open_token_folder(
            options.token_folder, tokenizer, stored.shape.vocab_size, seq_len, options.limit
        )
    device = standalone.choose_device(options.device_name)
    dtype = options.dtype or standalone.default_dtype(device)
    batch_tokens = options.batch_tokens or standalone.BATCH_TOKENS[device.type]
    scorer = standalone.scorer_of(standalone.open_model(stored, seq_len, device, dtype))
    scores = {}
    if token_folder:
        scores[TOKENS] = token_folder.score(scorer, batch_tokens)
    for benchmark in benchmarks:
        name = benchmark.task.name
        requests = benchmark.requests
        with console.progress(name, sum(len(request.tokens) for request in requests), " tokens") as progress:
            answers = scorer.likelihoods(requests, batch_tokens, progress.update)
        scores[name] = benchmark.scores(answers)
        if revision := benchmark.task.revision():
            scores[name]["revision"] = revision
        if items_file:
            for number, item in enumerate(benchmark.by_item(answers)):
                line = {"benchmark": name, "step": stored.step, "item": number, **item}
                print(json.dumps({**line, "format_version": FORMAT_VERSION}), file=items_file)
    return {"model": str(stored.path), "step": stored.step, "seq_len": seq_len, "dtype": dtype}, scores
