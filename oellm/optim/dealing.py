"""Dealing whole tensors out among the ranks that hold them, so that each is worked on once and in one piece.

A tensor's owner receives its shards from the ranks of its own replica. The result goes back to those ranks, and each
passes its shard on to the other replicas. Nothing here makes the host wait for a GPU.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor

from oellm.optim.settings import ROUND_VALUES
from oellm.parallel.replicas import Region, Replicas
from oellm.parallel.shards import local

_ByPosition = Mapping[int, Sequence[Tensor]]


@dataclass(eq=False)
class Piece:
    """What one rank works on: a whole parameter, or some experts of a stack."""

    name: str
    parameter: Tensor
    size: tuple[int, ...]
    regions: Mapping[int, Region]  # What each position in a replica holds of it. One that holds nothing is absent.
    own_experts: slice | None = None  # Where it lies in this rank's shard of a stack.
    owner_replica: int = 0
    owner_position: int = 0
    senders: frozenset[int] = field(default_factory=frozenset)  # The positions from which its owner puts it together.

    def part_of(self, tensor: Tensor) -> Tensor:
        """This rank's part of the piece, in a tensor that is sharded like the parameter."""
        if self.own_experts is None:
            return local(tensor)
        return local(tensor)[self.own_experts]

    def gradient_part(self) -> Tensor:
        assert self.parameter.grad is not None
        return self.part_of(self.parameter.grad)

    def size_at(self, position: int) -> tuple[int, ...]:
        return tuple(span.stop - span.start for span in self.regions[position])


def as_one_piece(name: str, parameter: Tensor, replicas: Replicas) -> Piece:
    return Piece(name, parameter, tuple(parameter.shape), replicas.regions(parameter))


def by_expert(name: str, stack: Tensor, replicas: Replicas) -> list[Piece]:
    """One piece for each matrix of a stack."""
    return _cut(name, stack, range(len(stack) + 1), replicas)


def by_shard(name: str, stack: Tensor, replicas: Replicas) -> list[Piece]:
    """A stack of matrices in as few pieces as keep each expert on the ranks that hold it."""
    starts = {region[0].start for region in replicas.regions(stack).values()}
    return _cut(name, stack, [*sorted(starts), len(stack)], replicas)


def _cut(name: str, stack: Tensor, bounds: Sequence[int], replicas: Replicas) -> list[Piece]:
    """No piece may cross the border between two shards."""
    pieces = []
    shards = replicas.regions(stack)
    for first, end in itertools.pairwise(bounds):
        regions = {}
        own_experts = slice(0, 0)
        for position, (experts, *others) in shards.items():
            if experts.start <= first < experts.stop:
                regions[position] = (slice(0, end - first), *others)
                if position == replicas.position:
                    own_experts = slice(first - experts.start, end - experts.start)
        pieces.append(Piece(f"{name}[{first}]", stack, (end - first, *stack.shape[1:]), regions, own_experts))
    return pieces


