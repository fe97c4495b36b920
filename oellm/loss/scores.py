"""What evaluation wants to know of each token. Only positions with a label get logits, a chunk at a time."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.distributed import _functional_collectives as collectives
from torch.distributed.device_mesh import DeviceMesh

# The cross-entropy; 1 where the label has the highest logit; the highest probability. All 0 without a label.
SCORES = 3


@torch.no_grad()
def token_scores(
    hidden: Tensor, weight: Tensor, labels: Tensor, first_id: int, chunk_tokens: int, mesh: DeviceMesh | None
) -> Tensor:
    """From (tokens, dim) and (tokens,) to (tokens, SCORES). `weight` holds the vocabulary from `first_id` on."""
    scores = hidden.new_zeros(len(hidden), SCORES, dtype=torch.float32)
    labelled = (labels >= 0).nonzero()[:, 0]
    buffer = hidden.new_empty(min(chunk_tokens, len(labelled)), len(weight))
    for rows in labelled.split(chunk_tokens) if len(labelled) else ():
        logits, columns = torch.mm(hidden[rows], weight.T, out=buffer[: len(rows)]).float(), labels[rows] - first_id
        held = columns.clamp(0, len(weight) - 1)
        chosen = torch.where(held == columns, logits.gather(1, held[:, None])[:, 0], -torch.inf)
        peak = logits.amax(dim=1)
        # Of equal logits the first wins, as in greedy decoding. The slow argmax sees only the rows in question.
        at_peak = (chosen == peak).nonzero()[:, 0]
        is_top = torch.zeros_like(peak)
        is_top[at_peak] = (logits[at_peak].argmax(dim=1) == columns[at_peak]).float()
        log_total = logits.sub_(peak[:, None]).exp_().sum(dim=1).log() + peak
        if mesh is not None:
            parts = collectives.all_gather_tensor(torch.stack([log_total, chosen, peak, is_top])[None], 0, mesh)
            log_total, chosen, peak = parts[:, 0].logsumexp(dim=0), parts[:, 1].amax(dim=0), parts[:, 2].amax(dim=0)
            is_top = parts[:, 3].gather(0, parts[:, 2].argmax(dim=0)[None])[0]
        scores[rows] = torch.stack([log_total - chosen, is_top, (peak - log_total).exp()], dim=1)
    return scores
