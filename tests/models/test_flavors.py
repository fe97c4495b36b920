import pytest
import torch

from oellm.config.load import load_job
from oellm.models.decoder import Decoder
from oellm.models.flavors import flavor_shape, resolve_shape
from tests.support.jobs import write_job

# Millions of parameters, as Titan-OELLM declares its flavors.
DECLARED = {
    "debugmodel": 39.4,
    "125M": 231.1,
    "125M768": 222.9,
    "130Msci": 124.6,
    "0.5B": 630.1,
    "0.6B": 751.6,
    "1.7B": 1777.0,
    "1.7Bsci": 2233.0,
    "4B": 5166.4,
    "8B": 9479.0,
    "14B": 12566.3,
    "32B": 32762.1,
}


@pytest.mark.parametrize("flavor", DECLARED)
def test_a_flavor_builds_its_declared_shape(flavor):
    with torch.device("meta"):
        built = sum(parameter.numel() for parameter in Decoder(flavor_shape("qwen3_custom", flavor), 8).parameters())
    assert built == flavor_shape("qwen3_custom", flavor).parameters
    assert round(built / 1e6, 1) == DECLARED[flavor]


def test_only_written_keys_override_a_flavor(tmp_path):
    job = load_job(write_job(tmp_path / "job.toml", {"model.flavor": "130Msci", "model.n_layers": 3}))
    shape = resolve_shape(job, 1000)
    assert (shape.n_layers, shape.head_dim, shape.enable_weight_tying, shape.vocab_size) == (3, 64, True, 1000)
