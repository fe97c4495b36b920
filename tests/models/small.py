"""Small models, with weights far from the start, where every block is nearly the identity."""

import torch

from oellm.config.flavors import flavor_shape
from oellm.models.decoder import Decoder

SIZES = {"dim": 32, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "head_dim": 16, "hidden_dim": 48, "vocab_size": 99}
EXPERTS = {"moe_num_experts": 8, "moe_top_k": 2, "moe_inter_dim": 16}


@torch.no_grad()
def small(name, flavor, length=200, **changes):
    torch.manual_seed(0)
    model = Decoder(flavor_shape(name, flavor, **{**SIZES, **changes}), length)
    model.init_weights()
    for parameter in model.parameters():
        parameter += 0.2 * torch.randn_like(parameter)
    return model
