"""Read a stored model into tensors under our names, whole or sharded, and no more of it than is asked for."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.metadata import TensorStorageMetadata

from oellm import console
from oellm.errors import UserError
from oellm.models import torch_free
from oellm.models.decoder import Decoder
from oellm.models.description import Sizes
from oellm.models.shape import Shape
from oellm.parallel.shards import local, own_region
from oellm.plugin_loading.model import build_model
from oellm.run.heartbeat import beat
from oellm.weights.dcp_files import DcpFiles
from oellm.weights.hub_tensors import HubTensors
from oellm.weights.hugging_face import is_expert, is_reordered, their_names
from oellm.weights.stored import HUGGING_FACE, TITAN_OELLM, StoredModel, job_of

EMBEDDING, HEAD = "tok_embeddings.weight", "output.weight"
_NOT_WEIGHTS = ("optimizer.", "dataloader.", "lr_scheduler.", "train_state.")
_NOT_LEARNED = ("rope_cache", "freqs_cis", ".tokens_per_expert")


class Weights:
    def __init__(self, stored: StoredModel) -> None:
        self.stored = stored
        self._files = None if stored.kind == HUGGING_FACE else DcpFiles(stored.path)
        self._tensors = None if self._files else HubTensors(stored.path, stored.shape)
        sizes = (
            _checkpoint_sizes(stored.path, self._files.entries)
            if self._files
            else torch_free.describe(stored.shape).sizes
        )
        self._stores_head = HEAD in sizes or bool(self._tensors and "lm_head.weight" in self._tensors.entries)
        self.sizes: Sizes = {HEAD: sizes[EMBEDDING], **sizes} if stored.shape.enable_weight_tying else sizes

    @classmethod
    def verified(cls, stored: StoredModel) -> Weights:
        """With the checksums read, and the shape untied if the two matrices turn out to differ."""
        if stored.saved and (problem := stored.saved.damage(stored.saved.files)):
            raise UserError(f"{stored.path} is damaged: {problem}. Take another step.")
        weights = cls(stored)
        if stored.shape.enable_weight_tying and weights.has_own_head():
            console.warn(f"{stored.path} is declared tied, but its embedding and its head differ. Both are read.")
            return cls(replace(stored, shape=replace(stored.shape, enable_weight_tying=False)))
        return weights

    def has_own_head(self) -> bool:
        """TorchTitan unties a model that it does not shard, whatever the job says."""
        if self.stored.saved or not self._stores_head:
            return False
        return not torch.equal(self.read(EMBEDDING), self.read(HEAD))

    def require(self, needed: Mapping[str, Tensor]) -> None:
        """`needed` is the whole state of a model. No tensor is left over on either side."""
        origin = "its config.toml" if self.stored.kind == TITAN_OELLM else "its settings"
        for name in {**needed, **self.sizes}:
            wanted = list(needed[name].shape) if name in needed else "absent"
            found = list(self.sizes[name]) if name in self.sizes else "absent"
            if wanted != found:
                raise UserError(f"{self.stored.path}: {name} is {found} in the weights, and {wanted} by {origin}.")

    def read(self, name: str, dtype: torch.dtype = torch.float32) -> Tensor:
        self.fill({name: (tensor := torch.empty(self.sizes[name], dtype=dtype))})
        return tensor

    @torch.no_grad()
    def fill(self, targets: Mapping[str, Tensor]) -> None:
        """In place, and without any collective."""
        for name, target in targets.items():
            assert self.sizes[name] == target.shape, name
        if HEAD in targets and not self._stores_head:
            self._fill({EMBEDDING: targets[HEAD]})
            targets = {name: target for name, target in targets.items() if name != HEAD}
        self._fill(targets)

    def _fill(self, targets: Mapping[str, Tensor]) -> None:
        if not self._files:
            for name, target in targets.items():
                self._fill_from_theirs(name, target)
                beat()
            return
        try:
            self._files.load(dict(targets), together=False)
        except CheckpointException as error:
            cause = next(iter(error.failures.values()))[0]
            raise UserError(f"{self.stored.path} is damaged: {cause}. Take another step.") from None

    def _fill_from_theirs(self, name: str, target: Tensor) -> None:
        shape, own, region = self.stored.shape, local(target), own_region(target)
        if not own.numel():
            return
        names = their_names(name, shape)
        if is_expert(name):
            for expert, theirs in zip(own, names[region[0]]):
                expert.copy_(self._mapped(theirs)[region[1:]])
            return
        whole = self._mapped(names[0])
        if is_reordered(name, shape):
            whole = whole.unflatten(0, (-1, 2, shape.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        own.copy_(whole[region])

    def _mapped(self, theirs: str) -> Tensor:
        assert self._tensors
        return self._tensors.mapped(theirs)


def _checkpoint_sizes(path: Path, entries: Mapping[str, object]) -> Sizes:
    if not isinstance(entries.get(EMBEDDING), TensorStorageMetadata):
        raise UserError(f"{path} has no tensor {EMBEDDING}, so it holds none of the models that oellm knows.")
    return {
        name: tuple(entry.size)
        for name, entry in entries.items()
        if isinstance(entry, TensorStorageMetadata) and not name.startswith(_NOT_WEIGHTS)
        if not name.endswith(_NOT_LEARNED)
    }


def empty_model(weights: Weights, length: int) -> Decoder:
    """On the meta device, for rows of up to `length` tokens."""
    stored = weights.stored
    with torch.device("meta"):
        if stored.saved and (plugin := stored.plugin()):
            job = job_of(stored.saved)
            job["training.seq_len"] = length
            model = build_model(job, stored.shape, plugin)
        elif stored.saved:
            model = build_model(job_of(stored.saved).with_values({"training.seq_len": length}), stored.shape, None)
        else:
            model = Decoder(stored.shape, length)
    weights.require(model.state_dict())
    return model.requires_grad_(False).eval()


def fill_initial(stored: StoredModel, shape: Shape, own: Mapping[str, Tensor]) -> None:
    """`own` is this rank's part of a model of `shape`. A routing bias that is not stored stays at zero."""
    weights = Weights(stored)
    if shape.enable_weight_tying and weights.has_own_head():
        raise UserError(
            f"{stored.path} is declared tied, but its embedding and its head differ. "
            "Set model.enable_weight_tying = false."
        )
    empty_model(weights, 1)
    weights.fill({name: part for name, part in own.items() if name in weights.sizes or "expert_bias" not in name})


def load_model(weights: Weights, length: int, device: torch.device, dtype: torch.dtype) -> Decoder:
    """As in training, the parameters take `dtype` and the buffers keep theirs."""
    model = empty_model(weights, length)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    model.to_empty(device=device).prepare_for_weights()
    is_tied = model.shape.enable_weight_tying
    weights.fill({name: tensor for name, tensor in model.state_dict().items() if name != HEAD or not is_tied})
    return model
