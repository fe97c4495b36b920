"""Unmodified TorchTitan as the benchmark's baseline: its Qwen3, its parallelism, its loss and its step.

torchrun starts it with a folder that holds `stock.json` and `batches.bin`, then TorchTitan's own flags.
"""

from __future__ import annotations

import json
import os
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import oellm.parallel.titan  # noqa: F401  Without it, TorchTitan cannot be imported where Triton is missing.

# isort: split
from torchtitan.config import ConfigManager
from torchtitan.models import qwen3
from torchtitan.protocols.train_spec import register_train_spec
from torchtitan.tools.logging import init_logger
from torchtitan.train import Trainer

from oellm.models.decoder import Decoder
from oellm.models.initial_weights import initial_rules
from oellm.models.shape import Shape
from oellm.parallel.shards import fill_shards
from oellm.parallel.titan import cpu
from oellm.processes import end_with_parent
from oellm.run.folder import RunFolder

_SHAPE = ("vocab_size", "dim", "n_layers", "n_heads", "n_kv_heads", "head_dim", "hidden_dim", "norm_eps", "rope_theta")


class _Tied(qwen3.Qwen3Model):
    def init_weights(self, buffer_device: torch.device | None = None) -> None:
        self.output.weight = self.tok_embeddings.weight  # On one rank, `to_empty` has untied them.
        super().init_weights(buffer_device)


class _Lines:
    """TorchTitan's logger, writing the lines of our `metrics.jsonl`.

    Its times leave out `setup_seconds`, which went into giving it our initial weights.
    """

    def __init__(self, run: RunFolder, setup_seconds: float) -> None:
        self._run = run
        self._setup_seconds = setup_seconds

    def log(self, metrics: dict[str, Any], step: int) -> None:
        line = {"step": step, "loss": metrics["loss_metrics/global_avg_loss"], "grad_norm": metrics["grad_norm"]}
        line |= {"tokens": metrics["n_tokens_seen"], "memory_gib": metrics["memory/max_reserved(GiB)"]}
        self._run.append_metrics([{**line, "time": time.time() - self._setup_seconds}])

    def close(self) -> None:
        """No file stays open."""


def _batches(file: Path, training: Any) -> Iterator[tuple[dict[str, Tensor], Tensor]]:
    """The file is (2, sequences, length): inputs and labels."""
    inputs, labels = torch.from_numpy(np.fromfile(file, np.int32)).long().view(2, -1, training.seq_len)
    size = training.local_batch_size
    return (({"input": given}, wanted) for given, wanted in zip(inputs.split(size), labels.split(size)))


def _give_our_weights(model: torch.nn.Module, shape: Shape, seed: int) -> None:
    """With the same weights and batches, the two sides must have the same losses."""
    with torch.device("meta"):
        rules = initial_rules(Decoder(shape, 1), shape)
    fill_shards(model, rules, seed)


def main(folder: Path, flags: list[str]) -> None:
    end_with_parent(os.getppid())  # A time limit ends only torchrun.
    case = json.loads((folder / "stock.json").read_text())
    shape = Shape(**case["shape"])
    init_logger()
    if case["device"] == "cpu":
        cpu.use_cpu()
    sizes = {name: getattr(shape, name) for name in _SHAPE}
    spec = replace(
        qwen3.get_train_spec(),
        model_cls=_Tied,
        model_args={"measured": qwen3.Qwen3ModelArgs(**sizes, enable_weight_tying=True)},
        build_dataloader_fn=lambda job_config, **_: _batches(folder / "batches.bin", job_config.training),
        build_tokenizer_fn=None,
        state_dict_adapter=None,
    )
    register_train_spec("stock", spec)
    trainer = Trainer(ConfigManager().parse_args(["--model.name=stock", "--model.flavor=measured", *flags]))
    began = time.time()
    _give_our_weights(trainer.model_parts[0], shape, case["seed"])
    run = RunFolder(trainer.job_config.job.dump_folder)
    run.path.mkdir(parents=True, exist_ok=True)
    trainer.metrics_processor.logger = _Lines(run, time.time() - began)
    trainer.train()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
