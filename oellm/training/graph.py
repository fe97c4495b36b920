"""A CUDA graph of one micro-batch's forward pass, loss and backward pass, which is used once it has proved right.

The graph reads the step's fixed buffers, builds the masks from them, and adds to the gradients and the sums. So one
graph serves every micro-batch. It holds no collective.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from oellm.data.loading.loader import Batch
from oellm.parallel.collectives import from_every_rank
from oellm.parallel.model import ParallelModel
from oellm.parallel.shards import plain_name
from oellm.parallel.weights import WholeWeights
from oellm.planning.graphs import CHECKED_STEPS
from oellm.training.capture import Work, capture
from oellm.training.module_state import state_restored

log = logging.getLogger(__name__)
Accumulate = Callable[[Sequence[Batch], Work], None]  # `Step.accumulate`, for the step at hand.

CHECKED_MICRO_BATCHES = 2  # The second shows that the graph adds to what is there.
# Both paths launch the same kernels. Some backward kernels add in any order, which bf16 rounds differently.
FORWARD_TOLERANCE = 1e-5
GRADIENT_TOLERANCE = 2e-2
NEGLIGIBLE_GRADIENT = 1e-3  # Of the largest one. A gradient that should be zero is all rounding error.


class _Mismatch(Exception):
    """The graph computes something else than the plain path."""


class CheckedGraph:
    """An allocation's first step compiles. The next ones check the graph, and train plainly. The rest replay it."""

    def __init__(self, plain: Work, model: ParallelModel, sums: Tensor) -> None:
        assert isinstance(model.weights, WholeWeights)
        self._plain = plain
        (self._decoder,) = model.parts
        self._weights = model.weights
        self._sums = sums
        self._replay: Work | None = None
        self._steps = 0
        self._has_failed = False

    def for_step(self, accumulate: Accumulate, micro_batches: Sequence[Batch]) -> Work | None:
        """The graph's replay, or None if this step must run plainly. All ranks call this together."""
        earlier_steps = self._steps
        self._steps += 1
        if self._has_failed or earlier_steps == 0:
            return None
        if earlier_steps > CHECKED_STEPS:
            return self._replay

        problems = from_every_rank(self._find_problem(accumulate, micro_batches[:CHECKED_MICRO_BATCHES]))
        if any(problems):
            self._give_up(problems)
        elif earlier_steps == CHECKED_STEPS and dist.get_rank() == 0:
            log.info("The CUDA graph agreed with the plain path in %d steps, and is used from now on.", CHECKED_STEPS)
        return None

    def _find_problem(self, accumulate: Accumulate, micro_batches: Sequence[Batch]) -> str | None:
        """Run both paths. This involves no other rank, so a failure leaves none waiting."""
        self._weights.has_fixed_buffers = True
        try:
            with self._rehearsal():
                accumulate(micro_batches, self._plain)
                forward = _cloned(self._forward_results())
            gradients = _cloned(self._gradients())
            if self._replay is None:
                with self._rehearsal():
                    self._replay = capture(self._plain, self._sums.device)
            with self._rehearsal():
                accumulate(micro_batches, self._replay)
                _require_same_values(self._forward_results(), forward)
            _require_same_gradients(self._gradients(), gradients)
        except _Mismatch as mismatch:
            return f"it differs from the plain path in {mismatch}"
        except Exception as error:  # If it is not the graph's fault, the plain step meets it again, and raises it.
            first_line = str(error).partition("\n")[0].rstrip(".")
            return f"trying it failed with {type(error).__name__}: {first_line}"
        return None

    @contextlib.contextmanager
    def _rehearsal(self) -> Iterator[None]:
        """The context for passes that must not count."""
        try:
            with state_restored(self._decoder), self._weights.accumulating_alone():
                yield
        finally:
            self._weights.drop_uncollected()

    def _forward_results(self) -> dict[str, Tensor]:
        buffers = {f"the buffer {plain_name(name)}": buffer for name, buffer in self._decoder.named_buffers()}
        return {"the loss or a layer's metric": self._sums, **buffers}

    def _gradients(self) -> dict[str, Tensor]:
        by_weight = self._weights.gradients()
        named = self._decoder.named_parameters()
        return {plain_name(name): by_weight[weight] for name, weight in named if weight in by_weight}

    def _give_up(self, problems: Sequence[str | None]) -> None:
        self._has_failed = True
        self._replay = None
        self._weights.has_fixed_buffers = False
        torch.cuda.empty_cache()  # The graph's memory.
        if dist.get_rank() == 0:
            rank = next(rank for rank, problem in enumerate(problems) if problem)
            log.warning("The run goes on without a CUDA graph: on rank %d, %s.", rank, problems[rank])


def _cloned(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.clone() for name, tensor in tensors.items()}


def _require_same_values(found: dict[str, Tensor], expected: dict[str, Tensor]) -> None:
    for name, tensor in expected.items():
        if not torch.allclose(found[name], tensor, rtol=FORWARD_TOLERANCE):
            raise _Mismatch(name)


def _require_same_gradients(found: dict[str, Tensor], expected: dict[str, Tensor]) -> None:
    norms = {name: gradient.norm().item() for name, gradient in expected.items()}
    negligible = NEGLIGIBLE_GRADIENT * max(norms.values())
    for name, gradient in expected.items():
        error = torch.dist(found[name], gradient).item()
        if not error <= GRADIENT_TOLERANCE * max(norms[name], negligible):  # NaN fails too.
            raise _Mismatch(f"the gradient of {name}")
