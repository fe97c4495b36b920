"""Runs and branches that are planned and never trained, on corpora in which each token tells its document."""

import json
import random
from dataclasses import replace

import numpy as np

from oellm.config.load import load_job
from oellm.data.loading.loader import Loader
from oellm.data.tokenizer.byte_tokenizer import write_byte_tokenizer
from oellm.evaluation.validation_set import ValidationSequences
from oellm.planning.plan import make_plan
from oellm.run import checkpoint_folder
from tests.support.corpora import EOS, tokens_of
from tests.support.jobs import TINY, write_job
from tests.support.token_files import write_pair

STRIDE = 50  # Token t belongs to document t // STRIDE.
FOLDERS = {"web": range(10, 130), "math": range(130, 210), "code": range(210, 270)}


def document(number):
    return list(range(number * STRIDE, number * STRIDE + random.Random(number).randint(2, 45)))


def all_tokens(numbers):
    return {token for number in numbers for token in document(number)}


def documents_of(tokens):
    return {token // STRIDE for token in tokens}


def sources(**paths):
    entries = [{"name": name, "path": path.split(), "weight": 1} for name, path in paths.items()]
    return {"data.sources": entries}


def split(count):
    return {"validation.data_source": "split", "validation.split_samples": count}


def branch_of(parent, is_whole=True):
    return {"checkpoint.initial_load_path": parent, "checkpoint.initial_load_model_only": not is_whole}


class Lineage:
    """Works in the current folder, where it writes the folders of `FOLDERS`."""

    def __init__(self, folder):
        self._folder, self._tokenizer = folder, write_byte_tokenizer(folder / "tokenizer")
        spec = json.loads((self._tokenizer / "tokenizer.json").read_text())
        spec["model"]["vocab"] |= {f"t{token}": token for token in range(EOS + 1, FOLDERS["code"].stop * STRIDE)}
        (self._tokenizer / "tokenizer.json").write_text(json.dumps(spec))
        for name, numbers in FOLDERS.items():
            self.write(name, numbers)

    def write(self, name, numbers, chunks=1):
        for chunk, some in enumerate(np.array_split(list(numbers), chunks)):
            write_pair(self._folder / name / f"chunk_{chunk:04d}", [document(n) for n in some.tolist()], "int32")

    def job(self, name, *settings):
        keys = {**TINY, "training.steps": 10_000, "training.global_batch_size": 4, "training.seq_len": 16}
        keys |= {"model.tokenizer_path": self._tokenizer, "job.dump_folder": name, "training.max_epochs": 10**6}
        for more in settings:
            keys |= more
        return write_job(self._folder / f"{name}.toml", keys)

    def plan(self, name, *settings, ranks=1):
        return make_plan(load_job(self.job(name, *settings)), ranks)


def save(plan, steps, identity=None, cursor=None):
    """The description of a checkpoint, `steps` after the plan's start. Returns the tokens of those steps."""
    cursor = cursor or plan.timeline().cursor_after(plan.start.cursor.step + steps)
    draft = checkpoint_folder.draft_folder(plan.run.checkpoints, cursor.step)
    draft.mkdir(parents=True)
    plan.run.lock.touch()
    progress = replace(plan.start, cursor=cursor)
    checkpoint_folder.publish(
        checkpoint_folder.Saved(draft, progress, plan.job.values, identity or plan.identity, plan.model.sizes, {})
    )
    return trained(plan, steps)


def batches(plan, steps, skip=0):
    return Loader(plan.dataset, plan.timeline()).read(plan.start.cursor.step + skip + 1, steps)


def _text(batch):
    return [token for row in tokens_of(batch) for token in row if token not in (EOS, 0)]


def trained(plan, steps, skip=0):
    """The tokens of the next steps in order, without the EOS."""
    return _text(batches(plan, steps, skip))


def scored(plan, number=0):
    """The tokens of a validation set, without the EOS."""
    rows = ValidationSequences(plan.validation_sets[number], plan.dataset.seq_len, False)
    return set(_text(rows.read(0, rows.count)))
