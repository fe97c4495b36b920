"""More ranks than GPUs, with which `gpu-check` tries every parallelism on one card. It is far too slow for training."""

from __future__ import annotations

import os

from oellm.run.device import SHARED_GPUS_VARIABLE


def take_shared_gpu() -> None:
    """If the ranks share GPUs, give this one its GPU. Call it before torch starts CUDA."""
    gpus = os.environ.get(SHARED_GPUS_VARIABLE)
    if not gpus:
        return
    os.environ["LOCAL_RANK"] = str(int(os.environ["LOCAL_RANK"]) % int(gpus))
    # NCCL refuses two ranks of one host on one GPU. Ranks with different ids are different hosts to it.
    os.environ["NCCL_HOSTID"] = f"oellm-rank-{os.environ['RANK']}"
    os.environ["NCCL_NET"] = "Socket"
    os.environ["NCCL_NVLS_ENABLE"] = "0"
    os.environ["NCCL_MNNVL_ENABLE"] = "0"
