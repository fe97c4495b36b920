"""Keys change what a job does. test_keys_are_read.py shows that none is left out."""

import os
import shutil

import pytest
import torch

from oellm.config.schema import FLOAT8
from oellm.data.loading.loader import Loader
from oellm.errors import UserError
from oellm.evaluation.validation_set import ValidationSequences
from oellm.optim.groups import group_of
from oellm.optim.settings import OptimizerSettings
from oellm.plugin_loading.model import build_model
from tests.support.jobs import losses
from tests.support.ranks import on_ranks, plan_for, train
from tests.training.cases import GPT_PLUS, MOE

# Each table has other values for its keys, under the settings that they need in order to count.
FIRST_LOSS = [
    (
        {},
        {
            "model.name": "gpt_plus",
            "model.flavor": "0.6B",
            "model.vocab_size": 300,
            "model.dim": 16,
            "model.n_layers": 1,
            "model.n_heads": 2,
            "model.n_kv_heads": 1,
            "model.head_dim": 4,
            "model.hidden_dim": 32,
            "model.enable_weight_tying": True,
            "model.rope_theta": 10.0,
            "model.norm_eps": 0.1,
            "model.depth_init": False,
            "model.init_scheme": "torchtitan",
            "model.attn_mask_type": "block_causal",
            "model.qk_norm": False,
            "model.attention_bias": True,
            "model.qkv_bias": True,
            "model.rope_layers": [1, 0],
            "model.partial_rotary_factor": 0.5,
            "model.norm_position": "both",
            "model.qk_norm_span": "all_heads",
            "model.mlp_bias": True,
            "model.hidden_act": "relu",
            "model.moe_enabled": True,
            "data.packing": "best_fit",
            "data.seed": 1,
            "data.min_doc_len": 50,
            "data.mask_eot_loss": True,
            "training.seq_len": 16,
            "training.global_batch_size": 4,
        },
    ),
    (
        MOE,
        {
            "model.moe_num_experts": 4,
            "model.moe_inter_dim": 8,
            "model.moe_top_k": 3,
            "model.moe_num_shared_experts": 1,
            "model.moe_score_func": "sigmoid",
            "model.moe_score_before_experts": True,
            "model.moe_route_norm": False,
            "model.moe_route_scale": 2.0,
            "model.moe_aux_loss_coeff": 0,
        },
    ),
    (
        {**GPT_PLUS, "model.rope_original_max_position_embeddings": 400},
        {
            "model.qk_norm_type": "RMSNorm",
            "model.mlp_layers": 4,
            "model.mlp_activation": "silu",
            "model.attn_gate_type": "scalar",
            "model.attn_gate_input": "x",
            "model.attn_gate_activation": "tanh_sq",
            "model.attn_gate_lowrank_dim": 2,
            "model.attn_gate_bias": False,
            "model.rope_scaling_factor": 2.0,
            "model.rope_low_freq_factor": 2.0,
            "model.rope_high_freq_factor": 3.0,
            "model.rope_original_max_position_embeddings": 64,
        },
    ),
    (
        {"model.layer_types": ["sliding_attention"], "model.sliding_window": 5},
        {
            "model.layer_types": ["sliding_attention", "full_attention"],
            "model.sliding_window": 4,
            "model.sliding_rope_theta": 10.0,
        },
    ),
    (
        {"model.layer_types": ["linear_attention"], "model.linear_num_key_heads": 2, "model.linear_num_value_heads": 2},
        {
            "model.linear_num_key_heads": 1,
            "model.linear_num_value_heads": 4,
            "model.linear_key_head_dim": 4,
            "model.linear_value_head_dim": 4,
            "model.linear_conv_kernel_dim": 2,
        },
    ),
    (
        {
            "model.rope_scaling_type": "yarn",
            "model.rope_scaling_factor": 4,
            "model.rope_original_max_position_embeddings": 400,
        },
        {
            "model.rope_scaling_type": "linear",
            "model.rope_beta_slow": 20.0,
            "model.rope_beta_fast": 2.0,
            "model.rope_truncate": False,
            "model.rope_attention_factor": 2.0,
        },
    ),
]
DECAYS = {"lr_scheduler.main_decay_type": "linear", "lr_scheduler.warm_direction": "down"}
RATES = [
    (
        {},
        {"training.steps": 5, "optimizer.lr": 1.0, "lr_scheduler.warm_ratio": 0.5, "lr_scheduler.cooldown_ratio": 0.5},
    ),
    (
        {**DECAYS, "training.steps": 20, "lr_scheduler.warm_steps": 5, "lr_scheduler.cooldown_steps": 5},
        {
            "lr_scheduler.warm_steps": 4,
            "lr_scheduler.warm_direction": "up",
            "lr_scheduler.warm_type": "sqrt",
            "lr_scheduler.warm_start_ratio": 3,
            "lr_scheduler.main_decay_type": "exp",
            "lr_scheduler.main_decay_ratio": 0.5,
            "lr_scheduler.cooldown_steps": 4,
            "lr_scheduler.cooldown_type": "linear",
            "lr_scheduler.min_lr_factor": 0.1,
            "lr_scheduler.lr_min_absolute": 1e-4,
            "lr_scheduler.lr_steps": 30,
            "lr_scheduler.convention": "torchtitan",
        },
    ),
]
BRIEF = {"training.steps": 3, "training.global_batch_size": 2, "checkpoint.enable": False, "model.n_layers": 1}
LATER_LOSSES = [
    (BRIEF, {"optimizer.name": "Adam", "optimizer.eps": 1e-3, "debug.seed": 1}),
    ({**BRIEF, "optimizer.name": "Muon"}, {"optimizer.muon_momentum": 0.5, "optimizer.muon_ns_steps": 1}),
]
# Keys that leave the losses alone. `machinery` shows where each arrives.
MACHINERY = {
    "training.loss_chunk_tokens": 7,
    "training.gc_freq": 7,
    "optimizer.implementation": "foreach",
    "parallelism.fsdp_reshard_after_forward": "never",
    "activation_checkpoint.selective_ac_option": "1",
    "compile.components": ["loss"],
    "metrics.save_tb_folder": "board",
    "debug.deterministic": True,
    "debug.deterministic_warn_only": True,
    "comm.init_timeout_seconds": 77,
    "comm.trace_buf_size": 7,
}


