"""Finding a layer through which a token sees what it must not: change other tokens, and watch its results.

Gradients would not do, since a leak may be detached or pass through a choice.
"""

from __future__ import annotations

import enum
from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from oellm.plugin_loading.probing.probe import Fault, Moment, Probe, Sequences

BATCH = 2
# Shares of a result's largest value that count as rounding. A sound layer may end a document by taking the difference
# of two sums over the sequence, which rounds more.
_ROUNDING = 1e-4
_ROUNDING_ACROSS_DOCUMENTS = 2e-3
_ROUNDING_IN_16_BITS = 3e-2


class Leak(Fault):
    pass


class NotRepeatable(Exception):
    """The module of this name gives two results for the same input, so a difference proves nothing."""


class Source(enum.Enum):
    """Tokens that must not be seen, by the sentence for a layer that sees them."""

    FUTURE = "sees the future: its result for a token changes with later tokens"
    DOCUMENT = "looks across documents: its result changes with the document before. Use context.positions"
    SEQUENCE = "looks across the batch: its result for a sequence changes with the other sequences"


@dataclass(frozen=True)
class Span:
    """Tokens of one sequence that start a document. Their results must depend on no other token."""

    sequence: int
    start: int
    end: int

    def mask(self, source: Source, sequences: Sequences) -> Tensor:
        """True for the tokens that are this kind of source for the span."""
        tokens = sequences.tokens
        is_of_source = torch.zeros_like(tokens, dtype=torch.bool)
        if source is Source.FUTURE:
            is_of_source[self.sequence, self.end :] = True
        elif source is Source.DOCUMENT:
            is_of_source[self.sequence, : max(self.start - sequences.has_eos, 0)] = True
        else:
            is_of_source[torch.arange(len(tokens)) != self.sequence] = True
        return is_of_source


def random_sequences(length: int, vocab_size: int, eos_id: int | None, has_documents: bool, seed: int = 0) -> Sequences:
    """With documents, each sequence has two."""
    tokens = torch.randint(vocab_size, (BATCH, length + 1), generator=torch.Generator().manual_seed(seed))
    if not has_documents:
        return Sequences(tokens)
    boundary = _boundary(length)
    if eos_id is not None:
        tokens[:, boundary - 1] = eos_id
    positions = torch.cat([torch.arange(boundary), torch.arange(length - boundary)])
    return Sequences(tokens, positions.repeat(BATCH, 1), has_eos=eos_id is not None)


def _boundary(length: int) -> int:
    return length // 3 | 1  # Odd, so that it lies inside any chunk that a layer works in.


def spans_of(sequences: Sequences) -> list[Span]:
    """They end at odd and even places, and inside any chunk. The first shows most leaks by itself."""
    length = sequences.tokens.shape[1] - 1
    spans = [Span(0, 0, length // 2 | 1), Span(1, 0, max(length - 2, 1))]
    if sequences.positions is not None and _boundary(length) < length - 1:
        spans.insert(1, Span(1, _boundary(length), length - 1))
    return spans


@torch.no_grad()
def require_no_leak(probe: Probe, sequences: Sequences, moment: Moment, spans: Iterable[Span]) -> None:
    expected: dict[str, list[Tensor]] = defaultdict(list)

    def record(name: str, result: Tensor) -> Tensor:
        expected[name].append(probe.require_finite(name, result).clone())
        return result

    output = probe.run(sequences, moment, record)
    assert output.by_token is not None
    record("output", output.by_token["loss"])

    def first_to_differ(span: Span, sources: Iterable[Source]) -> str | None:
        """Change the tokens of these sources, and name the first module whose result for the span moves."""
        tokens = sequences.tokens
        shifts = 1 + torch.arange(tokens.shape[1]) % 97  # They vary, so that differences between ids change too.
        others = (tokens + shifts) % probe.model.shape.vocab_size
        for source in sources:
            tokens = torch.where(span.mask(source, sequences), others, tokens)
        return _Comparison(probe, expected, span).run(replace(sequences, tokens=tokens), moment)

    for span in spans:
        name = first_to_differ(span, sources=list(Source))
        if not name:
            continue
        if unsteady := first_to_differ(span, sources=()):
            raise NotRepeatable(probe.title(unsteady))
        when = f"in {'training' if moment.is_training else 'evaluation'} at step {moment.step:,}"
        where = f"It showed {when}, in sequences of {sequences.tokens.shape[1] - 1:,} tokens."
        for source in Source:
            if culprit := first_to_differ(span, [source]):
                raise Leak(f"{probe.title(culprit)} {source.value}. {where}")
        raise Leak(f"{probe.title(name)} sees tokens that are not before it in its own document. {where}")


class _Comparison:
    """One forward pass, whose results for a span are compared with those that were recorded."""

    def __init__(self, probe: Probe, expected: dict[str, list[Tensor]], span: Span) -> None:
        self._probe = probe
        self._expected = {name: deque(results) for name, results in expected.items()}
        self._span = span
        self._differing: list[str] = []
        self._size = expected["output"][0].shape  # (batch, length)
        self._rounding = _ROUNDING_ACROSS_DOCUMENTS if span.start else _ROUNDING
        if probe.dtype != torch.float32:
            self._rounding = _ROUNDING_IN_16_BITS

    def run(self, sequences: Sequences, moment: Moment) -> str | None:
        """The name of the first module whose result differs, if any does."""
        output = self._probe.run(sequences, moment, self._compare)
        assert output.by_token is not None
        self._span = replace(self._span, end=self._span.end - 1)  # The last token's label has changed.
        self._compare("output", output.by_token["loss"])
        for name in self._differing:
            is_inside_block = name.count(".") >= 2
            if not is_inside_block or name in self._probe.layers_of_plain_blocks:
                return name
            if name.rpartition(".")[0] in self._differing:  # In a plug-in's block, it counts if the block differs too.
                return name
        return None

    def _compare(self, name: str, result: Tensor) -> Tensor:
        if not self._expected.get(name):
            return result
        whole = self._expected[name].popleft()
        place = (self._span.sequence, slice(self._span.start, self._span.end))
        if whole.shape != result.shape or whole.shape[:2] != self._size or not whole[place].numel():
            return result
        if (result[place] - whole[place]).abs().max() > self._rounding * whole[place].abs().max():
            self._differing.append(name)
            return result
        # Rounding is taken out here. Over many blocks it would grow, or tip a router's choice.
        result = result.clone()
        result[place] = whole[place]
        return result
