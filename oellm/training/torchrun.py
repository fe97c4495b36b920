"""torchrun, inside this process, for one node of a layout."""

from __future__ import annotations

import ipaddress
import logging
import os
import socket
import time
from pathlib import Path

from oellm.errors import RunError
from oellm.processes import shut_out_working_folder, usable_cores
from oellm.training.layout import Layout


def allocator_settings(on_gpus: bool) -> dict[str, str]:
    """Variables for the ranks, unless the user has set them."""
    if not on_gpus:  # glibc would hand every large tensor back to the kernel, and fault its pages in again.
        # Its caches of small pieces would keep the freed tensors around them from merging.
        no_caches = "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0"
        return {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40), "GLIBC_TUNABLES": no_caches}
    # Segments that grow leave no gaps. torch knows the variable by two names.
    return {} if "PYTORCH_CUDA_ALLOC_CONF" in os.environ else {"PYTORCH_ALLOC_CONF": "expandable_segments:True"}


def torchrun(module: str, private: Path, layout: Layout, processes: int, on_gpus: bool, wait_seconds: int) -> None:
    """Runs `python -m module private` as each rank. The nodes wait `wait_seconds` for each other."""
    from torch.distributed import TCPStore, run

    shut_out_working_folder()
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, usable_cores() // processes)))
    for name, value in allocator_settings(on_gpus).items():
        os.environ.setdefault(name, value)
    if not on_gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    address, port, descriptor = _ipv4(layout.address), layout.port, None
    if ipaddress.ip_address(address).is_loopback and address == layout.address:
        os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = socket.if_indextoname(1)
        if layout.node_rank == 0:  # By itself a store listens on every address.
            listener = socket.create_server((address, port))
            port, descriptor = listener.getsockname()[1], listener.detach()
    if layout.node_rank == 0:  # torchrun joins this store, which so outlives it.
        _store = TCPStore(address, port, is_master=True, multi_tenant=True, master_listen_fd=descriptor)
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


def _ipv4(name: str) -> str:
    """Several sites give their nodes IPv6 addresses that lead nowhere."""
    try:
        return socket.gethostbyname(name)
    except OSError as error:
        raise RunError(f"The first node, {name}, has no IPv4 address ({error.strerror}). Set MASTER_ADDR.") from None
