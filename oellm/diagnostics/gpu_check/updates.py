"""How two runs have moved their weights. A wrong optimizer or a misrouted token hardly shows in a few steps' losses."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from oellm.diagnostics.gpu_check.comparisons import HALFWAY, STEPS

if TYPE_CHECKING:
    from torch import Tensor

FEWEST_VALUES = 256  # In a smaller matrix, a few gradients near zero decide, which Adam scales up with their errors.


def update_error(checkpoints: Path, reference: Path) -> float:
    """The largest relative error of any matrix's change in the second half of the run, or NaN if any is NaN."""
    import torch

    found = _changes(checkpoints)
    errors = [(found[name] - change).norm() / change.norm() for name, change in _changes(reference).items()]
    return torch.stack(errors).max().item()


def _changes(checkpoints: Path) -> dict[str, Tensor]:
    before = _matrices(checkpoints / f"step-{HALFWAY}")
    after = _matrices(checkpoints / f"step-{STEPS}")
    return {name: after[name] - before[name] for name in after}


def _matrices(folder: Path) -> dict[str, Tensor]:
    import torch

    from oellm.weights.dcp_files import DcpFiles

    files = DcpFiles(folder)
    matrices = {}
    for name, entry in files.entries.items():
        size = getattr(entry, "size", torch.Size())
        if not name.startswith("optimizer") and len(size) > 1 and size.numel() >= FEWEST_VALUES:
            matrices[name] = torch.empty(size)
    files.load(matrices, together=False)
    return matrices
