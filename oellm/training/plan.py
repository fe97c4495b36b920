"""Resolve a job and check all that can be checked without torch. `check` and `train` both start here."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from oellm.config.job import Job
from oellm.config.key import show
from oellm.data.dataset import Dataset, open_dataset
from oellm.data.mixing import Cursor, Timeline
from oellm.data.tokenizer import Tokenizer, find_tokenizer
from oellm.errors import UserError
from oellm.models.flavors import Shape, resolve_shape
from oellm.training.checkpoint_folder import Saved, newest_saved
from oellm.training.run_folder import RunFolder
from oellm.training.schedule import Schedule, build_schedule

# A checkpoint's weights, moments and cursor mean nothing under other values of these, or of the shape.
_FIXED_KEYS = ("model.name", "optimizer.name", "training.seq_len", "data.packing", "data.seed", "data.min_doc_len")
_INITIAL_KEYS = ("debug.seed", "model.depth_init")
_ELSEWHERE = "Restore it, or give a new job.dump_folder."


@dataclass(frozen=True)
class Plan:
    job: Job
    shape: Shape
    schedule: Schedule
    tokenizer: Tokenizer
    dataset: Dataset
    run: RunFolder
    ranks: int
    resumes: Saved | None  # The ranks verify it, and may fall back to an older one.

    def timeline(self, start: Cursor | None = None) -> Timeline:
        start = start or (self.resumes.cursor if self.resumes else Cursor())
        return Timeline(start, self.dataset.mix, self.job["training.global_batch_size"])

    def identity(self) -> dict[str, Any]:
        """A source that has left the mix stays listed, because the cursor still holds its position."""
        sources = {n: {"digest": s.corpus.digest, "eos_id": s.eos_id} for n, s in self.dataset.sources.items()}
        earlier = self.resumes.identity["sources"] if self.resumes else {}
        return {"tokenizer": self.tokenizer.digest, "sources": {**earlier, **sources}}


def make_plan(job: Job, ranks: int | None = None) -> Plan:
    """Without `ranks`, the fewest that the job's parallelism allows. The cheap checks come first."""
    schedule = build_schedule(job)
    _check_options(job)
    run = RunFolder(job["job.dump_folder"])
    if obstacle := "it is empty" if not job["job.dump_folder"] else run.obstacle():
        raise job.error("job.dump_folder", f"cannot hold the run: {obstacle}. Choose another folder.")
    job["job.dump_folder"] = str(run.path)
    resumes = newest_saved(run.checkpoints)
    ranks = _check_ranks(job, ranks)
    _settle_batch(job, ranks, resumes)
    tokenizer = _find_tokenizer(job)
    shape = resolve_shape(job, tokenizer.vocab_size)
    if resumes:
        _check_same_settings(job, shape, tokenizer, resumes)
    plan = Plan(job, shape, schedule, tokenizer, open_dataset(job, tokenizer, shape.vocab_size), run, ranks, resumes)
    if resumes:
        _check_same_data(plan, resumes)
    return plan


def _check_options(job: Job) -> None:
    for component in set(job["compile.components"]) - {"model", "loss"}:
        raise job.error("compile.components", f"may hold model and loss, not {show(component)}.")
    option = job["activation_checkpoint.selective_ac_option"]
    if option != "op" and not (option.isascii() and option.isdigit() and int(option) > 0):
        raise job.error(
            "activation_checkpoint.selective_ac_option", f'must be "op" or a count such as "2", not {show(option)}.'
        )
    if min(job["checkpoint.extra_steps"], default=1) < 1:
        raise job.error("checkpoint.extra_steps", "must hold steps from 1.")
    if not job["checkpoint.enable"]:
        job.warn_if_changed("checkpoint.extra_steps", "while checkpoint.enable is false")
    if not job["debug.deterministic"]:
        job.warn_if_changed("debug.deterministic_warn_only", "without debug.deterministic")


def _check_ranks(job: Job, ranks: int | None) -> int:
    shard_key, copies_key = (f"parallelism.data_parallel_{word}_degree" for word in ("shard", "replicate"))
    shards, copies = job[shard_key], job[copies_key]
    if shards == 0:
        raise job.error(shard_key, "must be -1 or at least 1, not 0.")
    ranks = ranks or copies * abs(shards)
    if ranks % copies or (shards > 0 and shards * copies != ranks):
        raise job.error(
            copies_key,
            f"= {copies} with {shard_key} = {shards} does not make {ranks} rank(s). "
            "Their product must be the number of ranks; a shard degree of -1 takes all that are left.",
        )
    return ranks


def _settle_batch(job: Job, ranks: int, resumes: Saved | None) -> None:
    key, local = "training.global_batch_size", job["training.local_batch_size"]
    origin = ""
    if job[key] == 0:
        raise job.error(key, "must be -1 or at least 1, not 0.")
    if job[key] == -1:  # A run keeps its batches when it moves to another number of ranks.
        job[key] = resumes.settings[key] if resumes else local * ranks
        origin = ", as in the run so far,"
    if job[key] % (local * ranks):
        raise job.error(
            key,
            f"= {job[key]}{origin} does not divide into training.local_batch_size = {local} on {ranks} rank(s). "
            f"Make it a multiple of {local * ranks}, or change the local batch size or the number of ranks.",
        )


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


def _check_same_settings(job: Job, shape: Shape, tokenizer: Tokenizer, saved: Saved) -> None:
    if tokenizer.digest != saved.identity["tokenizer"]:
        raise job.error("model.tokenizer_path", f"is not the tokenizer of {saved.path}. {_ELSEWHERE}")
    for key in (*_FIXED_KEYS, *_INITIAL_KEYS, *(f"model.{name}" for name in asdict(shape))):
        was = saved.settings.get(key, job[key])
        if job[key] != was and key in _INITIAL_KEYS:
            job.warn(key, f"has no effect: the weights come from {saved.path}.")
        elif job[key] != was:
            raise job.error(key, f"is {show(job[key])}, but {saved.path} has {show(was)}. {_ELSEWHERE}")
    if saved.cursor.step > job["training.steps"]:
        job.warn("training.steps", f"= {job['training.steps']} lies behind {saved.path}: nothing is left to train.")


def _check_same_data(plan: Plan, saved: Saved) -> None:
    for name, now in plan.identity()["sources"].items():
        if saved.identity["sources"].get(name, now) != now:
            folder: Path = plan.dataset.sources[name].corpus.files[0].prefix.parent
            raise UserError(
                f'{plan.job.path}: the data "{name}" in {folder} is not what {saved.path} was trained on '
                f"(its tokens or its EOS differ). {_ELSEWHERE} "
                "To go on with other data, list it under a new name in data.sources."
            )
