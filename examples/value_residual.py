import torch

from oellm.plugin import Attention, Context, Metric, Shape


class ValueResidual(Attention):  # Zhou et al., 2024: each block mixes the first block's values into its own.
    uses_cache = True  # The hook looks at no other token, so attention's cache stays right.

    def __init__(self, shape: Shape, block_number: int) -> None:
        super().__init__(shape)
        if block_number > 0:
            self.mix = torch.nn.Parameter(torch.empty(1))
            self.initial_values = {"mix": 0.5}
            self.receives = {"values": 0}  # From block 0.
            self.reports = {"value_mix": Metric()}

    def on_values(self, v: torch.Tensor, x: torch.Tensor, context: Context) -> torch.Tensor:
        if not hasattr(self, "mix"):
            return context.send("values", v)
        context.report("value_mix", self.mix)
        return v.lerp(context.receive("values"), self.mix)


LAYERS = {"value_residual": ValueResidual}  # A job asks for it with model.layer_types = ["value_residual"].