def unchanged_by(tables, tiny_job, effect):
    idle = []
    for number, (base, changes) in enumerate(tables):
        before = effect(tiny_job(base, f"base-{number}"))
        idle += [key for key, value in changes.items() if effect(tiny_job({**base, key: value}, key)) == before]
    return idle


def first_loss(job):
    plan = plan_for(job)
    model, batch = build_model(plan.job, plan.shape, None), Loader(plan.dataset, plan.timeline()).read(1)
    model.init_weights()
    with torch.no_grad():
        for parameter in model.parameters():  # Far from the start, where a bias is 0 and a block nearly the identity.
            parameter.mul_(5).add_(0.01)
        return model(*(torch.tensor(array).long() for array in batch)).loss.item()


def rates(job):
    plan = plan_for(job)
    return [plan.schedule.lr_at(finished) for finished in range(plan.job["training.steps"])]


def test_keys_of_the_model_and_the_data_change_the_first_loss(tiny_job):
    assert unchanged_by(FIRST_LOSS, tiny_job, first_loss) == []


def test_keys_that_name_the_data_change_the_first_loss(tiny_job, other_tokens, tmp_path):
    bare = shutil.copytree(other_tokens, tmp_path / "bare", ignore=shutil.ignore_patterns("manifest.json", ".*"))
    by_prefix = {"data.chunks_dir": None, "data.data_prefix": bare / "chunk_0000"}
    ours, by_folder = first_loss(tiny_job()), first_loss(tiny_job({"data.chunks_dir": other_tokens}))
    assert ours != by_folder == first_loss(tiny_job(by_prefix)) != first_loss(tiny_job({**by_prefix, "data.eos_id": 0}))


def test_keys_of_the_schedule_change_the_rates(tiny_job):
    assert unchanged_by(RATES, tiny_job, rates) == []


def test_the_tokens_of_a_step_set_the_length_of_a_phase(tiny_job):
    def first_step_at_the_peak(step_tokens):
        settings = {"training.steps": None, "training.tokens": 12 * 12 * 32, "lr_scheduler.warm_steps": 3}
        plan = plan_for(tiny_job({**settings, "lr_scheduler.step_tokens": step_tokens}))
        peak = pytest.approx(plan.job["optimizer.lr"])
        return next(step for step in range(1, 13) if plan.learning_rates.at_step(step) == peak)

    assert first_step_at_the_peak(12 * 32) == 3
    assert first_step_at_the_peak(2 * 12 * 32) == 6


