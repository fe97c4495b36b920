"""The names that the rest of oellm takes from TorchTitan. Importing them from here applies the workarounds first."""

from torchtitan.components.metrics import DeviceMemStats, build_device_memory_monitor
from torchtitan.config import JobConfig
from torchtitan.distributed.activation_checkpoint import apply_ac
from torchtitan.distributed.expert_parallel import ExpertParallel
from torchtitan.distributed.pipeline_parallel import pipeline_llm
from torchtitan.distributed.utils import init_distributed, set_determinism, set_pg_timeouts
from torchtitan.models.llama4.infra.parallelize import _op_sac_save_list as OPERATIONS_TO_KEEP
from torchtitan.protocols.model_converter import build_model_converters
from torchtitan.tools.utils import GarbageCollection

__all__ = [
    "OPERATIONS_TO_KEEP",
    "DeviceMemStats",
    "ExpertParallel",
    "GarbageCollection",
    "JobConfig",
    "apply_ac",
    "build_device_memory_monitor",
    "build_model_converters",
    "init_distributed",
    "pipeline_llm",
    "set_determinism",
    "set_pg_timeouts",
]
