"""Resolve a job and check all that can be checked without torch. `check` and `train` both start here."""

from __future__ import annotations

import copy
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from oellm.config.flavors import resolve_shape
from oellm.config.job import Job
from oellm.data.loading.dataset import Dataset
from oellm.data.loading.mixing import Cursor, Timeline
from oellm.data.tokenizer.tokenizer import Tokenizer, find_tokenizer
from oellm.errors import UserError
from oellm.evaluation.tasks import Task
from oellm.evaluation.validation_set import ValidationSet
from oellm.models.description import ModelDescription
from oellm.models.shape import Shape
from oellm.optim.groups import check_groups
from oellm.optim.schedule import Schedule
from oellm.planning.benchmarks import open_tasks
from oellm.planning.dashboards import check_watching
from oellm.planning.data.sources import plan_data
from oellm.planning.degrees import Degrees, check_split
from oellm.planning.extending import check_finished
from oellm.planning.length import Rates
from oellm.planning.options import check_options
from oellm.planning.origin import checkpoints as starts
from oellm.planning.origin import imported as initial
from oellm.planning.origin import tokenizer_usage as heritage
from oellm.planning.origin.origin import Kind, Origin
from oellm.planning.outline import Outline, make_outline
from oellm.planning.titan_oellm import warn_of_other_shape
from oellm.plugin_loading.model import CheckedModel, check_model
from oellm.plugin_loading.plugin_file import Plugin, read_plugin
from oellm.run.checkpoint_folder import Progress
from oellm.run.evaluation_records import missing_evaluations
from oellm.run.folder import RunFolder

_ANY_VOCAB_SIZE = 1024


@dataclass(frozen=True)
class Plan:
    job: Job
    asked: Job  # As it was before the plan settled it.
    shape: Shape
    model: ModelDescription  # With what a plug-in changes.
    plugin: Plugin | None
    degrees: Degrees
    rates: Rates
    tokenizer: Tokenizer
    dataset: Dataset
    run: RunFolder
    origin: Origin
    start: Progress
    identity: dict[str, Any]  # Of the tokenizer and of the data, as a checkpoint records it.
    validation_sets: Sequence[ValidationSet] = ()
    tasks: Sequence[Task] = ()

    @property
    def ranks(self) -> int:
        return self.degrees.ranks

    @property
    def schedule(self) -> Schedule:
        return self.rates.schedule

    @property
    def is_finished(self) -> bool:
        """Whether nothing is left to do. It reads all of the last checkpoint, since a damaged one is trained again."""
        saved = self.origin.own_checkpoint
        if not saved or self.start.cursor.step < self.job["training.steps"]:
            return False
        kinds = [kind for kind, parts in (("validation", self.validation_sets), ("benchmarks", self.tasks)) if parts]
        if missing_evaluations(kinds, self.job.values, self.run, saved):
            return False
        return not saved.damage(saved.files)

    @property
    def model_title(self) -> str:
        """The architecture and its flavor, or the model that gave its shape in place of a flavor."""
        name, origin = self.job["model.name"], self.start.parent
        if not origin or "model" not in origin:
            return f"{name} {self.job['model.flavor']}"
        on_hub = re.search(r"/models--([^/]+)/snapshots/", origin["path"])
        return f"{name} from {on_hub[1].replace('--', '/') if on_hub else origin['path']}"

    @property
    def parameters(self) -> int:
        return self.model.parameter_count

    @property
    def flops_per_token(self) -> int:
        return self.model.flops_per_token

    @property
    def tokens_per_step(self) -> int:
        return self.job["training.global_batch_size"] * self.job["training.seq_len"]

    def timeline(self, start: Cursor | None = None) -> Timeline:
        return Timeline(start or self.start.cursor, self.dataset.mix, self.job["training.global_batch_size"])


def make_plan(
    job: Job, ranks: int | None = None, will_train: bool = True, known_damaged: Collection[Path] = ()
) -> Plan:
    """Without `ranks`, the fewest that the job's parallelism allows. The cheap checks come first.

    Only a plug-in brings in torch, and only where it is installed.
    """
    asked = copy.deepcopy(job)
    job.unsettled = set()
    outline = make_outline(job, ranks, will_train, known_damaged)
    resumes, parent, imported = outline.resumes, outline.parent, outline.imported
    tokenizer = heritage.reading_of(_find_tokenizer(job), resumes or parent)
    shape = _check_shape(job, tokenizer.vocab_size, outline)
    plugin, model = _check_parameters(job, shape)
    job = model.job
    weights = model.description.sizes if model.is_exact else None
    if imported:
        initial.check_import(job, shape, weights, tokenizer, imported)
    if saved := resumes or parent:
        starts.check_same_model(job, tokenizer, weights, saved, is_branch=not resumes)

    kind = Kind.IMPORT if imported else Kind.FRESH
    if resumes:
        kind = Kind.RESUME
    elif parent:
        kind = Kind.WEIGHTS_ONLY if job[starts.MODEL_ONLY] else Kind.BRANCH
    origin = Origin(kind, resumes or parent, imported)
    tasks = open_tasks(job)
    data = plan_data(job, tokenizer, shape.vocab_size, outline.start, resumes, parent)
    tokenizer, usage = heritage.settle_usage(job, tokenizer, data.dataset, resumes, parent, imported)
    if will_train and resumes and resumes.cursor.step >= job["training.steps"]:
        check_finished(job, data.dataset, plugin, resumes)
    return Plan(
        job=job,
        asked=asked,
        shape=shape,
        model=model.description,
        plugin=plugin,
        degrees=outline.degrees,
        rates=outline.rates,
        tokenizer=tokenizer,
        dataset=data.dataset,
        run=outline.run,
        origin=origin,
        start=data.start,
        identity={"tokenizer": tokenizer.digest, "usage": usage, **data.identity},
        validation_sets=data.validation_sets,
        tasks=tasks,
    )


def check_settings(job: Job, ranks: int | None = None) -> None:
    """Settles the job, and refuses what can be seen to be wrong without its tokenizer and its data."""
    outline = make_outline(job, ranks)
    vocab_size = job["model.vocab_size"]
    _check_parameters(job, _check_shape(job, _ANY_VOCAB_SIZE, outline))
    job["model.vocab_size"] = vocab_size


def _check_shape(job: Job, tokenizer_vocab_size: int, outline: Outline) -> Shape:
    shape = resolve_shape(job, tokenizer_vocab_size)
    if job.is_titan_oellms and not outline.start.parent:
        warn_of_other_shape(job, shape)
    check_split(job, shape, outline.degrees)
    return shape


def _check_parameters(job: Job, shape: Shape) -> tuple[Plugin | None, CheckedModel]:
    """The sizes are None where a plug-in decides them, and torch is missing."""
    plugin = read_plugin(job)
    model = check_model(job, shape, plugin)
    job.warnings.extend(model.warnings)
    check_options(model.job, shape)
    if model.is_exact:
        check_groups(model.job, model.description.sizes)
    check_watching(model.job, model.description.sizes)
    return plugin, model


def _find_tokenizer(job: Job) -> Tokenizer:
    key = "model.tokenizer_path"
    if not job[key]:
        raise job.error(key, "is not set. Set it to the --tokenizer that made the data.")
    try:
        tokenizer = find_tokenizer(job[key])
    except UserError as error:
        raise job.error(key, f"cannot be read: {error}") from None
    job[key] = tokenizer.name
    return tokenizer
