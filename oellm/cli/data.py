from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import click
import numpy as np

from oellm import console
from oellm.cli.data_inspect import inspect, plan_of
from oellm.cli.options import COUNT, OUTPUT, PATH_OR_NAME, TAKES_OVERRIDES, job_arguments, json_option, print_json
from oellm.data.store.corpus import open_corpus, verify_files
from oellm.data.store.indexed import bin_path
from oellm.data.store.manifest import VALIDATION, read_manifest
from oellm.data.store.output import explaining_full_disk
from oellm.data.store.shuffle import shuffle
from oellm.data.tokenizer.tokenizer import find_tokenizer
from oellm.errors import RunError, UserError

DEFAULT_CHUNK_MB = 1024

paths_argument = click.argument("paths", nargs=-1, required=True, type=PATH_OR_NAME, metavar="PATH...")


@click.group("data")
def command() -> None:
    """Inspect, verify, shuffle or pack token files.

    A PATH is a folder of .bin and .idx pairs, the prefix of one pair, or a pattern. None of these needs torch.

    \b
    Example:
      oellm data inspect tokens
    """


command.add_command(inspect)


@command.command("verify", short_help="Read every byte, and name the files that are wrong.")
@paths_argument
@click.option("--tokenizer", "tokenizer_name", type=PATH_OR_NAME, help="Also check that the files suit this tokenizer.")
@json_option
def verify(paths: tuple[str, ...], tokenizer_name: str | None, as_json: bool) -> None:
    """Read every byte, and name all the files that are truncated, damaged or unlike their manifest.

    A folder's held-out documents are checked with it. The exit code is 2 if anything is wrong.

    \b
    Example:
      oellm data verify tokens --tokenizer openai-community/gpt2
    """
    tokenizer = find_tokenizer(tokenizer_name, download=True) if tokenizer_name else None
    named = [Path(path).expanduser().absolute() for path in paths]
    held_out = [path / VALIDATION for path in named if path / VALIDATION not in named and _holds_out_documents(path)]
    corpus = verify_files([*paths, *map(str, held_out)])
    highest = max(corpus.files, key=lambda file: file.highest_id)
    if tokenizer:
        tokenizer.require_to_be([m["tokenizer"] for m in corpus.manifests.values() if m["tokenizer"]])
        if highest.highest_id >= tokenizer.vocab_size:
            raise UserError(
                f"{bin_path(highest.prefix)} holds the id {highest.highest_id}, which {tokenizer.name} does not have."
            )
    facts = {
        "files": len(corpus.files),
        "files_without_checksums": sum(corpus.manifest_of(file) is None for file in corpus.files),
        "documents": sum(file.documents for file in corpus.files),
        "tokens": sum(file.tokens for file in corpus.files),
        "highest_id": highest.highest_id,
    }
    if as_json:
        print_json(facts)
        return
    click.echo(f"{facts['files']:,} file(s) are sound: {_counts(facts)}, highest id {highest.highest_id:,}.")
    if unlisted := facts["files_without_checksums"]:
        click.echo(f"No manifest has checksums for {unlisted:,} of them, so only their structure was checked.")


@command.command("shuffle", short_help="Write the documents in a new order and new chunks.")
@paths_argument
@click.option("--output", required=True, type=OUTPUT, help="A new or empty folder.")
@click.option("--seed", type=click.IntRange(min=0), default=0, show_default=True, help="Decides the order.")
@click.option("--chunks", type=COUNT, help="How many chunks to write.")
@click.option("--chunk-mb", type=COUNT, help=f"Or about this size for each.  [default: {DEFAULT_CHUNK_MB}]")
@click.option("--memory-mb", type=COUNT, default=1024, show_default=True, help="Documents in memory at a time.")
@json_option
def shuffle_command(paths: tuple[str, ...], output: Path, seed: int, as_json: bool, **flags: Any) -> None:
    """Write the documents of token files to OUTPUT in a random order, in chunks of equal counts.

    The files may be larger than memory. OUTPUT needs room for twice their size until the end. After a
    kill, the same command finishes the job. Training needs none of this: the loader shuffles by itself.

    \b
    Example:
      oellm data shuffle web books --output mixed --chunks 64
    """
    if flags["chunks"] and flags["chunk_mb"]:
        raise UserError("Give --chunks or --chunk-mb, not both.")
    corpus = open_corpus(paths)
    size = sum(file.tokens * np.dtype(file.dtype).itemsize for file in corpus.files)
    by_size = math.ceil(size / 2**20 / (flags["chunk_mb"] or DEFAULT_CHUNK_MB))
    chunks = flags["chunks"] or min(by_size, sum(file.documents for file in corpus.files))
    try:
        with explaining_full_disk(output):
            manifest = shuffle(corpus, output.expanduser().absolute(), seed, chunks, flags["memory_mb"] << 20)
    except MemoryError:
        raise RunError("The shuffle ran out of memory. Run the same command with fewer --memory-mb.") from None
    console.note(f"{output}: {_counts(manifest)}, {len(manifest['chunks']):,} chunk(s).")
    if as_json:
        print_json(manifest)


@command.command("pack", context_settings=TAKES_OVERRIDES, short_help="Build a job's index and best-fit plan.")
@job_arguments
@json_option
def pack(arguments: tuple[str, ...], as_json: bool) -> None:
    """Build the index and the best-fit plan of each source now, so that no GPU waits for them.

    \b
    Example:
      oellm data pack job.toml --data.packing=best_fit
    """
    plan = plan_of(arguments)
    packing = plan.job["data.packing"]
    if packing != "best_fit":
        console.warn(f'data.packing is "{packing}", which needs no plan. Only the index was built.')
    sources = {
        name: {**source.summary(), "index": str(source.index), "plan": source.plan and str(source.plan)}
        for name, source in plan.dataset.sources.items()
    }
    if as_json:
        print_json({"packing": packing, "sources": sources})
        return
    for name, source in sources.items():
        click.echo(
            f"{name}: {_counts(source)}, {int(source['rows_per_epoch']):,} sequences an epoch, "
            f"{source['padding']:.3%} padding, in {source['plan'] or source['index']}"
        )


def _holds_out_documents(folder: Path) -> bool:
    manifest = read_manifest(folder) or {}
    if not manifest.get("options", {}).get("validation_fraction") or manifest.get("part") == VALIDATION:
        return False
    return (read_manifest(folder / VALIDATION) or {}).get("chunks") != []


def _counts(facts: dict[str, Any]) -> str:
    return f"{facts['documents']:,} documents, {facts['tokens']:,} tokens"
