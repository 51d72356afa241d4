"""What a worker is told by whoever starts it, beside the config that the whole cluster shares."""

from dataclasses import dataclass
from pathlib import Path

CORES_FILE_BYTES = 4096


@dataclass(frozen=True)
class WorkerLaunch:
    listen: str  # host:port
    sidecar_socket: Path
    workers_on_host: int = 1  # they share the free memory
    # A zero-filled file of CORES_FILE_BYTES that all the workers on this host can map, to share the cores.
    cores_fd: int | None = None


def split_address(address: str) -> tuple[str, int]:
    """`host:port` or `[v6 host]:port`."""
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or int(port) > 65535:
        raise ValueError("should be host:port")
    return host.strip("[]"), int(port)
