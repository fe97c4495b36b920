"""A job's plug-in. Its bytes are read once, so the ranks run what was checked and what the run folder keeps."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.util
import sys
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from oellm.config.job import Job
from oellm.errors import UserError, suggestion
from oellm.models.shape import Shape, Sizes
from oellm.plugin_loading.trust import require_trust

if TYPE_CHECKING:
    from oellm.models.decoder import Decoder

HOOKS = ("build_model", "build_optimizer")


@dataclass(frozen=True)
class Plugin:
    path: Path
    source: bytes

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.source).hexdigest()

    def get(self, name: str) -> Any:
        """What the file defines under this name, or None."""
        return getattr(_run(self), name, None)

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """Turns a failure into a message with the plug-in's line."""
        try:
            yield
        except UserError as error:
            raise UserError(f"{self.path}: {error}") from None
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            lines = [f", line {frame.lineno}" for frame in frames if frame.filename == str(self.path)]
            raise UserError(f"{self.path}{''.join(lines[-1:])}: {type(error).__name__}: {error}") from None


@functools.cache
def _run(plugin: Plugin) -> ModuleType:
    module = ModuleType(f"oellm_plugin_{plugin.digest[:12]}")
    module.__file__, sys.modules[module.__name__] = str(plugin.path), module
    with plugin.blamed():
        exec(compile(plugin.source, plugin.path, "exec", dont_inherit=True), vars(module))
    return module


def read_plugin(job: Job) -> Plugin | None:
    if not job["job.plugin"]:
        for name in job.section("plugin"):
            raise job.error(f"plugin.{name}", "needs a file that declares it. Set job.plugin.")
        if job["optimizer.name"] == "plugin":
            raise job.error("optimizer.name", '= "plugin" needs job.plugin.')
        return None
    path = Path(job["job.plugin"])
    try:
        plugin = Plugin(path, path.read_bytes())
    except OSError as error:
        raise job.error("job.plugin", f"cannot be read: {path}: {error.strerror}.") from None
    is_users_own = job.is_flag("job.plugin") or (job.wrote("job.plugin") and not job.lies_in_a_run)
    if not is_users_own:
        require_trust(path, plugin.digest)
    return plugin


def check_plugin(plugin: Plugin, job: Job, shape: Shape) -> Sizes | None:
    """Checks its keys and builds its model on the meta device. Returns the parameters, or None without torch."""
    if not all(map(importlib.util.find_spec, ("torch", "torchtitan"))):
        job.warn("job.plugin", "needs torch, so it is checked only in the image. The sizes here leave it out.")
        kept_keys = [name for name in job.kept if name.startswith("plugin.")]
        job.unsettled = {*kept_keys, *filter(job.is_open, ["optimizer.name"])}
        return None
    if not any(map(plugin.get, HOOKS)):
        raise job.error("job.plugin", f"has no effect: {plugin.path} defines neither {' nor '.join(HOOKS)}.")
    keys = {key.name: key for key in _declared_keys(plugin)}
    for name in job.section("plugin"):
        if f"plugin.{name}" in job.kept and f"plugin.{name}" not in keys:  # An earlier version of the file had it.
            del job.values[f"plugin.{name}"]
        elif f"plugin.{name}" not in keys:
            raise job.error(
                f"plugin.{name}", f"is not in the KEYS of {plugin.path}.{suggestion(f'plugin.{name}', keys)}"
            )
    for key in keys.values():
        job.declare(key)
    job.make_paths_absolute()
    if job.is_open("optimizer.name") and plugin.get("build_optimizer"):
        job["optimizer.name"] = "plugin"
    if job["optimizer.name"] == "plugin" and not plugin.get("build_optimizer"):
        raise job.error("optimizer.name", f'= "plugin", but {plugin.path} defines no build_optimizer.')
    if job["optimizer.name"] != "plugin" and plugin.get("build_optimizer"):
        job.warn("optimizer.name", f'is not "plugin", so the optimiser of {plugin.path} is not used.')
    return _check_model(plugin, job, shape) if plugin.get("build_model") else shape.weights()


def _declared_keys(plugin: Plugin) -> list[Any]:
    keys = plugin.get("KEYS") or []
    if not isinstance(keys, (list, tuple)) or not all(getattr(key, "name", "").startswith("plugin.") for key in keys):
        raise UserError(f"{plugin.path}: KEYS must be a list of `oellm.plugin.key(...)`.")
    return list(keys)


def build_model(job: Job, shape: Shape, plugin: Plugin | None) -> Decoder:
    from oellm.models.decoder import Decoder

    model = Decoder(shape, job["training.seq_len"])
    if plugin and (change := plugin.get("build_model")):
        with plugin.blamed():
            model = change(model, job)
            if not isinstance(model, Decoder):
                raise UserError(f"build_model must return a Decoder, not {type(model).__name__}.")
    return model


def _check_model(plugin: Plugin, job: Job, shape: Shape) -> Sizes:
    import torch

    from oellm.parallel.tensor import styles

    with torch.device("meta"):
        model = build_model(job, shape, plugin)
    with plugin.blamed():
        for name in [name for name, parameter in model.named_parameters() if not parameter.ndim]:
            raise UserError(f"{name} is a scalar, which cannot be sharded. Give it the size (1,).")
        for name, module in model.named_modules():
            if list(module.buffers(recurse=False)) and not hasattr(type(module), "init_buffers"):
                raise UserError(f"{name} has buffers, which start empty. Fill them in a method init_buffers.")
        model.initial_rules()
        for name, _ in model.named_parameters() if job["parallelism.pipeline_parallel_degree"] > 1 else ():
            if not name.startswith(("tok_embeddings.", "layers.", "norm.", "output.")):
                raise UserError(f"{name} lies outside the embedding, the blocks and the head, so in no pipeline stage.")
        if job["parallelism.tensor_parallel_degree"] > 1:
            if not plugin.get("TENSOR_PARALLEL"):
                raise UserError("tensor parallelism needs TENSOR_PARALLEL = True here. See docs/extending.md.")
            styles(model)
    return {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
