"""Write a Hugging Face folder. Memory holds one file's tensors while writing, and one block while checking."""

from __future__ import annotations

import math
import shutil
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn

from oellm import console
from oellm.data.tokenizer.tokenizer import Tokenizer
from oellm.errors import RunError, UserError
from oellm.files import aside, read_json, remove_stale_drafts, sync
from oellm.hub.cache import INDEX
from oellm.models import torch_free
from oellm.weights import first_release, hugging_face
from oellm.weights.card import model_card
from oellm.weights.conversion import as_theirs
from oellm.weights.pairings import Pairing, pairings
from oellm.weights.read import Weights, empty_model
from oellm.weights.stored import StoredModel, describe
from oellm.weights.tokenizer_files import write_json, write_tokenizer

CHECKED_TOKENS = 256
TOLERANCE = 1e-4  # Of the largest logit, or of 1.


def export(stored: StoredModel, tokenizer: Tokenizer, output: Path, dtype_name: str, file_bytes: int) -> dict[str, Any]:
    """Export a model, and return the summary that `export --json` prints. `output` appears once it is verified."""
    remove_stale_drafts(output)
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise UserError(f"{output} exists and is not an empty folder. Remove it, or give another --output.")
    weights = _exportable(stored)
    dtype = getattr(torch, dtype_name)
    output.parent.mkdir(parents=True, exist_ok=True)
    draft = aside(output)
    draft.mkdir()
    try:
        _write_tensors(weights, draft, dtype, file_bytes)
        _write_settings(weights.stored, tokenizer, draft, dtype_name)
        difference = _compare(weights, Weights(describe(draft)), dtype)
        card = model_card(weights.stored, output.name, dtype_name, difference)
        (draft / "README.md").write_text(card, encoding="utf-8")
        for file in draft.iterdir():
            shutil.copymode(draft / "README.md", file)  # safetensors ignores the umask, and shuts the group out.
            sync(file)
        draft.rename(output)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return {
        "output": str(output),
        "model": str(stored.path),
        "step": stored.step,
        "architecture": read_json(output / "config.json")["architectures"][0],
        "parameters": torch_free.describe(weights.stored.shape).parameter_count,
        "dtype": dtype_name,
        "logit_difference": difference,
    }


def _exportable(stored: StoredModel) -> Weights:
    def refusal(reason: str) -> UserError:
        return UserError(
            f"Transformers cannot express {stored.path}: {reason}. `benchmarks run` and `generate` take it as it is."
        )

    if plugin := stored.plugin():
        raise refusal(f"the plug-in {plugin.path.name} changes the model")
    if reason := hugging_face.inexpressible(stored.shape):
        raise refusal(reason)
    weights = Weights.verified(stored)
    empty_model(weights, 1)  # This refuses a checkpoint whose tensors are not those of its shape.
    for name in weights.sizes:
        if name.endswith(".expert_bias") and weights.read(name).any():
            raise refusal(f"{name} steers the routing (model.moe_bias_rate), and its Qwen3-MoE has no such bias")
    return weights


def _write_tensors(weights: Weights, folder: Path, dtype: torch.dtype, file_bytes: int) -> None:
    # Only the sizes are split, so that no tensor is read before its file is written.
    by_name = {next(iter(pairing.ours)): pairing for pairing in pairings(weights.stored.shape)}
    split = split_state_dict_into_shards_factory(
        by_name,
        get_storage_size=lambda pairing: sum(map(math.prod, pairing.ours.values())) * dtype.itemsize,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=file_bytes,
    )
    weight_map: dict[str, str] = {}
    with console.progress("writing weights", split.metadata["total_size"]) as progress:
        for file, names in split.filename_to_tensors.items():
            their_names = _write_file(weights, [by_name[name] for name in names], dtype, folder / file)
            weight_map |= dict.fromkeys(their_names, file)
            progress.update((folder / file).stat().st_size)
    if split.is_sharded:
        write_json(folder / INDEX, {"metadata": split.metadata, "weight_map": weight_map})


