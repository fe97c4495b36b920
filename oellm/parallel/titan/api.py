"""The names that the rest of oellm takes from TorchTitan. Importing them from here applies the workarounds first."""

from torchtitan.components.metrics import build_device_memory_monitor
from torchtitan.distributed.utils import set_pg_timeouts
from torchtitan.models.moe.moe import GroupedExperts
from torchtitan.tools.utils import NoColor
from torchtitan.train import Trainer

__all__ = ["GroupedExperts", "NoColor", "Trainer", "build_device_memory_monitor", "set_pg_timeouts"]
