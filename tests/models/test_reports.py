"""Named metrics and losses, on one device. tests/training has them compiled, checkpointed and split."""

import pytest
import torch
from torch import nn

from oellm.config.flavors import flavor_shape
from oellm.models.context import Loss, Metric
from oellm.models.decoder import Decoder
from oellm.models.kinds import LayerKinds
from oellm.models.layer import MLP
from oellm.models.shape import ModelError
from tests.models.small import SIZES

TOKENS = torch.arange(12).view(2, 6)
LABELS = TOKENS.masked_fill(TOKENS % 3 == 0, -100)


def model_that_reports(kind, values_of, name="value"):
    class Reporting(MLP):
        def __init__(self, shape):
            super().__init__()
            self.scale = nn.Parameter(torch.empty(1))
            self.initial_values = {"scale": 3.0}
            self.reports = {"value": kind}

        def forward(self, x, context):
            context.report(name, values_of(self.scale))
            return torch.zeros_like(x)

    shape = flavor_shape("qwen3_custom", "125M", **SIZES, mlp_layer_types=["dense", "reporting"])
    model = Decoder(shape, 6, LayerKinds({"reporting": Reporting}))
    model.init_weights()
    return model


@pytest.mark.parametrize(
    ("kind", "values_of", "sums"),
    [
        (Metric(), lambda scale: scale * TOKENS, [3 * 48]),
        (Metric(), lambda scale: scale, [3 * 8]),
        (Metric(), lambda scale: 1 / (TOKENS % 3), [6]),  # It is infinite where there is no target.
        (Metric(size=2), lambda scale: torch.stack([TOKENS, -TOKENS], dim=-1), [48, -48]),
    ],
)
def test_a_metric_is_summed_over_the_targets_and_has_no_gradient(kind, values_of, sums):
    reported = model_that_reports(kind, values_of)(TOKENS, LABELS).reported
    assert reported["0"] == {}
    assert reported["1"]["value"].tolist() == [*sums, 8]
    assert not reported["1"]["value"].requires_grad


def test_a_loss_is_added_with_its_weight():
    model = model_that_reports(Loss(0.5), lambda scale: scale * TOKENS)
    output = model(TOKENS, LABELS)
    assert (output.loss - output.by_token["loss"].sum()).item() == pytest.approx(0.5 * 3 * 48)
    output.loss.backward()
    assert model.layers["1"].feed_forward.scale.grad.item() == 0.5 * 48


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [("other", TOKENS, '"other" is reported, but is not in the `reports`'), ("value", TOKENS.T, "must have one value")],
)
def test_mistakes_in_a_report(name, values, message):
    with pytest.raises(ModelError, match=message):
        model_that_reports(Metric(), lambda scale: values, name)(TOKENS)
