"""What a plug-in and the layers add to a job: kinds of layer, keys, and an optimizer."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING

from oellm.config.job import Job
from oellm.config.job_paths import with_absolute_paths
from oellm.config.key import Key, show
from oellm.errors import UserError, suggestion
from oellm.models.kinds import MLPS, TOKEN_MIXERS, LayerKinds
from oellm.models.shape import Shape
from oellm.plugin_loading.plugin_file import Plugin

if TYPE_CHECKING:
    from oellm.models.layer import Layer


def added_layers(plugin: Plugin | None) -> dict[str, type[Layer]]:
    """The plug-in's `LAYERS`."""
    if plugin is None or plugin.get("LAYERS") is None:
        return {}
    from oellm.models.layer import MLP, TokenMixer

    layers = plugin.get("LAYERS")
    if not isinstance(layers, dict):
        raise UserError(f'{plugin.path}: LAYERS must be a table such as {{"my_layer": MyLayer}}.')
    for name, layer in layers.items():
        if not isinstance(layer, type) or not issubclass(layer, (TokenMixer, MLP)):
            raise UserError(f"{plugin.path}: {show(name)} in LAYERS must be a subclass of TokenMixer or of MLP.")
        if not isinstance(name, str) or not name.isidentifier() or name in {**TOKEN_MIXERS, **MLPS}:
            raise UserError(f'{plugin.path}: {show(name)} in LAYERS must be a new name of letters, digits and "_".')
    return layers


def check_layer_names(job: Job, shape: Shape, plugin: Plugin | None) -> None:
    """Refuse a name that is not registered, and a plug-in of which the job uses nothing."""
    token_mixers = list(TOKEN_MIXERS)
    mlps = list(MLPS)
    added = added_layers(plugin)
    if added:
        from oellm.models.layer import TokenMixer

        token_mixers += [name for name, layer in added.items() if issubclass(layer, TokenMixer)]
        mlps += [name for name in added if name not in token_mixers]
    _require_known(job, "model.layer_types", shape.layer_types, token_mixers)
    _require_known(job, "model.mlp_layer_types", shape.mlp_layer_types, mlps)

    if plugin is None or plugin.get("build_model") or plugin.get("build_optimizer"):
        return
    if not added:
        problem = "defines none of LAYERS, build_model and build_optimizer."
        raise job.error("job.plugin", f"has no effect: {plugin.path} {problem}")
    if added.keys().isdisjoint(shape.token_mixers + shape.mlps):
        name = next(iter(added))
        key = "model.layer_types" if name in token_mixers else "model.mlp_layer_types"
        raise job.error("job.plugin", f'has no effect: no block has one of its layers. Set {key} = ["{name}"].')


def _require_known(job: Job, key: str, names: Collection[str], known: list[str]) -> None:
    for name in names:
        if name not in known:
            raise job.error(key, f"may hold {', '.join(known)}, not {show(name)}.{suggestion(name, known)}")


def declare_keys(job: Job, plugin: Plugin | None, kinds: Collection[str]) -> Job:
    """The job with the plug-in's `KEYS` and the options of these kinds of layer checked, or at their defaults."""
    keys = {key.name: key for key in (*_plugin_keys(plugin), *_option_keys(plugin, kinds))}
    undeclared = [name for name in job.values if name.startswith(("plugin.", "layer.")) and name not in keys]
    for name in undeclared:
        if job.is_inherited(name):  # An earlier version of the plug-in had it.
            continue
        if plugin and name.startswith("plugin."):
            raise job.error(name, f"is not in the KEYS of {plugin.path}.{suggestion(name, keys)}")
        raise job.error(name, f"is not an option of any layer of this model.{suggestion(name, keys)}")
    return with_absolute_paths(job.without(undeclared).with_keys(keys.values()))


def _plugin_keys(plugin: Plugin | None) -> list[Key]:
    if plugin is None:
        return []
    keys = plugin.get("KEYS") or []
    if not isinstance(keys, (list, tuple)) or not all(isinstance(key, Key) for key in keys):
        raise UserError(f"{plugin.path}: KEYS must be a list of `oellm.plugin.key(...)`.")
    return list(keys)


def _option_keys(plugin: Plugin | None, kinds: Collection[str]) -> list[Key]:
    if not kinds:
        return []
    from oellm.models.layer import Option

    registered = LayerKinds(added_layers(plugin))
    keys = []
    for kind in kinds:
        for name, option in registered.layer_class(kind).options.items():
            if not isinstance(option, Option) or type(option.default) not in (bool, int, float, str):
                raise UserError(f"The option {name} of {kind} must be Option(default), with a number, truth or text.")
            keys.append(Key(f"layer.{kind}.{name}", type(option.default).__name__, **vars(option)))
    return keys


def settle_optimizer(job: Job, plugin: Plugin) -> tuple[Job, list[str]]:
    """A plug-in's optimizer is used unless the job names another. Returns the job and its warnings."""
    key = "optimizer.name"
    if not plugin.get("build_optimizer"):
        if job[key] == "plugin":
            raise job.error(key, f'= "plugin", but {plugin.path} defines no build_optimizer.')
        return job, []
    if job.is_open(key) or job[key] == "plugin":
        return job.with_values({key: "plugin"}), []
    return job, [job.about(key, f'is not "plugin", so the optimizer of {plugin.path} is not used.')]
