"""What evaluation wants to know of each token. Only the targets get logits, a chunk at a time."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.distributed import _functional_collectives as collectives
from torch.distributed.device_mesh import DeviceMesh

from oellm.loss.padding import pad_vocabulary, padded_logits

# The cross-entropy; 1 where the label has the highest logit; and the highest probability. All are 0 without a target.
SCORE_NAMES = ("loss", "is_top", "top_probability")


def stack_scores(by_token: Mapping[str, Tensor] | None) -> Tensor:
    """From `Output.by_token` of a model in evaluation mode to (batch, length, scores)."""
    assert by_token is not None
    return torch.stack([by_token[name] for name in SCORE_NAMES], dim=-1)


@torch.no_grad()
def token_scores(
    hidden: Tensor, weight: Tensor, labels: Tensor, first_id: int, chunk_tokens: int, mesh: DeviceMesh | None
) -> Tensor:
    """From (tokens, dim) and (tokens,) to (tokens, scores). `weight` holds the vocabulary from `first_id` on."""
    vocab_size = len(weight)
    weight = pad_vocabulary(weight)
    scores = hidden.new_zeros(len(hidden), len(SCORE_NAMES), dtype=torch.float32)
    targets = (labels >= 0).nonzero()[:, 0]
    buffer = hidden.new_empty(min(chunk_tokens, len(targets)), len(weight))
    for first in range(0, len(targets), chunk_tokens):
        chunk = targets[first : first + chunk_tokens]
        logits = padded_logits(hidden[chunk], weight, vocab_size, buffer).float()
        own_labels = labels[chunk] - first_id
        columns = own_labels.clamp(0, vocab_size - 1)
        label_logit = torch.where(columns == own_labels, logits.gather(1, columns[:, None])[:, 0], -torch.inf)
        peak = logits.amax(dim=1)

        # Of equal logits the first wins, as in greedy decoding. argmax is slow, so it sees only the tokens in question.
        at_peak = (label_logit == peak).nonzero()[:, 0]
        is_top = torch.zeros_like(peak)
        is_top[at_peak] = (logits[at_peak].argmax(dim=1) == own_labels[at_peak]).float()
        log_total = logits.sub_(peak[:, None]).exp_().sum(dim=1).log() + peak

        if mesh is not None:  # Each rank has seen its own part of the vocabulary.
            own = torch.stack([log_total, label_logit, peak, is_top])
            log_totals, label_logits, peaks, are_top = collectives.all_gather_tensor(own[None], 0, mesh).unbind(1)
            log_total = log_totals.logsumexp(dim=0)
            label_logit = label_logits.amax(dim=0)
            peak = peaks.amax(dim=0)
            is_top = are_top.gather(0, peaks.argmax(dim=0)[None])[0]
        scores[chunk] = torch.stack([log_total - label_logit, is_top, (peak - log_total).exp()], dim=1)
    return scores
