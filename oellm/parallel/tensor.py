"""Tensor and sequence parallelism, from the `tensor_parallel` table of each module.

Between layers a rank holds its stretch of every row. Inside attention and the MLP it holds whole rows,
and its part of the heads or of the width. Layers see plain tensors, and so need not know which.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

from oellm.errors import UserError
from oellm.models.decoder import Decoder
from oellm.models.moe import MoE
from oellm.models.shape import is_expert

_STYLES: dict[str, Callable[[], ParallelStyle]] = {
    # A linear layer that reads whole features, or the split output of another, and gives this rank's part.
    "columns": ColwiseParallel,
    "columns_after_columns": lambda: ColwiseParallel(input_layouts=Shard(-1)),
    # A linear layer that reads split features, and gives this rank's stretch of the sum.
    "rows": lambda: RowwiseParallel(output_layouts=Shard(1)),
    # Every rank has the weights, and applies them to its own tokens or heads. Their gradients are summed.
    "copied": lambda: SequenceParallel(sequence_dim=0, use_local_output=True),
    "vocabulary": lambda: RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
}
# "whole_sequence": a module that gathers its first argument for "columns". "split": a parameter, by its first axis.
STYLE_NAMES = (*_STYLES, "whole_sequence", "split")


def styles(model: Decoder) -> dict[str, str]:
    """By the name of each module or parameter. Refuses a model that leaves a parameter out."""
    found: dict[str, str] = {}
    for prefix, module in model.named_modules():
        if not _is_inside(prefix, [name for name, style in found.items() if style == "copied"]):
            found |= {f"{prefix}.{k}".lstrip("."): v for k, v in getattr(module, "tensor_parallel", {}).items()}
    present = {name for name, _ in (*model.named_modules(), *model.named_parameters(remove_duplicate=False))}
    found = {name: style for name, style in found.items() if name in present}
    for name, style in found.items():
        if style not in STYLE_NAMES:
            raise UserError(f'The tensor_parallel style of {name} is "{style}", not one of {", ".join(STYLE_NAMES)}.')
    covered = [name for name, style in found.items() if style != "whole_sequence"]
    for name, _ in model.named_parameters():
        if not is_expert(name) and not _is_inside(name, covered):
            raise UserError(f"No module's tensor_parallel table covers {name}. See docs/extending.md.")
    return found


def _is_inside(name: str, prefixes: list[str]) -> bool:
    return f"{name}.".startswith(tuple(f"{prefix}." for prefix in prefixes))


def apply_tensor_parallel(model: Decoder, mesh: DeviceMesh, splits_experts: bool) -> None:
    def gather(module: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        # It stays a DTensor, so that the layers that read it share one reduction in the backward pass.
        own = DTensor.from_local(arguments[0], mesh, [Shard(1)], run_check=False)
        return own.redistribute(placements=[Replicate()]), *arguments[1:]

    frozen = [name for name, parameter in model.named_parameters() if not parameter.requires_grad]
    for name, style in styles(model).items():
        if style == "split":
            _split(model, name, mesh, axis=0)
        elif style == "whole_sequence":
            model.get_submodule(name).register_forward_pre_hook(gather)
        else:
            for owner in model.get_submodule(name).modules():
                if list(owner.parameters(recurse=False)):
                    parallelize_module(owner, mesh, _STYLES[style](), src_data_rank=None)
    if model.tok_embeddings is not None:
        # Its output stands for a collective in flight. A compiled block that is given one drops its gradient.
        model.tok_embeddings.register_forward_hook(lambda module, arguments, output: output.clone())
    for moe in model.modules():
        if splits_experts and isinstance(moe, MoE):
            moe.width_mesh = mesh
            for name, axis in (("w1", 1), ("w2", 2), ("w3", 1)):
                _split(moe, f"experts.{name}", mesh, axis)
    for name in frozen:
        model.get_parameter(name).requires_grad_(False)
    model.tensor_mesh = mesh
    model.tie()


def _split(root: nn.Module, name: str, mesh: DeviceMesh, axis: int) -> None:
    owner, _, leaf = name.rpartition(".")
    whole = root.get_parameter(name)
    split = distribute_tensor(whole.detach(), mesh, [Shard(axis)], src_data_rank=None)
    root.get_submodule(owner).register_parameter(leaf, nn.Parameter(split))
