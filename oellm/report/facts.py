"""What a run trained, in words. Its latest allocation says so, and an older run lacks the younger keys."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from oellm.config.key import show
from oellm.report.chart import short
from oellm.report.history import History, Record
from oellm.run.checkpoint_folder import newest_saved

TIMES = "\N{MULTIPLICATION SIGN}"


def facts_of(run: History, runs: Sequence[History]) -> dict[str, str]:
    """`runs` are all those of the page, which a parent may be among."""
    if not run.allocations:
        return {}
    latest = run.allocations[-1]
    settings = run.settings
    facts = {
        "Model": _model(settings),
        "Parameters": _parameters(run),
        "Layers": _layers(settings),
        "Plug-in": _plugin(latest["plugin"]),
        "Data": _data(latest),
        "Tokenizer": f"{Path(latest['tokenizer']['name']).name}, {latest['tokenizer']['vocab_size']:,} tokens",
        "Batch": _batch(settings),
        "Optimizer": _optimizer(settings),
        "Learning rate": _learning_rate(settings),
        "Seeds": f"{settings['debug.seed']} for the weights, {settings['data.seed']} for the data",
        "Parent": _parent(run, runs),
        "Hardware": _hardware(run),
        "Code": _code(run.allocations),
    }
    return {term: text for term, text in facts.items() if text}


def _model(settings: Record) -> str:
    model = _section(settings, "model")
    heads = f"{model['n_heads']} heads ({model['n_kv_heads']} KV) of {model['head_dim']}"
    mlp = f"MLP {model['hidden_dim']}"
    if model["moe_enabled"]:
        mlp = f"{model['moe_top_k']} of {model['moe_num_experts']} experts of {model['moe_inter_dim']}"
    tying = "tied" if model["enable_weight_tying"] else "untied"
    shape = f"{model['n_layers']} blocks, dim {model['dim']}, {heads}, {mlp}"
    return f"{model['name']}: {shape}, vocabulary {model['vocab_size']:,}, {tying}"


def _parameters(run: History) -> str:
    count = run.allocations[-1].get("parameters")
    if count is not None:
        return f"{count:,}"
    try:
        saved = newest_saved(run.run.checkpoints)
    except PermissionError:  # A colleague may be allowed to see the metrics and not the weights.
        saved = None
    if not saved:
        return "not recorded"
    return f"{sum(math.prod(size) for size in saved.weights.values()):,}"


def _layers(settings: Record) -> str:
    """How many blocks have each kind of layer that the job names. A pattern repeats over the blocks."""
    kinds: Counter[str] = Counter()
    for key in ("model.layer_types", "model.mlp_layer_types"):
        if pattern := settings.get(key):
            kinds.update(pattern[block % len(pattern)] for block in range(settings["model.n_layers"]))
    return ", ".join(f"{count} {TIMES} {kind}" for kind, count in kinds.items())


def _plugin(plugin: Record | None) -> str:
    if not plugin:
        return ""
    return f"{plugin['name']} ({plugin['sha256'][:12]})"


def _data(allocation: Record) -> str:
    settings = allocation["settings"]
    paths = [*settings["data.chunks_dir"], *settings["data.data_prefix"]]
    _, weights = allocation["mix"][-1]
    sources = []
    for name, source in allocation["data"].items():
        text = f"{short(source['tokens'])} tokens in {source['documents']:,} documents"
        if len(allocation["data"]) > 1:
            text += f", {weights.get(name, 0) / sum(weights.values()):.1%} of the last mix"
        label = name if settings["data.sources"] else ", ".join(Path(path).name for path in paths)
        sources.append(f"{label}: {text}")
    if skipped := settings.get("data.skip_batches"):
        sources += [f"without batches {first:,} to {last:,}" for first, last in zip(skipped[::2], skipped[1::2])]
    return "; ".join(sources)


def _batch(settings: Record) -> str:
    sequences = settings["training.global_batch_size"]
    length = settings["training.seq_len"]
    return f"{sequences:,} sequences {TIMES} {length:,} = {sequences * length:,} tokens a step"


def _optimizer(settings: Record) -> str:
    optimizer = _section(settings, "optimizer")
    parts = [optimizer["name"]]
    if optimizer["name"] in ("AdamW", "Adam"):
        parts.append(f"betas {optimizer['beta1']:g} and {optimizer['beta2']:g}")
    parts += [f"{name} {show(value)}" for name, value in _section(settings, "optimizer.options").items()]
    parts.append(f"weight decay {optimizer['weight_decay']:g}")
    if optimizer.get("matrices.name"):
        parts.append(f"{optimizer['matrices.name']} for the matrices")
    if optimizer.get("constraint", "none") != "none":
        parts.append(f"constraint {optimizer['constraint']}")
    return ", ".join(parts)


def _learning_rate(settings: Record) -> str:
    parts = [f"peak {settings['optimizer.lr']:g}"]
    if settings.get("optimizer.matrices.lr"):
        parts.append(f"{settings['optimizer.matrices.lr']:g} for the matrices")
    for group in settings["optimizer.groups"]:
        if group.get("lr_factor") not in (None, 1):
            patterns = group["match"]
            if not isinstance(patterns, str):
                patterns = " and ".join(patterns)
            parts.append(f"{TIMES} {group['lr_factor']:g} for {patterns}")
    return ", ".join(parts)


def _parent(run: History, runs: Sequence[History]) -> str:
    if not run.parent:
        return "none: it began with random weights"
    name = run.parent["path"]
    for other in runs:
        folder = other.settings.get("job.dump_folder")
        if other is not run and folder and Path(name).is_relative_to(Path(folder) / "checkpoint"):
            name = other.name
    if run.parent["step"] and Path(name).name != f"step-{run.parent['step']}":
        name += f" at step {run.parent['step']:,}"
    if run.parent["model_only"]:
        return f"the weights of {name}"
    return f"a branch of {name}"


def _hardware(run: History) -> str:
    used = (allocation["hardware"] for allocation in run.allocations)
    return ", then ".join(dict.fromkeys(f"{hardware['ranks']} {TIMES} {hardware['device']}" for hardware in used))


def _code(allocations: Sequence[Record]) -> str:
    versions = []
    for allocation in allocations:
        commit, _, dirty = allocation["code"]["commit"].partition("-")
        edits = " with uncommitted edits" if dirty else ""
        versions.append(f"oellm {allocation['oellm']}, commit {commit[:12]}{edits}, torch {allocation['torch']}")
    return "; then ".join(dict.fromkeys(versions))


def _section(settings: Record, name: str) -> Record:
    prefix = f"{name}."
    return {key.removeprefix(prefix): value for key, value in settings.items() if key.startswith(prefix)}
