"""A Hugging Face model or a Titan-OELLM checkpoint as a run's first weights. Torch-free.

The job takes its shape from them, and the run's checkpoints remember it, so they may be gone when it resumes.
"""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

from oellm.config.flavors import FLAVORS, SHAPE_KEYS, idle_keys
from oellm.config.job import Job
from oellm.config.key import MayChange, show
from oellm.data.loading.mixing import Cursor
from oellm.data.tokenizer.tokenizer import Tokenizer, find_tokenizer
from oellm.errors import UserError
from oellm.hub.cache import cached_folder, entry_name, is_hub_name
from oellm.models import torch_free
from oellm.models.description import Sizes
from oellm.models.shape import Shape
from oellm.planning.origin.checkpoints import INITIAL_STEP, LOAD_PATH, MODEL_ONLY
from oellm.run import checkpoint_folder as folder
from oellm.run.checkpoint_folder import Progress, Saved
from oellm.run.folder import RunFolder
from oellm.weights.hub_model import how_to_fetch
from oellm.weights.stored import StoredModel, describe, model_folders

_TRAINING_ONLY = ("depth_init", "init_scheme", "attn_mask_type", "moe_aux_loss_coeff")
_TOKENIZER = "model.tokenizer_path"


def settle_hub_name(job: Job, run: RunFolder) -> None:
    """Before paths are made absolute."""
    name = job[LOAD_PATH]
    if not name or not is_hub_name(name):
        return
    saved = folder.newest_saved(run.checkpoints)
    if saved and entry_name(name) in Path(saved.settings[LOAD_PATH] or "").parts:
        job[LOAD_PATH] = saved.settings[LOAD_PATH]
    elif cached := cached_folder(name):
        job[LOAD_PATH] = str(cached)
    elif not saved:
        problem = f"names {name}, which is neither a folder nor in the Hugging Face cache."
        raise job.error(LOAD_PATH, f"{problem} {how_to_fetch(name)}")


def find_import(job: Job) -> StoredModel | None:
    """None where the job starts from nothing, or from one of our own checkpoints."""
    if not job[LOAD_PATH]:
        return None
    try:
        path = model_folders(job[LOAD_PATH], download=False)[-1]
    except UserError:
        return None
    if (path / folder.DESCRIPTION).exists() or RunFolder(path.parent.parent).provenance.exists():
        return None
    try:
        stored = describe(path)
    except UserError as error:
        raise job.error(LOAD_PATH, f"cannot be loaded: {error}") from None
    if not job[MODEL_ONLY]:
        raise job.error(MODEL_ONLY, f"must be true: of a {stored.kind} model, only the weights can be taken.")
    job[LOAD_PATH] = str(path)
    return stored


def imported_progress(job: Job, stored: StoredModel) -> Progress:
    step = max(job[INITIAL_STEP], 0)
    record = {"path": str(stored.path), "step": stored.step, "model_only": True, "model": _keys_of(stored.shape)}
    return Progress(Cursor(step), schedule_start=step, parent=record)


def adopt_model(job: Job, start: Progress, imported: StoredModel | None, saved: Saved | None) -> Progress:
    """Fills in what the job leaves open. `saved` is our checkpoint that the run goes on from, if any."""
    origin = saved.progress.parent if saved else start.parent
    if not start.parent or not origin or "model" not in origin:
        return start
    keys = origin["model"]
    for key, value in keys.items():
        if not job.wrote(key) and (key != "model.enable_weight_tying" or job[key] is None):
            job[key] = saved.settings[key] if saved else value
    flavor = FLAVORS[job["model.name"]].get(job["model.flavor"], {})
    if job.wrote("model.flavor") and any(flavor.get(name) != keys[f"model.{name}"] for name in ("dim", "n_layers")):
        job.warn("model.flavor", f"has no effect: the shape is that of {origin['path']}.")
    if not job[_TOKENIZER] and imported:
        job[_TOKENIZER] = imported.tokenizer_name
    elif not job[_TOKENIZER] and saved:
        was = saved.settings[_TOKENIZER]
        job[_TOKENIZER] = was if Path(was).exists() else str(RunFolder(saved.path.parents[1]).tokenizer)
    return replace(start, parent={**start.parent, "model": keys})


def check_import(job: Job, shape: Shape, weights: Sizes | None, tokenizer: Tokenizer, stored: StoredModel) -> None:
    for key, was in _keys_of(stored.shape).items():
        now = shape.setting(key.removeprefix("model."))
        is_free = job.keys[key].may_change is MayChange.IN_A_BRANCH
        is_free |= (key, now) == ("model.enable_weight_tying", False)
        if now != was and not is_free and not (key == "model.moe_bias_rate" and now):
            raise job.error(key, f"is {show(now)}, but {stored.path} has {show(was)}. Remove the key.")
    if weights and weights != torch_free.describe(shape).sizes:
        raise job.error("job.plugin", f"gives the model other parameters than {stored.path} has.")
    try:
        own = find_tokenizer(stored.tokenizer_name or str(stored.path))
    except UserError:
        job.warn(_TOKENIZER, f"cannot be compared with the tokenizer of {stored.path}, which is not there.")
    else:
        if own.as_recorded(tokenizer.digest).digest != tokenizer.digest:
            raise job.error(_TOKENIZER, f"is not the tokenizer of {stored.path}. Remove it, and tokenize with that.")
    for key in ("debug.seed", "model.depth_init"):
        if job.wrote(key) and job[key] not in (job.keys[key].default, True):
            job.warn(key, f"does not change the weights, which come from {stored.path}.")


def _keys_of(shape: Shape) -> dict[str, Any]:
    left_out = {*_TRAINING_ONLY, *idle_keys(shape), *(() if shape.moe_bias_rate else ("moe_bias_rate",))}
    return {f"model.{name}": shape.setting(name) for name in SHAPE_KEYS if name not in left_out}