def test_a_step_of_validation_has_the_rows_that_the_job_says(tiny_job):
    split = {"validation.data_source": "split", "validation.split_samples": 20, "validation.steps": 2}
    (found,) = plan_for(tiny_job({**split, "validation.sequences_per_step": 3})).validation_sets
    assert ValidationSequences(found, 32, mask_eot_loss=False).count == 6


@pytest.mark.parametrize(
    ("key", "value", "switch"),
    [
        ("training.spike_sigmas", 6.0, "training.skip_spikes"),
        ("optimizer.muon_momentum", 0.9, "optimizer.name"),
        (f"{FLOAT8}.recipe_name", "rowwise", "model.converters"),
        ("debug.deterministic_warn_only", True, "debug.deterministic"),
    ],
)
def test_a_key_whose_feature_the_job_forgot_is_refused(tiny_job, key, value, switch):
    with pytest.raises(UserError, match=f"{key} has no effect .* Set {switch}"):
        plan_for(tiny_job(), f"--{key}={value}")


def test_by_default_only_matrices_are_decayed(tiny_job):
    plan = plan_for(tiny_job({**GPT_PLUS, "model.n_layers": 1}))
    settings = OptimizerSettings.of(plan.job)
    spared = {name for name, p in plan.model.parameters.items() if not group_of(name, p, settings).weight_decay}
    assert spared == {name for name in plan.model.sizes if "norm" in name or name.endswith(".bias")}


def test_keys_of_the_optimiser_change_later_losses(tiny_job):
    assert unchanged_by(LATER_LOSSES, tiny_job, lambda job: losses(train(job))) == []


def machinery(plan):
    from torch._dynamo import OptimizedModule
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointWrapper

    from oellm.run.layout import Layout
    from oellm.training.parts import build_parts

    parts = build_parts(plan, Layout("test"))
    parts.metrics.start(0, is_resume=False)
    parts.metrics.close()  # Waits for the thread that writes the events.
    torch.distributed.barrier()
    (model,), (optimizer,) = parts.model.parts, parts.optimizers._optimizers
    groups = [torch.distributed.group.WORLD, parts.meshes.get_mesh("fsdp").get_group()]
    (start_up_seconds,) = {group._get_backend(torch.device("cpu")).options._timeout.seconds for group in groups}
    block = model.layers["0"]
    is_checkpointed = any(isinstance(module, CheckpointWrapper) for module in block.modules())
    return {
        "training.loss_chunk_tokens": model.output.loss_function.chunk_tokens,
        "training.gc_freq": parts.garbage_collection.gc_freq,
        "optimizer.implementation": "foreach" if optimizer.defaults["foreach"] else "fused",
        "parallelism.fsdp_reshard_after_forward": (
            "always" if block._get_fsdp_state()._fsdp_param_group.post_forward_mesh_info else "never"
        ),
        "activation_checkpoint.selective_ac_option": "1" if is_checkpointed else "2",
        "compile.components": ["model", "loss"] if isinstance(block, OptimizedModule) else ["loss"],
        "metrics.save_tb_folder": next(plan.run.path.glob("*/events.*")).parent.name,
        "debug.deterministic": torch.are_deterministic_algorithms_enabled(),
        "debug.deterministic_warn_only": torch.is_deterministic_algorithms_warn_only_enabled(),
        "comm.init_timeout_seconds": (start_up_seconds - plan.job["comm.train_timeout_seconds"]) / 4,
        "comm.trace_buf_size": int(os.environ["TORCH_FR_BUFFER_SIZE"]),
    }


THRIFTY = {"parallelism.fsdp_reshard_after_forward": "always", "activation_checkpoint.selective_ac_option": "2"}


@pytest.mark.parametrize("changes", [THRIFTY, MACHINERY])
def test_keys_of_the_machinery_arrive(tiny_job, changes):
    plan = plan_for(tiny_job({**changes, "compile.enable": True, "compile.backend": "eager"}), ranks=2)
    assert on_ranks(2, machinery, plan)[0] == {key: plan.job[key] for key in MACHINERY}
