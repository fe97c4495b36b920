"""The names that the rest of oellm takes from TorchTitan. Importing them from here applies the workarounds first."""

from torchtitan.components.metrics import build_device_memory_monitor
from torchtitan.distributed.utils import clip_grad_norm_, set_pg_timeouts
from torchtitan.tools.utils import NoColor
from torchtitan.train import Trainer

__all__ = ["NoColor", "Trainer", "build_device_memory_monitor", "clip_grad_norm_", "set_pg_timeouts"]
