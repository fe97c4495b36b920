"""What a job will need, by counting: memory on the fullest rank, and GPU hours. Torch-free."""

from __future__ import annotations

import math
from dataclasses import dataclass

from oellm.models.shape import Sizes, count, is_expert
from oellm.optim.groups import suits_muon
from oellm.planning.degrees import stages_per_rank
from oellm.planning.plan import Plan

MODE, OPTION = "activation_checkpoint.mode", "activation_checkpoint.selective_ac_option"
RESHARD, REDUCE_ONCE = "parallelism.fsdp_reshard_after_forward", "parallelism.reduce_once_per_step"
GIB = 1 << 30
# They allow for the allocator's gaps, and for CUDA's and NCCL's own memory.
GPU_SLACK, GPU_RUNTIME_GIB = 1.1, 2.0
# The share of a card's peak that a job is assumed to reach.
DENSE_UTILISATION, MOE_UTILISATION = 0.4, 0.2


@dataclass(frozen=True)
class Memory:
    """In GiB, at the moment of a step when their sum is largest."""

    state: float  # This rank's shard of the weights, the moments and the gradients.
    gathered: float  # Whole weights and gradients, around the layers that are at work.
    activations: float
    loss: float

    @property
    def tensors(self) -> float:
        return self.state + self.gathered + self.activations + self.loss

    @property
    def on_gpu(self) -> float:
        return GPU_SLACK * self.tensors + GPU_RUNTIME_GIB


def estimate_memory(plan: Plan) -> Memory:
    """For a job whose device is settled. A plug-in's parameters count, and its activations do not.

    A key that is still open counts at its thrifty value.
    """
    job, shape, degrees = plan.job, plan.shape, plan.degrees
    width = 2 if job["training.mixed_precision_param"] == "bfloat16" else 4
    layers = math.ceil(shape.n_layers / degrees.pipeline)
    blocks = {name: size for name, size in plan.weights.items() if name.startswith("layers.")}
    table = shape.vocab_size * shape.dim / degrees.tensor
    tables = 1 if shape.enable_weight_tying or degrees.pipeline > 1 else 2

    def shard(weights: Sizes) -> float:
        return count(weights) * layers / shape.n_layers / (degrees.tensor * degrees.shards)

    own = shard(blocks) + tables * table / degrees.shards
    muon = {name: size for name, size in blocks.items() if job["optimizer.name"] == "Muon" and suits_muon(name, size)}
    resting, gradients = 12 * own - 4 * shard(muon), 4 * own
    accumulates = job["training.global_batch_size"] > job["training.local_batch_size"] * degrees.data

    experts = count({name: size for name, size in blocks.items() if is_expert(name)})
    block = (count(blocks) - experts) / degrees.tensor
    block = (block + experts / (degrees.expert if degrees.expert > 1 else degrees.tensor)) / shape.n_layers
    policy = job[RESHARD]
    stays = policy == "never" or (policy == "default" and degrees.pipeline > 1)
    held = width * (table + (layers if stays else 1) * block)
    if degrees.pipeline > 1:  # Whole gradients are summed over the micro-batches, and reduced once.
        held += 4 * (table + layers * block)
    elif accumulates and job[REDUCE_ONCE]:  # They stand in for this rank's shard until the last micro-batch.
        held += 4 * (tables * table + layers * block) - gradients

    rows, at_once = job["training.local_batch_size"], 1
    if degrees.pipeline > 1:
        parts = rows // job["parallelism.pipeline_parallel_microbatch_size"]
        in_flight = degrees.pipeline * (1.5 if stages_per_rank(job) > 1 else 1)
        is_gpipe = job["parallelism.pipeline_parallel_schedule"] == "GPipe"
        rows, at_once = rows // parts, parts if is_gpipe else min(parts, math.ceil(in_flight))
    tokens = rows * job["training.seq_len"]
    kept, working = (tokens * size / degrees.tensor for size in _block_bytes_per_token(plan, width))
    stream = tokens * shape.dim * width
    activations = at_once * layers * kept + 3 * stream / degrees.tensor

    # The head's gradient is summed in float32, and exists twice more in the type of the arithmetic on its way out.
    logits = min(tokens, job["training.loss_chunk_tokens"]) * shape.vocab_size / degrees.tensor
    logits *= width + (4 if width == 2 and not job["compile.enable"] else 0) + (width if job["compile.enable"] else 0)
    loss = 2 * stream + max(logits + table * (4 + (2 if width == 2 else 0)), table * 2 * width)
    early = resting + (gradients if accumulates else 0)
    moments = (
        (early, held, activations, loss),  # In the head.
        (early, held + (2 * width + 4) * block + 4 * table, activations + working, 0),  # Back in the last block.
        (resting + gradients, held + (width + 4) * max(table, block), 2 * stream, 0),  # At the end of the pass.
    )
    return Memory(*(size / GIB for size in max(moments, key=sum)))


def _block_bytes_per_token(plan: Plan, width: int) -> tuple[float, float]:
    """What an average block keeps for the backward pass, and what more the block that is in it needs."""
    job, shape = plan.job, plan.shape
    queries, keys = shape.n_heads * shape.head_dim, shape.n_kv_heads * shape.head_dim
    is_fused = job["compile.enable"] and "model" in job["compile.components"] and not shape.moe_enabled
    normed = 2 * shape.dim + (queries + keys if shape.qk_norm or shape.qk_norm_type != "None" else 0)
    # Norms keep their input. Uncompiled, they also keep a float32 intermediate, and SwiGLU keeps its SiLU.
    attention = width * (normed + 2 * shape.dim + 2 * queries + 2 * keys) + (8 - width) * normed
    if is_fused:  # Only the block's input and the results of the products and of attention.
        attention = width * (2 * shape.dim + 2 * queries + 2 * keys)
    if shape.attn_gate_type != "none":
        attention += width * (queries + shape.gate_widths[1])
    if shape.moe_enabled:
        inner = shape.moe_inter_dim * (shape.moe_top_k + shape.moe_num_shared_experts)
        mlp = width * 4 * inner + shape.moe_top_k * shape.dim * (width + 4) + 12 * shape.moe_num_experts
    else:
        inner = shape.hidden_dim
        copies = (1 if shape.mlp_activation == "silu" else 2) * (1 if is_fused else 2)
        mlp = width * copies * inner * (shape.mlp_layers - 1)
    whole, mode, option = attention + mlp, job[MODE] or "selective", job[OPTION] or "2"
    gradients, stream = width * (2 * inner + 2 * shape.dim), width * shape.dim
    if mode == "none":
        return whole, gradients
    if mode == "selective" and option == "op":  # Attention's result, and every second product.
        return stream + width * (2 * queries + keys + inner + shape.dim), whole + gradients
    share = 1 if mode == "full" else shape.n_layers // int(option) / shape.n_layers
    return share * stream + (1 - share) * whole, (whole if share else 0) + gradients


def utilisation(plan: Plan) -> float:
    return MOE_UTILISATION if plan.shape.moe_enabled else DENSE_UTILISATION


def estimate_gpu_hours(plan: Plan, peak_tflops: float) -> float:
    """For the steps that are left. `peak_tflops` is the card's dense bf16 figure."""
    tokens = max(0, plan.job["training.steps"] - plan.start.cursor.step) * plan.tokens_per_step
    return tokens * plan.flops_per_token / (utilisation(plan) * peak_tflops * 1e12) / 3600
