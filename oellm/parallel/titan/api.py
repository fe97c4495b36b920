"""The names that the rest of oellm takes from TorchTitan. Importing them from here applies the workarounds first."""

from torchtitan.components.metrics import DeviceMemoryMonitor, DeviceMemStats, build_device_memory_monitor
from torchtitan.config import JobConfig
from torchtitan.distributed.activation_checkpoint import apply_ac
from torchtitan.distributed.expert_parallel import ExpertParallel
from torchtitan.distributed.pipeline_parallel import pipeline_llm
from torchtitan.distributed.utils import init_distributed, set_determinism, set_pg_timeouts
from torchtitan.models.llama4.infra.parallelize import _op_sac_save_list as OPERATIONS_TO_KEEP
from torchtitan.protocols.model_converter import ModelConvertersContainer, build_model_converters
from torchtitan.tools.profiling import maybe_enable_profiling
from torchtitan.tools.utils import GarbageCollection

__all__ = [
    "OPERATIONS_TO_KEEP",
    "DeviceMemStats",
    "DeviceMemoryMonitor",
    "ExpertParallel",
    "GarbageCollection",
    "JobConfig",
    "ModelConvertersContainer",
    "apply_ac",
    "build_device_memory_monitor",
    "build_model_converters",
    "init_distributed",
    "maybe_enable_profiling",
    "pipeline_llm",
    "set_determinism",
    "set_pg_timeouts",
]
