"""The keys that take effect. TorchTitan's keep their type and default unless stated here."""

from __future__ import annotations

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from oellm.config.key import Key

TITAN_KEYS = {
    name: Key(name, **{**facts, "choices": tuple(facts.get("choices", ()))})
    for name, facts in json.loads(Path(__file__).with_name("titan_keys.json").read_text()).items()
}
CURVES = ("linear", "cosine", "sqrt", "1-sqrt", "exp")


def _titan(name: str, help: str, **changes: Any) -> Key:
    return replace(TITAN_KEYS[name], help=help, **changes)


def _unset(name: str, kind: str, help: str, **limits: Any) -> Key:
    return Key(name, kind, None, help, optional=True, **limits)


_SOURCE = (
    Key("name", "str", None),
    Key("path", "paths", None, path=True),
    _unset("weight", "float", "", minimum=0),
)
_MIX_CHANGE = (Key("step", "int", None, minimum=1), Key("weights", "weights", None))
_GROUP = (
    Key("match", "patterns", None),
    _unset("lr_factor", "float", "", minimum=0),
    _unset("weight_decay", "float", "", minimum=0),
)
_MODES, _ORIGINS = ("concatenated", "document"), ("offline", "split")
_VALIDATION_SET = (
    _unset("name", "str", ""),
    _unset("data_prefix", "paths", "", path=True),
    _unset("data_source", "str", "", choices=_ORIGINS),
    _unset("source", "str", ""),
    _unset("split_samples", "int", "", minimum=0),
    _unset("eval_mode", "str", "", choices=_MODES),
    *(_unset(name, "int", "", minimum=-1) for name in ("max_eval_samples", "steps", "local_batch_size")),
)
FLOAT8 = "quantize.linear.float8"
# A plug-in or a layer declares the keys that start with these, so they are loaded unchecked.
DECLARED_LATER = ("plugin.", "layer.")

