"""torchrun, inside this process, for one node of a layout."""

from __future__ import annotations

import ipaddress
import logging
import os
import socket
import time
from pathlib import Path

from oellm.launch.meeting import Meeting, interface_towards, meeting
from oellm.launch.numa import plan_binding
from oellm.processes import shut_out_working_folder, usable_cores
from oellm.run.layout import Layout


def allocator_settings(on_gpus: bool) -> dict[str, str]:
    """Variables for the ranks, unless the user has set them."""
    if not on_gpus:  # glibc would hand every large tensor back to the kernel, and fault its pages in again.
        # Its caches of small pieces would keep the freed tensors around them from merging.
        no_caches = "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0"
        return {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40), "GLIBC_TUNABLES": no_caches}
    # Segments that grow leave no gaps. torch knows the variable by two names.
    return {} if "PYTORCH_CUDA_ALLOC_CONF" in os.environ else {"PYTORCH_ALLOC_CONF": "expandable_segments:True"}


def torchrun(
    module: str, private: Path, shared: Path, layout: Layout, processes: int, on_gpus: bool, wait_seconds: int
) -> None:
    """Runs `python -m module private` as each rank. The nodes find each other in `shared`, within `wait_seconds`."""
    shut_out_working_folder()
    if on_gpus:
        plan_binding(processes)
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, usable_cores() // processes)))
    for name, value in allocator_settings(on_gpus).items():
        os.environ.setdefault(name, value)
    if not on_gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with meeting(layout, shared, wait_seconds) as place:
        if ipaddress.ip_address(place.address).is_loopback and place.address == layout.address:
            os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = socket.if_indextoname(1)
        elif interface := interface_towards(place):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        _run_ranks(module, private, place, layout, processes, wait_seconds)


def _run_ranks(module: str, private: Path, place: Meeting, layout: Layout, processes: int, wait_seconds: int) -> None:
    from torch.distributed import TCPStore, run

    address, port, listener = place
    if listener is not None:  # By itself a store listens on every address. torchrun joins this one.
        _store = TCPStore(address, port, is_master=True, multi_tenant=True, master_listen_fd=listener)
    logging.getLogger("torch.distributed.elastic.multiprocessing.api").setLevel(logging.CRITICAL)
    options = {
        "nnodes": layout.nodes,
        "node-rank": layout.node_rank,
        "nproc-per-node": processes,
        # Static: node 0 simply hosts, even where its InfiniBand name is not its host name.
        "rdzv-backend": "static",
        "rdzv-conf": f"timeout={wait_seconds}",
        "master-addr": address,
        "master-port": port,
        "max-restarts": 0,
        "log-dir": private,
        "signals-to-handle": "SIGHUP,SIGQUIT",
    }
    flags = [f"--{name}={value}" for name, value in options.items()]
    run.run(run.parse_args([*flags, "-m", module, str(private)]))
    if layout.nodes > 1 and layout.node_rank == 0:
        time.sleep(1)  # The other nodes are still reading that all have ended, and would report a lost store.