def deal(pieces: Sequence[Piece], replicas: Replicas) -> list[Round]:
    """Give each piece to the rank that has least so far, among those that hold a part of it.

    Experts go first, since few ranks can take each. The rest follow from the largest down. A rank's first
    `ROUND_VALUES` values travel in the first round, its next ones in the second, and so on.
    """
    loads: dict[tuple[int, int], int] = defaultdict(int)
    rounds = defaultdict(list)
    for piece in sorted(pieces, key=lambda piece: (piece.own_experts is None, -math.prod(piece.size))):
        holders = itertools.product(range(replicas.count), piece.regions)
        owner = min(holders, key=loads.__getitem__)
        _give(piece, *owner)
        rounds[loads[owner] // ROUND_VALUES].append(piece)
        loads[owner] += math.prod(piece.size)
    return [Round(members, replicas) for members in rounds.values()]


def deal_to_first_rank(pieces: Sequence[Piece], replicas: Replicas) -> list[Round]:
    for piece in pieces:
        _give(piece, replica=0, position=0)
    return [Round(pieces, replicas)]


def _give(piece: Piece, replica: int, position: int) -> None:
    piece.owner_replica = replica
    piece.owner_position = position
    senders = {}  # Tensor parallelism keeps copies of some regions. One is enough, and the owner's is the nearest.
    for holder, region in piece.regions.items():
        corner = tuple(span.start for span in region)
        if corner not in senders or holder == position:
            senders[corner] = holder
    piece.senders = frozenset(senders.values())


class Round:
    """Pieces that travel together. All ranks of a pipeline stage call its methods together, for the same pieces."""

    def __init__(self, pieces: Sequence[Piece], replicas: Replicas) -> None:
        self.pieces = pieces
        self._replicas = replicas

    def with_gradients(self) -> Round:
        return Round([piece for piece in self.pieces if piece.parameter.grad is not None], self._replicas)

    def is_in_this_replica(self, piece: Piece) -> bool:
        return piece.owner_replica == self._replicas.index

    def gather(self, parts: Mapping[Piece, Tensor]) -> dict[Piece, Tensor]:
        """The whole of each piece that this rank owns. It is the part itself where this rank holds all of it.

        `parts` needs this rank's part of each piece that is owned in its replica.
        """
        position = self._replicas.position
        wholes = {}
        outgoing = defaultdict(list)
        incoming = defaultdict(list)
        travelling = []
        for piece in filter(self.is_in_this_replica, self.pieces):
            is_owner = piece.owner_position == position
            if piece.senders == {piece.owner_position}:
                if is_owner:
                    wholes[piece] = parts[piece]
                continue
            travelling.append(parts[piece])
            if position in piece.senders:
                outgoing[piece.owner_position].append(parts[piece])
            if is_owner:
                wholes[piece] = torch.empty(piece.size, dtype=parts[piece].dtype, device=parts[piece].device)
                for sender in piece.senders:
                    incoming[sender].append(wholes[piece][piece.regions[sender]])
        if travelling:
            self._exchange(outgoing, incoming, travelling[0].dtype)
        return wholes

    def scatter(self, wholes: Mapping[Piece, Tensor], dtype: torch.dtype) -> Iterator[tuple[Piece, Tensor]]:
        """From the results of the pieces that this rank owns to its part of every piece that it holds some of."""
        replicas = self._replicas
        own_parts = self._scatter_in_replica(wholes, dtype)
        if replicas.count == 1:
            yield from own_parts.items()
            return
        by_replica = defaultdict(list)
        for piece in self.pieces:
            if replicas.position in piece.regions:
                by_replica[piece.owner_replica].append(piece)
        for replica, pieces in by_replica.items():
            flat, parts = self._flat([piece.size_at(replicas.position) for piece in pieces], dtype)
            if replica == replicas.index:
                _copy(parts, [own_parts[piece] for piece in pieces])
            dist.broadcast(flat, group=replicas.across, group_src=replica)
            yield from zip(pieces, parts)

    def _scatter_in_replica(self, wholes: Mapping[Piece, Tensor], dtype: torch.dtype) -> dict[Piece, Tensor]:
        position = self._replicas.position
        parts = {}
        outgoing = defaultdict(list)
        incoming = defaultdict(list)
        any_travels = False
        for piece in filter(self.is_in_this_replica, self.pieces):
            is_owner = piece.owner_position == position
            if piece.regions.keys() == {piece.owner_position}:
                if is_owner:
                    parts[piece] = wholes[piece]
                continue
            any_travels = True
            if is_owner:
                for holder, region in piece.regions.items():
                    outgoing[holder].append(wholes[piece][region])
            if position in piece.regions:
                parts[piece] = torch.empty(piece.size_at(position), dtype=dtype, device=self._device)
                incoming[piece.owner_position].append(parts[piece])
        if any_travels:
            self._exchange(outgoing, incoming, dtype)
        return parts

    def _exchange(self, outgoing: _ByPosition, incoming: _ByPosition, dtype: torch.dtype) -> None:
        """One collective inside the replica, which sends the outgoing tensors and fills the incoming ones."""
        positions = range(self._replicas.ranks_each)
        sources = [tensor for position in positions for tensor in outgoing.get(position, ())]
        targets = [tensor for position in positions for tensor in incoming.get(position, ())]
        sent, places = self._flat([tensor.shape for tensor in sources], dtype)
        received, arrivals = self._flat([tensor.shape for tensor in targets], dtype)
        _copy(places, sources)
        dist.all_to_all_single(
            received,
            sent,
            output_split_sizes=[sum(map(torch.numel, incoming.get(position, ()))) for position in positions],
            input_split_sizes=[sum(map(torch.numel, outgoing.get(position, ()))) for position in positions],
            group=self._replicas.inside,
        )
        _copy(targets, arrivals)

    def _flat(self, sizes: Sequence[Sequence[int]], dtype: torch.dtype) -> tuple[Tensor, list[Tensor]]:
        """A buffer, and views of these sizes that fill it."""
        counts = [math.prod(size) for size in sizes]
        flat = torch.empty(sum(counts), dtype=dtype, device=self._device)
        return flat, [room.view(size) for room, size in zip(flat.split(counts), sizes)]

    @property
    def _device(self) -> torch.device:
        return self.pieces[0].parameter.device


def _copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)
