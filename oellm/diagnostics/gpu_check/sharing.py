"""Whether NCCL lets two ranks share a GPU. It is tried without any of oellm's training code, so that a fault of that
code is never taken for a refusal. torchrun starts this module as each rank.
"""

from __future__ import annotations

import os
import socket
import subprocess
import sys

from oellm.diagnostics.trial import TORCHRUN
from oellm.processes import end_with_parent, shut_out_working_folder
from oellm.run.device import SHARED_GPUS_VARIABLE
from oellm.run.shared_gpus import take_shared_gpu

PATIENCE_SECONDS = 90


def obstacle_to_sharing(device: str, seconds: float | None) -> str | None:
    """Why ranks cannot share a device, or None if they can. It raises TimeoutExpired once `seconds` have passed."""
    shut_out_working_folder()
    loopback = socket.if_indextoname(1)
    variables = {SHARED_GPUS_VARIABLE: "1", "NCCL_SOCKET_IFNAME": loopback, "GLOO_SOCKET_IFNAME": loopback}
    command = [*TORCHRUN, "--nproc-per-node=2", "-m", __name__, device]
    patience = min(seconds or PATIENCE_SECONDS, PATIENCE_SECONDS)
    try:
        ended = subprocess.run(
            command, env=os.environ | variables, capture_output=True, text=True, errors="replace", timeout=patience
        )
    except subprocess.TimeoutExpired:
        if patience < PATIENCE_SECONDS:
            raise
        return f"two ranks on one GPU did not finish an all-reduce in {PATIENCE_SECONDS} s"
    if ended.returncode == 0:
        return None
    reason = " ".join((ended.stdout or ended.stderr).split())[-500:]
    return f"NCCL does not let two ranks share a GPU here ({reason})"


def _all_reduce(device: str) -> None:
    import torch
    import torch.distributed as dist

    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group(dist.get_default_backend_for_device(device))
    values = torch.full((1 << 20,), dist.get_rank() + 1.0, device=device)
    dist.all_reduce(values)
    if not (values == 3).all():
        raise RuntimeError("the sum of an all-reduce is wrong")
    dist.destroy_process_group()


if __name__ == "__main__":
    end_with_parent(os.getppid())
    take_shared_gpu()
    try:
        _all_reduce(sys.argv[1])
    except RuntimeError as error:
        print(error, flush=True)
        os._exit(1)
