"""TorchTitan's meshes, with one for FSDP even where it has a single rank."""

from __future__ import annotations

from dataclasses import fields

from torch.distributed.device_mesh import DeviceMesh
from torchtitan.distributed import ParallelDims


class Meshes(ParallelDims):
    """Without FSDP, TorchTitan unties weights, changes or drops mixed precision, and leaves gradients unsummed."""

    @classmethod
    def like(cls, stock: ParallelDims) -> Meshes:
        return cls(**{field.name: getattr(stock, field.name) for field in fields(stock) if field.name[0] != "_"})

    def _mesh_exist(self, name: str, degree: int) -> bool:
        return name == "fsdp" or super()._mesh_exist(name, degree)

    @property
    def fsdp_enabled(self) -> bool:
        return True

    def for_fsdp(self, shards: str) -> DeviceMesh:
        """`shards` is "fsdp", or for experts "efsdp"."""
        return self.get_mesh(["dp_replicate", shards] if self.dp_replicate_enabled else shards)

    def index_in(self, name: str) -> int:
        mesh = self.get_optional_mesh(name)
        return mesh.get_local_rank() if mesh else 0
