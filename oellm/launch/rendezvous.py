"""The rendezvous of a job's nodes: one address of the first node, and a port that only the job's user is told."""

from __future__ import annotations

import contextlib
import fcntl
import ipaddress
import json
import os
import socket
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from oellm.errors import RunError
from oellm.files import FORMAT_VERSION, drafted, read_record
from oellm.run.layout import Layout

_POLL_SECONDS = 0.2
_SIOCGIFADDR = 0x8915  # Linux's request for an interface's IPv4 address.


@dataclass(frozen=True)
class Endpoint:
    address: str
    port: int
    listener: int | None = None  # The descriptor of the listening socket, on the first node.


@contextlib.contextmanager
def rendezvous(layout: Layout, shared: Path, wait_seconds: float) -> Iterator[Endpoint]:
    """The first node listens. Unless the port is fixed, it tells the others in a file in the folder `shared`."""
    file = shared / f".meeting-{layout.allocation}.{layout.step}.json"
    if layout.node_rank > 0:
        yield _find_first_node(layout, file, wait_seconds)
        return

    listener = _listen(layout)
    address, port = listener.getsockname()
    with contextlib.ExitStack() as stack:
        if layout.nodes > 1 and not layout.port:
            with drafted(file) as draft:
                draft.touch(mode=0o600)
                draft.write_text(json.dumps({"format_version": FORMAT_VERSION, "address": address, "port": port}))
            stack.callback(file.unlink, missing_ok=True)
        yield Endpoint(address, port, listener.detach())


def remove_stale_files(shared: Path) -> None:
    """Remove what the rendezvous of a killed job has left."""
    for file in shared.glob(".meeting-*.json"):
        file.unlink()


def _find_first_node(layout: Layout, file: Path, wait_seconds: float) -> Endpoint:
    if layout.port:
        return Endpoint(_ipv4(layout.address), layout.port)
    deadline = time.monotonic() + wait_seconds
    # Listing the folder makes NFS forget that the file was missing.
    while not (file.parent.is_dir() and file.name in os.listdir(file.parent)):
        if time.monotonic() > deadline:
            raise RunError(
                f"The first node did not write {file} in {wait_seconds:.0f} s. "
                f"Either it failed, or {file.parent} is not on storage that all nodes share."
            )
        time.sleep(_POLL_SECONDS)
    record = read_record(file)
    return Endpoint(record["address"], record["port"])


def _listen(layout: Layout) -> socket.socket:
    address = _ipv4(layout.address)
    if layout.last_host and address != layout.address and ipaddress.ip_address(address).is_loopback:
        # Debian gives a machine's own name a loopback address. The route to another node shows the real one.
        with contextlib.suppress(OSError):
            address = _own_address_towards(layout.last_host)
    try:
        return socket.create_server((address, layout.port), backlog=socket.SOMAXCONN)
    except OSError as error:
        raise RunError(
            f"The first node cannot listen on {address}:{layout.port} ({os.strerror(error.errno or 0)}). "
            "MASTER_ADDR must be an address of that node, and MASTER_PORT free or unset."
        ) from None


def _own_address_towards(host: str) -> str:
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((host, 9))  # This sends nothing.
        return probe.getsockname()[0]


def interface_towards(endpoint: Endpoint) -> str | None:
    """The network interface that leads to the first node, if gloo must be told it.

    It must where this node's name is a loopback address: gloo would listen there, out of the other nodes' reach.
    """
    with contextlib.suppress(OSError):
        if not ipaddress.ip_address(socket.gethostbyname(socket.gethostname())).is_loopback:
            return None
    own = socket.inet_aton(_own_address_towards(endpoint.address))
    for _, name in socket.if_nameindex():
        with contextlib.suppress(OSError), socket.socket() as any_socket:
            answer = fcntl.ioctl(any_socket, _SIOCGIFADDR, name.encode().ljust(40, b"\0"))
            if answer[20:24] == own:  # After 16 bytes of name, and the family and port of a sockaddr_in.
                return name
    return None


def _ipv4(name: str) -> str:
    """A host's IPv4 address. Several sites give their nodes IPv6 addresses that lead nowhere."""
    try:
        return socket.gethostbyname(name)
    except OSError as error:
        raise RunError(f"The first node, {name}, has no IPv4 address ({error.strerror}). Set MASTER_ADDR.") from None
