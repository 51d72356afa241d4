"""The options of a worker that spans hosts."""

from dataclasses import replace
from socket import AF_INET, AF_INET6

import psutil

from kvbaton.config import WorkerConfig
from kvbaton.net.credentials import CLUSTER_SECRET
from kvbaton.net.interfaces import advertised, interface_of
from kvbaton.net.rpc import cluster_access, join_address
from kvbaton.runtime.launch import WorkerLaunch, split_address
from kvbaton.setup_error import SetupError


def on_its_host(
    launch: WorkerLaunch, config: WorkerConfig, host_index: int, leader: str | None, interface: str | None
) -> WorkerLaunch:
    """Checks these options, and fills in their defaults."""
    if config.num_hosts == 1:
        if host_index or leader or interface:
            raise SetupError("--host-index, --leader and --interface are for a worker whose num_hosts is above 1")
        return launch
    if host_index >= config.num_hosts:
        raise SetupError(f"--host-index should be below num_hosts, which is {config.num_hosts}")
    if bool(host_index) != bool(leader):
        raise SetupError("every host but the leader needs both --host-index and --leader, and the leader takes neither")
    if not cluster_access().knows_callers:
        raise SetupError(
            f"anyone could join a worker that spans hosts. Make a secret with `export {CLUSTER_SECRET}=$(openssl rand "
            "-hex 32)`, and give the same one to every process of the cluster"
        )
    host, port = split_address(launch.listen)
    own_host = advertised(host)
    if interface is None:
        interface = interface_of(own_host, "name the one for the worker's ranks with --interface")
    elif interface not in (usable := _interfaces()):
        raise SetupError(f"--interface {interface!r} has no address on this host; these have: {', '.join(usable)}")
    leader = join_address(*split_address(leader)) if leader else join_address(own_host, port)
    return replace(launch, host_index=host_index, leader=leader, interface=interface)


def _interfaces() -> list[str]:
    found = psutil.net_if_addrs()
    return [name for name in found if any(each.family in (AF_INET, AF_INET6) for each in found[name])]