def _write_file(weights: Weights, contents: list[Pairing], dtype: torch.dtype, path: Path) -> list[str]:
    """Write these parameters, and return the names that they have in the file."""
    ours: dict[str, Tensor] = {}
    for pairing in contents:
        read_as = torch.float32 if pairing.offset else dtype  # It is rounded once the offset is gone.
        ours |= {name: torch.empty(size, dtype=read_as) for name, size in pairing.ours.items()}
    weights.fill(ours)
    theirs: dict[str, Tensor] = {}
    for pairing in contents:
        parts = {name: ours.pop(name) for name in pairing.ours}  # Memory never holds both forms of all tensors.
        for name, tensor in parts.items():
            if not tensor.to(dtype).isfinite().all():
                raise UserError(f"{weights.stored.path}: {name} is not finite in {dtype}. Try --dtype float32.")
        theirs |= {name: tensor.to(dtype) for name, tensor in as_theirs(pairing, parts, weights.stored.shape).items()}
    try:
        save_file(theirs, path, metadata={"format": "pt"})
    except SafetensorError as error:
        raise RunError(f"Cannot write in {path.parents[1]}: {error}. Is the disk or the quota full?") from None
    return list(theirs)


def _write_settings(stored: StoredModel, tokenizer: Tokenizer, folder: Path, dtype_name: str) -> None:
    usage = stored.usage(tokenizer)
    stop_ids = usage.stop_ids if len(usage.stop_ids) > 1 else usage.eos_id
    ids = {"bos_token_id": usage.bos_id, "eos_token_id": stop_ids}  # A null beats Llama's defaults.
    pad_id = usage.generation.get("pad_token_id")
    if pad_id in range(stored.shape.vocab_size):
        ids["pad_token_id"] = pad_id
    write_json(folder / "config.json", {**hugging_face.config_of(stored.shape, stored.max_length, dtype_name), **ids})
    write_json(folder / "generation_config.json", {"pad_token_id": usage.eos_id, **usage.generation, **ids})
    spec = tokenizer.spec()
    if tokenizer.as_written and stored.saved and stored.saved.progress.parent:
        spec = first_release.with_parents_added_tokens(spec, tokenizer, stored.shape.vocab_size)
    write_tokenizer(tokenizer, spec, folder, stored.max_length)


def _compare(original: Weights, written: Weights, dtype: torch.dtype) -> float:
    """Return the largest difference between the logits of two models, and refuse one beyond the tolerance."""
    stored = original.stored
    size = (1, min(stored.max_length, CHECKED_TOKENS))
    tokens = torch.randint(stored.shape.vocab_size, size, generator=torch.Generator().manual_seed(0))
    expected = _streamed_logits(original, tokens, dtype)
    found = _streamed_logits(written, tokens, dtype)
    difference = (expected - found).abs().max().item()
    if not difference <= TOLERANCE * max(1.0, expected.abs().max().item()):  # NaN fails too.
        raise RunError(f"The export's logits differ from those of {stored.path} by {difference:.3g}. It was not kept.")
    return difference


@torch.no_grad()
def _streamed_logits(weights: Weights, tokens: Tensor, dtype: torch.dtype) -> Tensor:
    """Compute logits in float32, from weights rounded to `dtype`. A module has its weights only while it runs."""
    model = empty_model(weights, tokens.shape[1])
    model.rope = torch.empty_like(model.rope, device="cpu")
    model.init_buffers()
    prefixes = {module: name for name, module in model.named_modules()}
    offsets = {name: pairing.offset for pairing in pairings(weights.stored.shape) for name in pairing.ours}

    def rounded(name: str, tensor: Tensor) -> Tensor:
        offset = offsets.get(name, 0.0)
        return tensor.sub_(offset).copy_(tensor.to(dtype)).add_(offset)

    def load(module: nn.Module, _: Any) -> None:
        prefix = prefixes[module]
        state = {name: torch.empty_like(meta, device="cpu") for name, meta in module.state_dict().items()}
        weights.fill({f"{prefix}.{name}": tensor for name, tensor in state.items()})
        module.load_state_dict({name: rounded(f"{prefix}.{name}", state[name]) for name in state}, assign=True)

    def free(module: nn.Module, *_: Any) -> None:
        module.to_empty(device="meta")

    for module in (model.tok_embeddings, *model.layers.values(), model.norm, model.output):
        module.register_forward_pre_hook(load)
        module.register_forward_hook(free)
    return model(tokens).logits
