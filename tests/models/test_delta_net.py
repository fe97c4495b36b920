"""Gated DeltaNet: its chunked form against the recurrence, documents, the cache, compilation and costs."""

import itertools
import math

import pytest
import torch
from torch.nn.functional import normalize
from torch.utils.flop_counter import FlopCounterMode

from oellm.config.flavors import flavor_shape
from oellm.models.context import Cache, Context
from oellm.models.delta_net import GatedDeltaNet
from oellm.models.delta_rule import chunked_delta_rule, delta_rule
from oellm.optim.groups import GroupSettings, group_of, is_matrix
from tests.models.small import small

HYBRID = {"layer_types": ["linear_attention", "full_attention"], "attn_mask_type": "block_causal"}
ODD = {"linear_num_key_heads": 3, "linear_num_value_heads": 6, "linear_key_head_dim": 5, "linear_value_head_dim": 7}
# Documents begin inside a chunk and at its edge, and some are shorter than the convolution.
LENGTHS = [7, 57, 1, 2, 83]
POSITIONS = torch.cat([torch.arange(length) for length in LENGTHS])[None]


def stepwise(q, k, v, log_decay, beta):
    q, k = (each.repeat_interleave(v.shape[2] // each.shape[2], dim=2) for each in (q, k))
    state, outputs = v.new_zeros(len(v), v.shape[2], k.shape[3], v.shape[3]), []
    for query, key, value, decay, strength in zip(*(each.unbind(1) for each in (q, k, v, log_decay.exp(), beta))):
        state = decay[..., None, None] * state
        error = value - torch.einsum("bhkv,bhk->bhv", state, key)
        state = state + torch.einsum("bh,bhk,bhv->bhkv", strength, key, error)
        outputs.append(torch.einsum("bhkv,bhk->bhv", state, query))
    return torch.stack(outputs, dim=1)


def rule_inputs(length, decay):
    torch.manual_seed(0)
    q, k = normalize(torch.randn(2, 2, length, 2, 5), dim=-1)
    log_decay, beta = -0.05 * torch.rand(2, length, 4), torch.rand(2, length, 4)
    if decay == "strong":  # Weak decays follow huge ones.
        log_decay = -(6 * torch.randn(2, length, 4)).exp()
    if decay == "documents":
        log_decay[:, POSITIONS[0] == 0] = -math.inf
    if decay == "none, and equal keys":  # The worst case for the triangular system.
        k, log_decay, beta = normalize(1 + 0.1 * k, dim=-1), 0 * log_decay, 1 - 0.01 * beta
    return [q, k, torch.randn(2, length, 4, 7), log_decay, beta]


def with_gradients(rule, inputs):
    inputs = [each.clone().requires_grad_() for each in inputs]
    output = rule(*inputs)
    weights = (torch.arange(output.numel()) % 7 - 3).view(output.shape).to(output.dtype)
    return [each.double() for each in (output, *torch.autograd.grad(output, inputs, weights))]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 8e-3)])
@pytest.mark.parametrize(
    ("length", "decay"),
    [(2, "weak"), (64, "weak"), (150, "weak"), (150, "strong"), (150, "documents"), (150, "none, and equal keys")],
)
def test_the_chunked_form_is_the_recurrence_in_values_and_gradients(length, decay, dtype, tolerance):
    inputs = rule_inputs(length, decay)
    inputs[:3] = [each.to(dtype) for each in inputs[:3]]
    expected = with_gradients(stepwise, [each.double() for each in inputs])
    for found, wanted in zip(with_gradients(delta_rule, inputs), expected):
        assert (found - wanted).norm() <= tolerance * wanted.norm()


def test_packed_documents_have_the_losses_and_gradients_that_they_have_alone():
    model, tokens = small("qwen3_custom", "0.6B", **HYBRID, **ODD).double(), torch.randint(99, POSITIONS.shape)
    packed = model(tokens, positions=POSITIONS).logits
    alone = torch.cat([model(document).logits for document in tokens.split(LENGTHS, dim=1)], dim=1)
    torch.testing.assert_close(packed, alone, atol=1e-4, rtol=0)
    gradients = [torch.autograd.grad(logits.square().mean(), model.parameters()) for logits in (packed, alone)]
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=0)
    assert not torch.allclose(packed, model(tokens).logits, atol=0.1)


