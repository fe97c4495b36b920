"""How a job's ranks divide the work, and the splits that cannot work. Torch-free."""

from __future__ import annotations

import math
from dataclasses import dataclass

from oellm.config.job import Job
from oellm.models.shape import Shape

SHARD, REPLICATE = (f"parallelism.data_parallel_{word}_degree" for word in ("shard", "replicate"))
TENSOR, PIPELINE, EXPERT = (f"parallelism.{word}_parallel_degree" for word in ("tensor", "pipeline", "expert"))
_STAGES = "parallelism.pipeline_parallel_"


@dataclass(frozen=True)
class Degrees:
    replicas: int
    shards: int
    tensor: int
    pipeline: int
    expert: int  # These ranks are among shards * tensor.

    @property
    def data(self) -> int:
        """Ranks that read different rows."""
        return self.replicas * self.shards

    @property
    def ranks(self) -> int:
        return self.data * self.tensor * self.pipeline


def resolve_degrees(job: Job, ranks: int | None) -> Degrees:
    """Without `ranks`, the fewest that the job allows."""
    shards, replicas, tensor, pipeline, expert = (job[key] for key in (SHARD, REPLICATE, TENSOR, PIPELINE, EXPERT))
    replicas = replicas or 1
    if shards == 0:
        raise job.error(SHARD, "must be -1 or at least 1, not 0.")
    if shards == -1:
        shards = max(1, ranks // (replicas * tensor * pipeline)) if ranks else expert // math.gcd(expert, tensor)
    degrees = Degrees(replicas, shards, tensor, pipeline, expert)
    if ranks and degrees.ranks != ranks:
        first, *others = [key for key in (REPLICATE, TENSOR, PIPELINE) if (job[key] or 1) > 1] + [SHARD]
        raise job.error(
            first,
            f"= {job[first]}{''.join(f' with {key} = {job[key]}' for key in others)} does not make {ranks} rank(s). "
            "The degrees' product must be the number of ranks; a shard degree of -1 takes all that are left.",
        )
    if shards * tensor % expert:
        raise job.error(
            EXPERT,
            f"= {expert} must divide the shard degree times the tensor degree, "
            f"which is {shards * tensor} on {degrees.ranks} rank(s).",
        )
    return degrees


def check_split(job: Job, shape: Shape, degrees: Degrees) -> None:
    if degrees.expert > 1 and not shape.moe_enabled:
        raise job.error(EXPERT, f"= {degrees.expert} needs a mixture of experts. Remove it, or take an MoE flavor.")
    _require_multiples(job, EXPERT, {"model.moe_num_experts": shape.moe_num_experts})
    split = {"model.n_kv_heads": shape.n_kv_heads, "training.seq_len": job["training.seq_len"]}
    if not shape.moe_enabled:
        split["model.hidden_dim"] = shape.hidden_dim
    elif degrees.expert == 1:
        split["model.moe_inter_dim"] = shape.moe_inter_dim
    if shape.attn_gate_type == "elementwise_lowrank":
        split["model.attn_gate_lowrank_dim"] = shape.attn_gate_lowrank_dim
    _require_multiples(job, TENSOR, split)
    if degrees.pipeline > 1:
        _check_pipeline(job, shape)
        job.warn_if_changed("parallelism.reduce_once_per_step", "in a pipeline, which has its own schedule")
    else:
        for name in job.values:
            if name.startswith(_STAGES):
                job.warn_if_changed(name, f"while {PIPELINE} is 1")


def _require_multiples(job: Job, key: str, sizes: dict[str, int]) -> None:
    for name, size in sizes.items():
        if size % job[key]:
            raise job.error(key, f"= {job[key]} must divide {name} = {size}.")


def stages_per_rank(job: Job) -> int:
    if job[PIPELINE] > 1 and (layers := job[f"{_STAGES}layers_per_stage"]):
        return math.ceil(math.ceil((job["model.n_layers"] + sum(_end_weights(job))) / layers) / job[PIPELINE])
    return 2 if job[PIPELINE] > 1 and job[f"{_STAGES}schedule"] == "Interleaved1F1B" else 1


def _end_weights(job: Job) -> tuple[int, int]:
    return job[f"{_STAGES}first_stage_less_layers"], job[f"{_STAGES}last_stage_less_layers"]


def _check_pipeline(job: Job, shape: Shape) -> None:
    ranks, schedule, rows = job[PIPELINE], job[f"{_STAGES}schedule"], job["training.local_batch_size"]
    if shape.enable_weight_tying:
        raise job.error(
            PIPELINE,
            f"= {ranks} would put the tied embedding and head on different ranks. "
            "Set model.enable_weight_tying = false, or use another parallelism.",
        )
    _require_multiples(job, f"{_STAGES}microbatch_size", {"training.local_batch_size": rows})
    depth, stages = shape.n_layers + sum(_end_weights(job)), ranks * stages_per_rank(job)
    layers = job[f"{_STAGES}layers_per_stage"]
    if layers and (math.ceil(depth / layers) != stages or (stages > ranks) != (schedule == "Interleaved1F1B")):
        raise job.error(
            f"{_STAGES}layers_per_stage",
            f"= {layers} cuts {depth} layers (with the embedding and the head) into {math.ceil(depth / layers)} "
            f"stages. Each of {ranks} ranks needs one, or for Interleaved1F1B the same number above one.",
        )
    if depth // stages < max(1, *_end_weights(job)):
        raise job.error(PIPELINE, f"= {ranks} makes {stages} stages, too many for {shape.n_layers} layers.")
    parts = rows // job[f"{_STAGES}microbatch_size"]
    rounds = max(1, parts // ranks)
    if (schedule == "1F1B" and parts < stages) or (schedule == "Interleaved1F1B" and parts % rounds):
        raise job.error(
            "training.local_batch_size",
            f"= {rows} makes {parts} pipeline micro-batch(es). For {schedule}, make that a multiple of {ranks}.",
        )
