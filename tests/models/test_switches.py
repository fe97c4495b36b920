"""The switches of attention and of a block: what they compute, what they cost, and how they compile."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import rms_norm
from torch.utils.flop_counter import FlopCounterMode

from oellm.models import torch_free
from oellm.models.rope import rotate
from oellm.parallel.compiling import CompilerSettings, apply_compile
from tests.models.small import small

LENGTH = 32
TOKENS = torch.arange(2 * LENGTH).view(2, LENGTH)
CPU = torch.device("cpu")
SWITCHES = {
    "plain": {},
    "qwen2": {"qk_norm": False, "qkv_bias": True},
    "olmo": {"norm_position": "after", "qk_norm_span": "all_heads"},
    "norms on both sides": {"norm_position": "both", "rope_layers": [0, 1]},
    "partial rope": {"partial_rotary_factor": 0.25},
    "gate": {"attn_gate_type": "elementwise_dense", "attn_gate_bias": False},
}
each_switch = pytest.mark.parametrize("keys", SWITCHES.values(), ids=SWITCHES)


@pytest.fixture(autouse=True)
def forget_compiled_graphs():
    yield
    torch.compiler.reset()


def model_with(**keys):
    return small("qwen3_custom", "125M", LENGTH, **keys)


def first_block_and_its_arguments(model, tokens=TOKENS):
    seen = []
    with model.layers["0"].register_forward_pre_hook(lambda block, arguments: seen.extend([block, *arguments])):
        model(tokens)
    return seen


@pytest.mark.parametrize("neighbours", [False, True])
def test_partial_rope_turns_pairs_among_the_first_channels(neighbours):
    x = torch.randn(1, LENGTH, 3, 16)
    first, second = ([0, 2, 4], [1, 3, 5]) if neighbours else ([0, 1, 2], [3, 4, 5])
    angles = torch.arange(LENGTH)[:, None, None] * 50 ** (-torch.arange(3) / 3)
    turned = torch.complex(x[..., first], x[..., second]) * torch.exp(1j * angles)
    expected = x.clone()
    expected[..., first] = turned.real
    expected[..., second] = turned.imag
    rope = model_with(partial_rotary_factor=0.4, rope_theta=50.0).rope
    torch.testing.assert_close(rotate(x, rope[None], neighbours), expected)


def test_norms_on_both_sides_enclose_each_layer():
    block, x, context = first_block_and_its_arguments(model_with(norm_position="both"))

    def norm(name, x):
        return rms_norm(x, [32], block.get_parameter(f"{name}.weight"), 1e-6)

    middle = x + norm("attention_output_norm", block.attention(norm("attention_norm", x), context))
    expected = middle + norm("ffn_output_norm", block.feed_forward(norm("ffn_norm", middle), context))
    torch.testing.assert_close(block(x, context), expected)


def test_a_packed_document_has_the_logits_that_it_has_alone():
    ropes = {"sliding_rope_theta": 20.0, "rope_layers": [1, 1, 0], "partial_rotary_factor": 0.5}
    layers = {"n_layers": 3, "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 5}
    model = model_with(attn_mask_type="block_causal", **layers, **ropes)
    positions = torch.cat([torch.arange(11), torch.arange(LENGTH - 11)])[None]
    packed = model(TOKENS[:1], positions=positions).logits
    torch.testing.assert_close(packed[:, 11:], model(TOKENS[:1, 11:]).logits)


@each_switch
def test_the_flops_are_those_that_torch_counts(keys):
    model = model_with(**keys)
    with (
        sdpa_kernel(SDPBackend.MATH),
        FlopCounterMode(display=False) as counter,
    ):  # It cannot see into the CPU's kernel.
        model(TOKENS).logits.sum().backward()
    assert torch_free.describe(model.shape, LENGTH).flops_per_token * TOKENS.numel() == counter.get_total_flops()


@each_switch
@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_a_block_keeps_the_activations_that_it_declares(keys, compiles):
    model = model_with(n_layers=1, **keys)
    tokens = TOKENS.repeat(16, 1)  # So many that the weights and the RoPE table are little beside them.
    _, x, context = first_block_and_its_arguments(model, tokens)
    costs = torch_free.describe(model.shape, LENGTH).blocks[0].costs
    declared = sum(cost.kept for cost in costs)
    if compiles:  # These are Inductor's graphs, without its C++ compiler.
        apply_compile(model, CompilerSettings(True, ["model"], "aot_eager_decomp_partition"), CPU)
    else:
        declared += sum(cost.kept_uncompiled + cost.kept_uncompiled_float32 for cost in costs)
    values_by_storage = {}

    def keep(tensor):
        storage = tensor.untyped_storage()
        values_by_storage[storage.data_ptr()] = storage.nbytes() // tensor.itemsize
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        model.layers["0"](x, context)
    assert declared == pytest.approx(sum(values_by_storage.values()) / tokens.numel(), rel=0.1)


@pytest.mark.parametrize("mask", ["causal", "block_causal"])
def test_blocks_of_one_kind_share_a_graph_with_and_without_rope(mask):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    ropes = {"rope_layers": [1, 1, 0], "sliding_rope_theta": 20.0, "partial_rotary_factor": 0.5}
    layers = {"n_layers": 6, "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 5}
    model = model_with(attn_mask_type=mask, **layers, **ropes, **SWITCHES["olmo"], **SWITCHES["gate"])
    expected = model(TOKENS, positions=TOKENS % 8).logits
    apply_compile(model, CompilerSettings(True, ["model"], backend), CPU)
    torch.testing.assert_close(model(TOKENS, positions=TOKENS % 8).logits, expected)
    assert len(graphs) == 2
