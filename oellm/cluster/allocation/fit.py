"""Whether a partition's GPUs can run a job."""

from __future__ import annotations

from oellm.cluster.sites.profile import Partition
from oellm.config.schema import FLOAT8
from oellm.planning.estimate import GPU_RUNTIME_GIB, GPU_SLACK, MODE, estimate_memory
from oellm.planning.plan import Plan


def check_gpus(plan: Plan, partition: Partition) -> list[str]:
    """For a job that is settled for this partition's GPUs. Too little memory is a warning, being an estimate."""
    if plan.job["model.converters"] and not plan.job[f"{FLOAT8}.emulate"] and "A100" in (partition.gpu or ""):
        raise plan.job.error("model.converters", f"needs float8, which the {partition.gpu} lacks. Remove it.")
    memory, room = estimate_memory(plan), partition.gpu_memory_gib
    if room is None or memory.on_gpu <= room:
        return []
    job, remedies = plan.job, ["more nodes", "tensor, pipeline or expert parallelism"]
    if GPU_SLACK * (memory.tensors - memory.activations) + GPU_RUNTIME_GIB < room:
        remedies = remedies[1:]
        remedies[:0] = ["a lower training.local_batch_size"] if job["training.local_batch_size"] > 1 else []
        remedies[:0] = [f'{MODE} = "full"'] if job[MODE] != "full" else []
    return [
        f"{job.path}: the job will probably not fit on {plan.ranks} GPU(s): each needs about {memory.on_gpu:.0f} GiB, "
        f"and has {room:g}. Try {', or '.join(remedies[:2])}, "
        f"with training.global_batch_size = {job['training.global_batch_size']} so that the batch stays."
    ]
