"""TorchTitan's device meshes, with one for FSDP even where it has a single rank."""

from __future__ import annotations

from torch.distributed.device_mesh import DeviceMesh
from torchtitan.distributed import ParallelDims


class Meshes(ParallelDims):
    """Under tensor and pipeline parallelism FSDP provides mixed precision, so it is needed with one shard too."""

    def _mesh_exist(self, name: str, degree: int) -> bool:
        return name == "fsdp" or super()._mesh_exist(name, degree)

    def for_fsdp(self, shards: str) -> DeviceMesh:
        """The mesh of replicas and shards. `shards` is "fsdp", or for experts "efsdp"."""
        if self.dp_replicate_enabled:
            return self.get_mesh(["dp_replicate", shards])
        return self.get_mesh(shards)

    def index_in(self, name: str) -> int:
        """This rank's place along one axis, such as "batch" or "tp"."""
        mesh = self.get_optional_mesh(name)
        return mesh.get_local_rank() if mesh else 0