@pytest.mark.parametrize("taps", [1, 4])
@torch.no_grad()
def test_the_cache_gives_the_logits_of_the_whole_sequence(taps):
    model = small("qwen3_custom", "0.6B", **HYBRID, **ODD, linear_conv_kernel_dim=taps)
    tokens, cache = torch.randint(99, (2, 80)), Cache(80)
    pieces = [model(piece, cache=cache).logits for piece in tokens.split([2, 1, 70, 1, 1, 5], dim=1)]
    assert model.can_use_cache
    torch.testing.assert_close(torch.cat(pieces, dim=1), model(tokens).logits, atol=1e-4, rtol=0)


def test_only_the_matrices_go_to_muon_and_no_vector_decays():
    described = small("qwen3_custom", "0.6B", **HYBRID).describe().parameters
    own = {name: each for name, each in described.items() if name.startswith("layers.0.attention.")}
    settings = GroupSettings(
        1e-3, 0.1, matrices_lr=None, matrices_weight_decay=None, decay_norms=False, decay_embeddings=True, groups=[]
    )
    under_muon = {name.split(".")[3] for name, each in own.items() if is_matrix(name, each)}
    spared = {name.split(".")[3] for name, each in own.items() if not group_of(name, each, settings).weight_decay}
    assert under_muon == {"w_query", "w_key", "w_value", "w_gate", "w_out"}
    assert spared == {"A_log", "dt_bias", "out_norm"}


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, (8, 8, 128, 128)),
        ({"head_dim": 256}, (8, 8, 128, 128)),
        ({"linear_key_head_dim": 64}, (16, 16, 64, 64)),
        ({"linear_num_key_heads": 3}, (3, 3, 128, 128)),
        ({"linear_num_value_heads": 5, "linear_value_head_dim": 32}, (5, 5, 128, 32)),
    ],
)
def test_open_sizes_follow_from_the_model(given, expected):
    shape = flavor_shape("qwen3_custom", "0.6B", **HYBRID, **given)
    assert tuple(getattr(shape, name) for name in ODD) == expected


def test_the_flops_are_those_of_the_matmuls():
    shape = flavor_shape("qwen3_custom", "0.6B", **HYBRID, **ODD)
    q, v, gate = torch.zeros(1, 128, 3, 5), torch.zeros(1, 128, 6, 7), torch.zeros(1, 128, 6)
    with FlopCounterMode(display=False) as counter:
        chunked_delta_rule(q, q, v, gate, gate)
    assert GatedDeltaNet.cost(shape, 128).mixing_flops == 3 * counter.get_total_flops() / 128


@pytest.mark.parametrize("width", [32, 128])
def test_the_cost_has_the_peak_of_the_backward_pass(width):
    shape = flavor_shape("qwen3_custom", "0.6B", **HYBRID, linear_key_head_dim=width, linear_num_key_heads=2)
    vectors = [torch.zeros(1, 256, 2, width, dtype=torch.bfloat16, requires_grad=True) for _ in range(3)]
    output = delta_rule(*vectors, torch.zeros(1, 256, 2), torch.zeros(1, 256, 2))
    with torch.profiler.profile(profile_memory=True) as profile:
        output.sum().backward()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    peak = max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"))
    assert 2 * GatedDeltaNet.cost(shape, 256).gradients == pytest.approx(peak / 256, rel=0.15)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_cost_has_the_activations_that_are_kept(dtype):
    shape = flavor_shape("qwen3_custom", "0.6B", **HYBRID, dim=256, linear_num_key_heads=1, linear_num_value_heads=2)
    layer, x = GatedDeltaNet(shape).to(dtype), torch.randn(1, 150, 256, dtype=dtype, requires_grad=True)
    kept = {}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        layer(x, Context(POSITIONS, None, None, None, has_documents=True))
    for tensor in (x, *layer.parameters()):  # The block counts its layers' input.
        kept.pop(tensor.untyped_storage().data_ptr(), None)
    cost = layer.cost(shape, 150)
    declared = dtype.itemsize * (cost.kept + cost.kept_uncompiled) + 4 * cost.kept_uncompiled_float32
    assert declared == pytest.approx(sum(storage.nbytes() for storage in kept.values()) / 150, rel=0.1)
