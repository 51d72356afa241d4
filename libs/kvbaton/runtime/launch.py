"""What a worker is told by whoever starts it, beside the config that the whole cluster shares."""

import os
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from kvbaton.setup_error import SetupError

CORES_FILE_BYTES = 4096 + 8  # a page for the native backend's sharing of cores, then 8 bytes for decode pacing
ROUTER_SOCKET_VARIABLE = "KVBATON_ROUTER_SOCKET"  # names a Unix socket at which the router also serves its HTTP API


@dataclass(frozen=True)
class WorkerLaunch:
    listen: str  # host:port
    sidecar_socket: Path  # of this host's first rank
    workers_on_host: int = 1  # they share the free memory
    # A zero-filled file of CORES_FILE_BYTES that all the workers on this host can map, to share the cores.
    cores_fd: int | None = None
    health_port: int | None = None
    name: str = "worker"  # in logs
    first_gpu: int = 0  # of this host's first rank. The others follow, and start again from 0 after the last.
    ranks_on_host: int | None = None  # they share the GPUs; None if all the workers have as many as this one
    # These three are for a worker that spans hosts.
    host_index: int = 0  # 0 is the leader, which has rank 0
    leader: str = ""  # host:port
    interface: str = ""  # on which this host's ranks meet the others

    @property
    def process_name(self) -> str:
        return process_name(self.name, self.host_index)


def process_name(worker: str, host_index: int) -> str:
    return f"{worker}.host{host_index}" if host_index else worker


def split_address(address: str) -> tuple[str, int]:
    """`host:port`. A v6 host may be in brackets or not, as a template that writes a pod's address cannot tell."""
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or int(port) > 65535:
        raise ValueError("should be host:port")
    return host.strip("[]"), int(port)


def socket_path(name: str) -> Path:
    """A place for a sidecar's socket that only this user can reach, since whoever connects is handed the KV pool."""
    folder = Path(tempfile.gettempdir(), f"kvbaton-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise SetupError(f"{folder} is not private to this user: remove it, or set TMPDIR")
    return folder / f"{name}.sock"


def rank_socket(socket: Path, rank: int) -> Path:
    """The socket of a rank's sidecar, given that of its host's first rank. `rank` counts from that one."""
    return Path(f"{socket}.{rank}") if rank else socket


def rendezvous_file(socket: Path) -> Path:
    """The file through which a worker's ranks find each other, given its first sidecar's socket."""
    return Path(f"{socket}.ranks")


def role_command(role: str) -> list[str]:
    # -P keeps the current folder off the import path.
    return [sys.executable, "-P", "-m", f"kvbaton_{role}"]
