"""Take a Hugging Face model or a Titan-OELLM checkpoint as a run's first weights.

The job takes its shape from them, and the run's checkpoints remember it, so they may be gone when it resumes.
"""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

from oellm.config.flavors import FLAVORS, SHAPE_KEYS
from oellm.config.job import Job
from oellm.config.key import MayChange, show
from oellm.config.model_shape import unused_fields
from oellm.config.schema import KEYS
from oellm.data.tokenizer.tokenizer import Tokenizer, find_tokenizer
from oellm.errors import UserError
from oellm.hub.cache import cached_folder, entry_name, is_hub_name
from oellm.models import torch_free
from oellm.models.description import Sizes
from oellm.models.shape import Shape
from oellm.planning.origin.added_parameters import MLP_TYPES, check_added_parameters, has_only_own_mlps_changed
from oellm.planning.origin.origin import LOAD_PATH, MODEL_ONLY, Origin
from oellm.run import checkpoint_folder as folder
from oellm.run.checkpoint_folder import Progress
from oellm.run.folder import RunFolder
from oellm.weights.hub_model import how_to_fetch
from oellm.weights.stored import StoredModel, describe, model_folders

_TRAINING_ONLY = ("depth_init", "init_scheme", "attn_mask_type", "moe_aux_loss_coeff")
# Files that list every key have these values, so only another one draws a warning.
_USUAL_INITIALIZATION = {"debug.seed": KEYS["debug.seed"].default, "model.depth_init": True}
_TOKENIZER = "model.tokenizer_path"
_TYING = "model.enable_weight_tying"


def resolve_hub_name(job: Job, run: RunFolder) -> Job:
    """Replace a load path that is a name on the hub by its folder in the cache."""
    name = job[LOAD_PATH]
    if not name or not is_hub_name(name):
        return job
    saved = folder.newest_saved(run.checkpoints)
    if saved and entry_name(name) in Path(saved.settings[LOAD_PATH] or "").parts:
        return job.with_values({LOAD_PATH: saved.settings[LOAD_PATH]})  # The cache may have a newer revision by now.
    cached = cached_folder(name)
    if cached:
        return job.with_values({LOAD_PATH: str(cached)})
    if saved:
        return job
    problem = f"names {name}, which is neither a folder nor in the Hugging Face cache."
    raise job.error(LOAD_PATH, f"{problem} {how_to_fetch(name)}", unreadable=[name])


def find_import(job: Job) -> StoredModel | None:
    """Return the model that the load path names, or None unless another program saved it."""
    try:
        path = model_folders(job[LOAD_PATH], download=False)[-1]
    except UserError:
        return None
    is_ours = (path / folder.DESCRIPTION).exists() or RunFolder(path.parent.parent).provenance.exists()
    if is_ours:
        return None
    try:
        stored = describe(path)
    except UserError as error:
        raise job.error(LOAD_PATH, f"cannot be loaded: {error}") from None
    if not job[MODEL_ONLY]:
        raise job.error(MODEL_ONLY, f"must be true: of a {stored.kind} model, only the weights can be taken.")
    return stored


def import_record(stored: StoredModel) -> dict[str, Any]:
    """Return what the run's checkpoints record of the model, as their `parent`."""
    return {"path": str(stored.path), "step": stored.step, "model_only": True, "model": _keys_of(stored.shape)}


def adopt_imported_model(job: Job, origin: Origin, start: Progress, warnings: list[str]) -> Job:
    """Fill open keys from the model that this run imports, or that it or an ancestor once imported."""
    saved = origin.checkpoint
    record = saved.progress.parent if saved else start.parent
    if not record or "model" not in record:
        return job
    model_keys = record["model"]
    open_keys = [key for key in model_keys if not job.wrote(key)]
    if job[_TYING] is not None:  # Another project's name for it, or a checkpoint, has given it.
        open_keys = [key for key in open_keys if key != _TYING]
    values = saved.settings if saved else model_keys
    job = job.with_values({key: values[key] for key in open_keys})

    flavor = FLAVORS[job["model.name"]].get(job["model.flavor"], {})
    is_other_size = any(flavor.get(name) != model_keys[f"model.{name}"] for name in ("dim", "n_layers"))
    if job.wrote("model.flavor") and is_other_size:
        warnings.append(job.about("model.flavor", f"has no effect: the shape is that of {record['path']}."))

    if job[_TOKENIZER]:
        return job
    return job.with_values({_TOKENIZER: _tokenizer_of(origin)})


def _tokenizer_of(origin: Origin) -> str | None:
    if origin.imported:
        return origin.imported.tokenizer_name
    assert origin.checkpoint
    named = origin.checkpoint.settings[_TOKENIZER]
    if Path(named).exists():
        return named
    return str(RunFolder(origin.checkpoint.path.parents[1]).tokenizer)


def check_import(job: Job, shape: Shape, weights: Sizes | None, tokenizer: Tokenizer, stored: StoredModel) -> list[str]:
    """Refuse a job whose model or tokenizer does not fit the imported weights."""
    for key, theirs in _keys_of(stored.shape).items():
        ours = shape.setting(key.removeprefix("model."))
        if key == MLP_TYPES and has_only_own_mlps_changed(job, theirs):
            continue
        if ours != theirs and not _may_differ(job, key, ours):
            raise job.error(key, f"is {show(ours)}, but {stored.path} has {show(theirs)}. Remove the key.")
    warnings = _check_tokenizer(job, tokenizer, stored)
    if weights:
        # The job may untie the head, which then loads a copy of the embedding.
        loaded = torch_free.describe(replace(stored.shape, enable_weight_tying=shape.enable_weight_tying))
        if added := check_added_parameters(job, weights, loaded.sizes, stored.path):
            return warnings + added
    for key, usual in _USUAL_INITIALIZATION.items():
        if job.wrote(key) and job[key] not in (None, usual):
            warnings.append(job.about(key, f"does not change the weights, which come from {stored.path}."))
    return warnings


def _may_differ(job: Job, key: str, value: Any) -> bool:
    if key == _TYING:
        return not value  # A tied matrix can be copied, and two matrices cannot be made one.
    if key == "model.moe_bias_rate":
        return bool(value)  # At 0 the model would lack the bias.
    return job.keys[key].may_change is MayChange.IN_A_BRANCH


def _check_tokenizer(job: Job, tokenizer: Tokenizer, stored: StoredModel) -> list[str]:
    try:
        own = find_tokenizer(stored.tokenizer_name or str(stored.path))
    except UserError:
        return [job.about(_TOKENIZER, f"cannot be compared with the tokenizer of {stored.path}, which is not there.")]
    if own.as_recorded(tokenizer.digest).digest != tokenizer.digest:
        raise job.error(_TOKENIZER, f"is not the tokenizer of {stored.path}. Remove it, and tokenize with that.")
    return []


def _keys_of(shape: Shape) -> dict[str, Any]:
    """Return the job keys that describe the weights of this shape."""
    left_out = {*_TRAINING_ONLY, *unused_fields(shape)}
    if not shape.moe_bias_rate:
        left_out.add("moe_bias_rate")
    return {f"model.{name}": shape.setting(name) for name in SHAPE_KEYS if name not in left_out}
