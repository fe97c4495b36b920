"""Tensor and sequence parallelism, from the `tensor_parallel` table of each module.

Between layers, a rank holds one part of every sequence. Inside attention and the MLP it holds whole sequences, and
its part of the heads or of the width. Layers see plain tensors, so they need not know which.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

from oellm.models.decoder import Decoder
from oellm.models.description import Role
from oellm.models.experts import MixtureOfExperts
from oellm.models.parameters import collect, roles
from oellm.models.shape import ModelError
from oellm.parallel.shards import TensorParallelSplit

WHOLE_SEQUENCE = "whole_sequence"  # A module whose first argument is gathered, for its "columns" layers.
OWN_TOKENS = "own_tokens"  # A module whose first argument stays this rank's part of each sequence.
SPLIT = "split"  # A parameter that is split along its first axis.
COPIED = "copied"
_MODULE_STYLES: dict[str, Callable[[], ParallelStyle]] = {
    # A linear layer that reads whole features, or the split output of another, and gives this rank's features.
    "columns": ColwiseParallel,
    "columns_after_columns": lambda: ColwiseParallel(input_layouts=Shard(-1)),
    # A linear layer that reads split features, and gives the sum for this rank's part of the sequence.
    "rows": lambda: RowwiseParallel(output_layouts=Shard(1)),
    # Every rank has the weights, and applies them to its own tokens or heads. Their gradients are summed.
    COPIED: lambda: SequenceParallel(sequence_dim=0, use_local_output=True),
    "vocabulary": lambda: RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
}
_STYLE_NAMES = (*_MODULE_STYLES, WHOLE_SEQUENCE, OWN_TOKENS, SPLIT)


def styles(model: Decoder) -> dict[str, str]:
    """The style of each module or parameter, by its name. A model that leaves a parameter out is refused."""
    declared = collect(model, "tensor_parallel")
    present = {name for name, _ in model.named_modules()}
    present |= {name for name, _ in model.named_parameters(remove_duplicate=False)}
    copied = [name for name, style in declared.items() if style == COPIED]

    found = {}
    for name, style in declared.items():
        if style not in _STYLE_NAMES:
            raise ModelError(f'The tensor_parallel style of {name} is "{style}", not one of {", ".join(_STYLE_NAMES)}.')
        parent = name.rpartition(".")[0]
        if name in present and not _lies_in(parent, copied):  # A copied module is copied with all that it holds.
            found[name] = style

    covered = [name for name, style in found.items() if style not in (WHOLE_SEQUENCE, OWN_TOKENS)]
    for name, role in roles(model).items():
        if role is not Role.EXPERT and not _lies_in(name, covered):
            raise ModelError(f"No module's tensor_parallel table covers {name}. See docs/extending.md.")
    return found


def _lies_in(name: str, modules: Iterable[str]) -> bool:
    return any(f"{name}.".startswith(f"{module}.") for module in modules)


def apply_tensor_parallel(model: Decoder, mesh: DeviceMesh, splits_experts: bool) -> None:
    """Split the model in place. `splits_experts` is false where expert parallelism deals the experts out instead."""
    frozen = [name for name, parameter in model.named_parameters() if not parameter.requires_grad]
    for name, style in styles(model).items():
        if style == SPLIT:
            _split_parameter(model, name, mesh, axis=0)
        elif style == WHOLE_SEQUENCE:
            _gather_input(model.get_submodule(name), mesh)
        elif style != OWN_TOKENS:
            for owner in model.get_submodule(name).modules():
                if list(owner.parameters(recurse=False)):
                    parallelize_module(owner, mesh, _MODULE_STYLES[style](), src_data_rank=None)

    model.sequence_split = TensorParallelSplit(mesh)
    for module in model.modules():
        if isinstance(module, MixtureOfExperts):
            module.sequence_split = model.sequence_split
            module.splits_width = splits_experts
            if splits_experts:
                for name, axis in module.experts.width_axes.items():
                    _split_parameter(module.experts, name, mesh, axis)

    if model.tok_embeddings is not None:
        # Its output stands for a collective in flight. A compiled block that is given one drops its gradient.
        model.tok_embeddings.register_forward_hook(lambda module, arguments, output: output.clone())
    for name in frozen:  # Splitting has made new parameters.
        model.get_parameter(name).requires_grad_(False)
    model.tie()


def _gather_input(module: nn.Module, mesh: DeviceMesh) -> None:
    def gather(module: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Any, ...]:
        # It stays a DTensor, so that the layers that read it share one reduction in the backward pass.
        own = DTensor.from_local(arguments[0], mesh, [Shard(1)], run_check=False)
        return own.redistribute(placements=[Replicate()]), *arguments[1:]

    module.register_forward_pre_hook(gather)


def _split_parameter(root: nn.Module, name: str, mesh: DeviceMesh, axis: int) -> None:
    owner, _, leaf = name.rpartition(".")
    split = distribute_tensor(root.get_parameter(name).detach(), mesh, [Shard(axis)], src_data_rank=None)
    root.get_submodule(owner).register_parameter(leaf, nn.Parameter(split))