# fmt: off
_KEYS = (
    _titan("job.dump_folder", "The run folder. Unset: `outputs/` and the job file's name.", path=True),
    _unset("job.plugin", "str", "A Python file with your own layers or optimiser. Its keys go in `[plugin]`.",
           path=True),
    _titan("job.description", "A note for yourself, kept in the run folder."),
    _titan("job.print_config", "Print the resolved job at the start."),

    _titan("model.name",
           "The architecture. `qwen3` and `llama3` mark [TorchTitan's files](titan-oellm.md#stock-torchtitan).",
           default="qwen3_custom", choices=("qwen3_custom", "gpt_plus")),
    _titan("model.flavor", "A named shape. The keys below override it where you write them."),
    _titan("model.tokenizer_path", "A tokenizer folder, or a hub name that is already in the cache.", path=True),
    _unset("model.vocab_size", "int", "Unset: the tokenizer's.", minimum=1),
    _unset("model.dim", "int", "Width of the residual stream.", minimum=1),
    _unset("model.n_layers", "int", "Transformer blocks.", minimum=1, maximum=10_000),
    _unset("model.n_heads", "int", "Query heads.", minimum=1),
    _unset("model.n_kv_heads", "int", "Key and value heads.", minimum=1),
    _unset("model.head_dim", "int", "Width of a head.", minimum=2),
    _unset("model.hidden_dim", "int", "Width of the feed-forward layer.", minimum=1),
    _unset("model.enable_weight_tying", "bool", "One matrix for the embedding and the output."),
    _unset("model.rope_theta", "float", "Base of the rotary embedding.", above=0),
    _unset("model.norm_eps", "float", "Epsilon of every RMS norm.", above=0),
    _unset("model.depth_init", "bool", "Scale a block's output weights by its depth, not the model's."),
    Key("model.init_scheme", "str", "oellm", "`torchtitan`: [its initial weights](models.md#initial-weights).",
        choices=("oellm", "torchtitan")),
    _unset("model.attn_mask_type", "str", "`block_causal` keeps attention and positions inside each document.",
           choices=("causal", "block_causal")),
    Key("model.layer_types", "list[str]", [],
        "`full_attention` or `sliding_attention` for each block. The list repeats. Empty: all full.", optional=True),
    Key("model.mlp_layer_types", "list[str]", [],
        "The MLP of each block: `dense`, `sparse` or a registered name. The list repeats. "
        "Empty: as `moe_enabled` says.", optional=True),
    Key("model.sliding_window", "int", 4096, "Tokens that a `sliding_attention` block sees, with the query's own.",
        minimum=1),
    Key("model.attention_bias", "bool", False, "Attention's four projections have biases."),
    Key("model.mlp_bias", "bool", False, "The MLP's projections have biases. Not for experts."),
    Key("model.hidden_act", "str", "silu", "The MLP's nonlinearity, by Transformers' name. Experts have `silu`.",
        choices=("silu", "gelu", "gelu_pytorch_tanh", "relu", "relu2")),
    _titan("model.converters", f'`["{FLOAT8}"]` runs the linear layers of the blocks in float8.'),

    _unset("model.qk_norm", "bool", "qwen3_custom: RMS-normalise queries and keys, before RoPE."),
    _unset("model.moe_enabled", "bool", "qwen3_custom: a mixture of experts in place of every MLP."),
    _unset("model.moe_num_experts", "int", "Routed experts in a block.", minimum=1),
    _unset("model.moe_inter_dim", "int", "Width of an expert.", minimum=1),
    _unset("model.moe_top_k", "int", "Experts for each token.", minimum=1),
    _unset("model.moe_num_shared_experts", "int", "Experts that every token meets.", minimum=0),
    _unset("model.moe_score_func", "str", "From the router's logits to scores.", choices=("softmax", "sigmoid")),
    _unset("model.moe_score_before_experts", "bool", "Scores scale an expert's input, not its output."),
    _unset("model.moe_route_norm", "bool", "The chosen experts' scores sum to 1. Unset: never for a single one."),
    _unset("model.moe_route_scale", "float", "Factor on those scores.", above=0),
    _unset("model.moe_aux_loss_coeff", "float",
           "Weight of each block's balance loss. Unset: 0.001, or 0 beside `moe_bias_rate`.", minimum=0),
    _unset("model.moe_bias_rate", "float", "Balance by a bias that moves this far each step. Unset or 0: no bias.",
           minimum=0),
    _unset("model.moe_use_grouped_mm", "bool", "One bf16 product for all experts. Unset: on GPUs in bf16."),

    Key("model.qk_norm_type", "str", "QKNormPlus", "gpt_plus: the norm of queries and keys, after RoPE.",
        choices=("QKNormPlus", "RMSNorm", "None")),
    Key("model.mlp_layers", "int", 2, "gpt_plus: depth of the MLP. Its width keeps the parameters about equal.",
        minimum=2, maximum=4),
    Key("model.mlp_activation", "str", "swiglu", "gpt_plus: with or without a gate.", choices=("swiglu", "silu")),
    Key("model.attn_gate_type", "str", "none", "gpt_plus: a gate on each head, or each channel, before `wo`.",
        choices=("none", "scalar", "elementwise_dense", "elementwise_lowrank")),
    Key("model.attn_gate_input", "str", "x", "The gate reads the block's input, or the values.", choices=("x", "xv")),
    Key("model.attn_gate_activation", "str", "sigmoid", "The gate's function.", choices=("sigmoid", "tanh_sq")),
    Key("model.attn_gate_lowrank_dim", "int", 64, "Rank of a low-rank gate.", minimum=1),
    Key("model.attn_gate_bias", "bool", True, "The gate has a bias."),

    _unset("model.rope_scaling_type", "str",
           "[How RoPE is stretched](models.md#rope-scaling). Unset: `llama3` for gpt_plus, and none for qwen3_custom.",
           choices=("llama3", "linear", "yarn", "dynamic")),
    Key("model.rope_scaling_factor", "float", 8.0, "How far RoPE is stretched. 1 without a type: no scaling.", above=0),
    Key("model.rope_low_freq_factor", "float", 1.0, "llama3: waves with fewer turns than this are slowed.", above=0),
    Key("model.rope_high_freq_factor", "float", 4.0, "llama3: waves with more turns than this are kept.", above=0),
    Key("model.rope_original_max_position_embeddings", "int", 8192, "The length before the stretching.",
        minimum=1),
    Key("model.rope_beta_slow", "float", 1.0, "yarn: waves with fewer turns than this are slowed.", above=0),
    Key("model.rope_beta_fast", "float", 32.0, "yarn: waves with more turns than this are kept.", above=0),
    Key("model.rope_truncate", "bool", True, "yarn: round those two bounds outwards to whole channels."),
    _unset("model.rope_attention_factor", "float", "yarn: factor on queries and keys. Unset: 1 + 0.1 ln(factor).",
           above=0),

    Key("data.chunks_dir", "paths", [], "Folders or patterns of token files, pooled as one source.", path=True),
    Key("data.data_prefix", "paths", [], "Token files, each named without `.bin` or `.idx`, or patterns of them.",
        path=True),
    Key("data.sources", "tables", [], "Sources to mix: `name`, `path`, `weight`.", columns=_SOURCE),
    Key("data.mix", "tables", [], "Changes of the mix: `step`, `weights`.", columns=_MIX_CHANGE),
    Key("data.packing", "str", "concat", "How documents fill rows.", choices=("concat", "best_fit")),
    Key("data.seed", "int", 42, "Seed of the data order.", minimum=0),
    Key("data.min_doc_len", "int", 1, "Skip documents with fewer stored tokens.", minimum=0),
    Key("data.eos_id", "int", -1, "Ends documents that lack it. -1: the tokenizer's. `None`: add nothing.",
        optional=True, minimum=-1),
    Key("data.mask_eot_loss", "bool", False, "Leave positions whose label is the EOS out of the loss."),
    _unset("data.cache_dir", "str", "Where indexes go. Unset: beside the data, else the user's cache.",
           path=True),

    _titan("training.steps", "Optimiser updates in all.", minimum=1),
    _unset("training.tokens", "int", "The length in tokens, padding included, in place of `steps`. Rounded up.",
           minimum=1),
    _unset("training.max_epochs", "float",
           "The most passes over a source that are meant. Unset: `submit` refuses more than 20.", above=0),
    _titan("training.seq_len", "Tokens in a row.", minimum=1, maximum=1 << 24),
    _titan("training.local_batch_size", "Rows in one forward pass of one rank.", minimum=1),
    _titan("training.global_batch_size", "Rows in an update. -1: one forward pass of every rank.",
           minimum=-1),
    _titan("training.max_norm", "Gradients are clipped to this norm.", above=0),
    Key("training.z_loss", "float", 0.0, "Weight of the squared log of the softmax's denominator.", minimum=0),
    Key("training.skip_spikes", "bool", False, "Skip an update whose loss or gradient norm jumps, or is not finite."),
    Key("training.spike_window", "int", 128, "Earlier steps that a step is compared with.", minimum=4),
    Key("training.spike_sigmas", "float", 6.0, "Standard deviations above their mean that make a spike.", above=0),
    Key("training.device", "str", "auto", "`auto` fails if the job has GPUs that it cannot use.",
        choices=("auto", "cuda", "cpu")),
    _titan("training.mixed_precision_param", "Type of the arithmetic. Unset: bf16 on GPUs, float32 on CPUs.",
           default=None, optional=True),
    _titan("training.mixed_precision_reduce", "Type in which ranks sum gradients."),
    _unset("training.loss_chunk_tokens", "int",
           "Tokens whose logits exist at once. Unset: 4,096 on GPUs, 256 on CPUs.", minimum=1),
    _titan("training.gc_freq", "Steps between Python's garbage collections.", minimum=1),

    _titan("optimizer.name",
           "`plugin`: the one that `job.plugin` builds. Unset: that one if there is one, else AdamW.",
           choices=("AdamW", "Adam", "Muon", "plugin")),
    _titan("optimizer.lr", "The peak learning rate.", above=0),
    _titan("optimizer.beta1", "Decay of the first moment.", minimum=0, below=1),
    _titan("optimizer.beta2", "Decay of the second moment.", minimum=0, below=1),
    _titan("optimizer.eps", "Added to the denominator.", minimum=0),
    _titan("optimizer.weight_decay", "For every parameter that the next three keys do not except.", minimum=0),
    Key("optimizer.decay_norms", "bool", False, "Decay norms, biases and other vectors too."),
    Key("optimizer.decay_embeddings", "bool", True, "Decay the embedding too, and so a head that is tied to it."),
    Key("optimizer.groups", "tables", [], "Exceptions by name: `match`, `lr_factor`, `weight_decay`.", columns=_GROUP),
    Key("optimizer.muon_momentum", "float", 0.95, "Muon's Nesterov momentum.", minimum=0, below=1),
    Key("optimizer.muon_ns_steps", "int", 5, "Muon's Newton-Schulz iterations.", minimum=1),
    _titan("optimizer.implementation", "Which of torch's kernels to use."),

    Key("lr_scheduler.warm_steps", "int", 0,
        "Length of the warm phase. A job with no key of this table [gets a short one](schedule.md#the-default).",
        minimum=0),
    Key("lr_scheduler.warm_ratio", "float", 0.0, "The same as a share of the schedule.",
        minimum=0, maximum=1),
    Key("lr_scheduler.warm_direction", "str", "up", "From the floor, or from `warm_start_ratio`.",
        choices=("up", "down")),
    Key("lr_scheduler.warm_type", "str", "linear", "Curve of the warm phase.", choices=(*CURVES, "proportional")),
    Key("lr_scheduler.warm_start_ratio", "float", 2.0, "First rate over the peak, for `down`.", minimum=0),
    Key("lr_scheduler.main_decay_type", "str", "const", "Curve of the main phase.",
        choices=("const", *CURVES)),
    Key("lr_scheduler.main_decay_ratio", "float", 0.2, "Last rate of a decaying main phase over the peak.",
        minimum=0),
    Key("lr_scheduler.cooldown_steps", "int", 0, "Length of the cooldown.", minimum=0),
    Key("lr_scheduler.cooldown_ratio", "float", 0.0, "The same as a share of the schedule.",
        minimum=0, maximum=1),
    Key("lr_scheduler.cooldown_type", "str", "cosine", "Curve of the cooldown.", choices=CURVES),
    _titan("lr_scheduler.min_lr_factor", "The floor over the peak.", minimum=0, maximum=1),
    _unset("lr_scheduler.lr_min_absolute", "float", "The floor as a rate. Beats `min_lr_factor`.", minimum=0),
    _unset("lr_scheduler.lr_steps", "int", "Length of the schedule. Unset or 0: `training.steps`.",
           minimum=0),
    Key("lr_scheduler.convention", "str", "universal",
        "`torchtitan`: [its way to count steps](schedule.md#torchtitan).",
        choices=("universal", "torchtitan")),
    _unset("lr_scheduler.step_tokens", "int",
           "Tokens that count as one step of the schedule. "
           "Unset: with `training.tokens`, those of the run's first step.", minimum=1),

    _titan("parallelism.data_parallel_shard_degree", "Ranks that share one copy. -1: all that are left.",
           minimum=-1),
    _titan("parallelism.data_parallel_replicate_degree",
           "Copies of the model. Unset: one on each node [if that fits](training.md#speed), else 1.",
           default=None, optional=True, minimum=1),
    _titan("parallelism.fsdp_reshard_after_forward",
           "`never` keeps gathered weights for the backward pass. `default` does so if they fit."),
    _unset("parallelism.reduce_once_per_step", "bool",
           "Keep whole gradients over a step's micro-batches, and sum them over ranks once. Unset: if they fit."),
    _titan("parallelism.tensor_parallel_degree", "Ranks that split each layer.", minimum=1),
    _titan("parallelism.expert_parallel_degree", "Ranks that split the experts, out of shards times tensor ranks.",
           minimum=1),
    _titan("parallelism.pipeline_parallel_degree", "Ranks that split the depth.", minimum=1),
    _titan("parallelism.pipeline_parallel_schedule", "The order of a pipeline's passes.",
           choices=("1F1B", "GPipe", "Interleaved1F1B")),
    _titan("parallelism.pipeline_parallel_microbatch_size", "Rows that pass through a pipeline together.", minimum=1),
    _titan("parallelism.pipeline_parallel_layers_per_stage", "Unset: one stage for each rank, or two if interleaved.",
           minimum=1),
    _titan("parallelism.pipeline_parallel_first_stage_less_layers", "Blocks that the embedding counts as.", minimum=0),
    _titan("parallelism.pipeline_parallel_last_stage_less_layers", "Blocks that the head counts as.", minimum=0),

    _titan("activation_checkpoint.mode",
           "What the backward pass recomputes. Unset: `none` if that fits, else `selective`.",
           default=None, optional=True, choices=("selective", "full", "none")),
    _titan("activation_checkpoint.selective_ac_option", "`op`, or N for every Nth block. Unset: 2.",
           default=None, optional=True),

    _titan("compile.enable", "Use `torch.compile`. Unset: on GPUs only.", default=None, optional=True),
    _titan("compile.components", "Any of `model` and `loss`."),
    _titan("compile.backend", "The backend of `torch.compile`.", choices=("inductor", "aot_eager", "eager")),

    _titan(f"{FLOAT8}.recipe_name", "torchao's recipe. Unset: `tensorwise`."),
    _titan(f"{FLOAT8}.filter_fqns", "Layers whose name holds one of these stay as they are, as routers do."),
    _titan(f"{FLOAT8}.enable_fsdp_float8_all_gather", "Gather weights in float8."),
    _titan(f"{FLOAT8}.precompute_float8_dynamic_scale_for_fsdp", "One collective for all of their scales."),
    _titan(f"{FLOAT8}.emulate", "Round as float8 does, on any device, without `compile`."),

    _titan("checkpoint.enable", "Save checkpoints. Existing ones are resumed either way.", default=True),
    _titan("checkpoint.interval", "Steps between saves. The last step and a stop are saved too.", minimum=1),
    Key("checkpoint.interval_minutes", "float", 30.0,
        "Also save when the last save is this long ago. Such saves replace each other. `None`: never.",
        optional=True, above=0),
    _titan("checkpoint.async_mode", "`async` copies to the host's memory, and writes while training goes on."),
    _titan("checkpoint.keep_latest_k", "Checkpoints to keep. 0: all.", minimum=0),
    Key("checkpoint.extra_steps", "list[int]", [], "Further steps to save. They are never removed."),
    _titan("checkpoint.initial_load_path",
           "A run or checkpoint (ours or Titan-OELLM's), or a Hugging Face model, to start from.", path=True),
    _titan("checkpoint.initial_load_model_only", "False: also take its optimiser, step and place in the data."),
    _unset("checkpoint.initial_restart_data", "bool",
           "A branch reads its data from the start. Unset: only with weights alone, if the job writes `data.seed`."),
    Key("checkpoint.initial_step", "int", -1, "The step that loaded weights count as. -1: 0.", minimum=-1),

    _titan("metrics.log_freq", "Steps between lines on the screen and points in TensorBoard.", minimum=1),
    _titan("metrics.enable_tensorboard", "Write TensorBoard events.", default=True),
    _titan("metrics.save_tb_folder", "Their folder, inside the run folder."),
    _titan("metrics.enable_wandb", "Log to Weights & Biases too."),
    Key("metrics.wandb_mode", "str", "offline", "`offline` leaves files for `wandb sync`.",
        choices=("offline", "online")),
    _unset("metrics.wandb_project", "str", "Unset: WANDB_PROJECT, else `oellm`."),

    _titan("validation.enable", "Validate during training. Naming a set turns it on."),
    _titan("validation.freq", "Steps between rounds. The last step has one too.", default=100, minimum=1),
    Key("validation.data_source", "str", "offline", "Files of its own, or documents held out from training.",
        choices=_ORIGINS),
    Key("validation.data_prefix", "paths", [], "For `offline`: token files, or folders of chunks.", path=True),
    Key("validation.split_samples", "int", 0, "For `split`: documents held out from each source.", minimum=0),
    Key("validation.eval_mode", "str", "concatenated", "`document`: one to a row, cut to the row's length.",
        choices=_MODES),
    Key("validation.max_eval_samples", "int", -1, "Only N documents, shared out among the sources and files. -1: all.",
        minimum=-1),
    _titan("validation.steps", "Only N times `sequences_per_step` rows, shared out likewise. -1: all.", minimum=-1),
    _titan("validation.local_batch_size", "Rows in one pass of one rank. -1: as in training.", default=-1, minimum=-1),
    Key("validation.datasets", "tables", [], "Several sets: `name`, `source`, and any of the seven keys above.",
        columns=_VALIDATION_SET),
    _unset("validation.sequences_per_step", "int",
           "Rows that each of `validation.steps` stands for. "
           "Unset: the first global batch, or the local one where that is open.", minimum=1),

    Key("benchmarks.enable", "bool", True, "Score the benchmarks that the keys below name."),
    Key("benchmarks.tasks", "list[str]", [], "Benchmarks that `oellm benchmarks prepare` has downloaded."),
    _unset("benchmarks.folder", "str", "Its `--output`. Unset: its default.", path=True),
    Key("benchmarks.wikitext2_path", "str", "", "A text or JSONL file to score as WikiText-2.", path=True),
    Key("benchmarks.wikitext103_path", "str", "", "The same for WikiText-103.", path=True),
    Key("benchmarks.lambada_path", "str", "", "A JSONL file to score as LAMBADA.", path=True),
    Key("benchmarks.multiple_choice", "paths", [], "JSONL files of your own questions.", path=True),
    _unset("benchmarks.freq", "int", "Steps between rounds. Unset: `validation.freq`.", minimum=1),
    _unset("benchmarks.limit", "int", "Only the first N items of each.", minimum=1),
    _unset("benchmarks.batch_size", "int", "A pass has the tokens of this many rows. Unset: as in training.",
           minimum=1),

    Key("parameter_logging.enabled", "bool", False, "Draw statistics of each tensor."),
    Key("parameter_logging.log_interval", "int", 100, "Steps between them. Step 1 has them too.", minimum=1),
    Key("parameter_logging.log_parameters", "bool", True, "Of the weights, after the update."),
    Key("parameter_logging.log_gradients", "bool", True, "Of the gradients, after clipping."),
    Key("parameter_logging.log_optimizer_states", "bool", True, "Of the optimiser's moments."),
    Key("parameter_logging.include_patterns", "list[str]", [], "Only names that hold one of these texts."),
    Key("parameter_logging.exclude_patterns", "list[str]", [], "No name that holds one of these."),

    _titan("debug.seed", "Seed of the initial weights.", default=42, optional=False, minimum=0),
    _titan("debug.deterministic", "Use deterministic kernels only. Exact repeats on GPUs need this."),
    _titan("debug.deterministic_warn_only", "Warn, rather than fail, where there is no such kernel."),

    _titan("comm.init_timeout_seconds", "How long ranks wait for each other at the start.", minimum=1),
    _titan("comm.train_timeout_seconds", "The same after the first step. It must cover a save.",
           default=600, minimum=1),
    _titan("comm.trace_buf_size", "Collectives that NCCL's flight recorder keeps. 0: none.", minimum=0),
)
# fmt: on

KEYS = {key.name: key for key in _KEYS}
# The keys that only gpt_plus has. Each has a default, so every resolved job lists them.
# qwen3_custom takes these too, once it has a model.rope_scaling_type.
LLAMA3_ROPE_KEYS = (
    *("model.rope_scaling_factor", "model.rope_low_freq_factor", "model.rope_high_freq_factor"),
    "model.rope_original_max_position_embeddings",
)
GPT_PLUS_KEYS = (
    *("model.qk_norm_type", "model.mlp_layers", "model.mlp_activation"),
    *(name for name in KEYS if name.startswith("model.attn_gate_")),
    *LLAMA3_ROPE_KEYS,
)
