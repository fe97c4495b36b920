"""A stored model on one device, outside any run."""

from __future__ import annotations

import numpy as np
import torch

from oellm.evaluation.scorer import Scorer
from oellm.loss.fused import FusedLoss
from oellm.loss.scores import stack_scores
from oellm.models.decoder import Decoder
from oellm.parallel.recurrent_kernels import choose_kernels
from oellm.run.device import usable_gpus
from oellm.weights.read import Weights, load_model
from oellm.weights.stored import StoredModel

BATCH_TOKENS = {"cpu": 2048, "cuda": 16384}
# The tokens whose logits are in memory at a time.
_CHUNK_TOKENS = {"cpu": 512, "cuda": 4096}


def choose_device(name: str) -> torch.device:
    """`name` is auto, cpu or cuda. The rule is that of training."""
    return torch.device("cuda" if usable_gpus(name, setting="--device") else "cpu")


def default_dtype(device: torch.device) -> str:
    return "bfloat16" if device.type == "cuda" else "float32"


def open_model(stored: StoredModel, length: int, device: torch.device, dtype: str) -> Decoder:
    """Load a model for sequences of up to `length` tokens."""
    model = load_model(Weights.verified(stored), length, device, getattr(torch, dtype))
    model.output.loss_function = FusedLoss(_CHUNK_TOKENS[device.type])
    return model


def scorer_of(model: Decoder) -> Scorer:
    device = model.rope.device
    choose_kernels(model, device, model.tok_embeddings.weight.dtype)

    def ids(array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(device, torch.int64)

    @torch.inference_mode()
    def forward(inputs: np.ndarray, labels: np.ndarray, positions: np.ndarray | None) -> np.ndarray:
        output = model(ids(inputs), ids(labels), None if positions is None else ids(positions))
        return stack_scores(output.by_token).cpu().numpy()

    return Scorer(forward)
