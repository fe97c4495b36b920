"""Starting one node's ranks with torchrun's agent, which runs inside this process."""

from __future__ import annotations

import contextlib
import ipaddress
import logging
import os
import socket
import sys
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from oellm.launch.rendezvous import Endpoint, interface_towards, rendezvous
from oellm.processes import shut_out_working_folder, usable_cores
from oellm.run.layout import Layout
from oellm.run.numa import plan_binding

if TYPE_CHECKING:
    from torch.distributed import TCPStore

_LOOPBACK_INTERFACE_INDEX = 1
_LEAVING_TIMEOUT = timedelta(seconds=30)


def allocator_settings(on_gpus: bool) -> dict[str, str]:
    """Environment variables that tune the ranks' memory allocator. The user's own values come first."""
    if not on_gpus:
        return {
            # glibc would hand every large tensor back to the kernel, and fault its pages in again.
            "MALLOC_MMAP_MAX_": "0",
            "MALLOC_TRIM_THRESHOLD_": str(1 << 40),
            # Its caches of small pieces would keep the freed tensors around them from merging.
            "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0",
        }
    if "PYTORCH_CUDA_ALLOC_CONF" in os.environ:  # torch's other name for the variable below.
        return {}
    return {"PYTORCH_ALLOC_CONF": "expandable_segments:True"}  # Segments that grow leave no gaps.


def torchrun(
    module: str, private: Path, shared: Path, layout: Layout, processes: int, on_gpus: bool, wait_seconds: int
) -> None:
    """Run `python -m module private` as each rank. The nodes find each other in `shared`, within `wait_seconds`."""
    shut_out_working_folder()
    if on_gpus:
        plan_binding(processes)
    else:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, usable_cores() // processes)))
    for name, value in allocator_settings(on_gpus).items():
        os.environ.setdefault(name, value)
    with rendezvous(layout, shared, wait_seconds) as endpoint:
        _choose_interface(endpoint, layout)
        _run_ranks(module, private, endpoint, layout, processes, wait_seconds)


def _choose_interface(endpoint: Endpoint, layout: Layout) -> None:
    """A job that meets on loopback listens nowhere else."""
    if endpoint.address == layout.address and ipaddress.ip_address(endpoint.address).is_loopback:
        loopback = socket.if_indextoname(_LOOPBACK_INTERFACE_INDEX)
        os.environ["GLOO_SOCKET_IFNAME"] = loopback
        os.environ["NCCL_SOCKET_IFNAME"] = loopback
    elif interface := interface_towards(endpoint):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)


def _run_ranks(
    module: str, private: Path, endpoint: Endpoint, layout: Layout, processes: int, wait_seconds: int
) -> None:
    from torch.distributed import TCPStore
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
    from torch.distributed.launcher import LaunchConfig, elastic_launch

    store = None
    if layout.node_rank == 0:  # torchrun joins this store. One of its own would listen on every address.
        store = TCPStore(
            endpoint.address, endpoint.port, is_master=True, multi_tenant=True, master_listen_fd=endpoint.listener
        )
    logging.getLogger("torch.distributed.elastic.multiprocessing.api").setLevel(logging.CRITICAL)
    config = LaunchConfig(
        min_nodes=layout.nodes,
        max_nodes=layout.nodes,
        nproc_per_node=processes,
        run_id="oellm",
        rdzv_backend="static",  # The first node hosts, even where its InfiniBand name is not its host name.
        rdzv_endpoint=f"{endpoint.address}:{endpoint.port}",
        rdzv_configs={"rank": layout.node_rank, "timeout": wait_seconds},
        max_restarts=0,
        logs_specs=DefaultLogsSpecs(log_dir=str(private)),
        signals_to_handle="SIGHUP,SIGQUIT",  # SIGTERM and SIGINT ask for a clean stop, which the launcher handles.
    )
    elastic_launch(config, sys.executable)("-u", "-m", module, str(private))
    if layout.nodes > 1:
        _leave_store(store, endpoint, layout)


def _leave_store(own_store: TCPStore | None, endpoint: Endpoint, layout: Layout) -> None:
    """The first node leaves last. The others may still be in torchrun's exit barrier, and would report a lost store."""
    from torch.distributed import DistError, TCPStore

    with contextlib.suppress(DistError):  # The ranks have ended well, so a node that is gone by now is no failure.
        if own_store is None:
            TCPStore(endpoint.address, endpoint.port, timeout=_LEAVING_TIMEOUT).set(f"left/{layout.node_rank}", "")
        else:
            own_store.wait([f"left/{node}" for node in range(1, layout.nodes)], _LEAVING_TIMEOUT)
