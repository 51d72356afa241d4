"""A worker's sidecars as child processes: of `kvbaton serve`, or of the worker itself."""

from contextlib import ExitStack
from pathlib import Path

from kvbaton.cli.ports import Ports
from kvbaton.config import ClusterConfig
from kvbaton.runtime.launch import WorkerLaunch, rank_socket, rendezvous_file, role_command, split_address
from kvbaton.runtime.process import Main
from kvbaton.runtime.supervisor import Child, Supervisor
from kvbaton.setup_error import SetupError

_LAST_PORT = 65535


def sidecar_children(
    worker: str, address: str, socket: Path, ranks: int, cleanup: ExitStack, first_port: int = 0
) -> list[Child]:
    """A sidecar for each rank. They listen at `first_port` and the ports after it, or with 0 at free ones."""
    children = []
    cleanup.callback(rendezvous_file(socket).unlink, missing_ok=True)
    for rank in range(ranks):
        name = f"{worker}.{rank}-sidecar" if rank else f"{worker}-sidecar"
        # A sidecar that is killed leaves its socket behind.
        cleanup.callback(rank_socket(socket, rank).unlink, missing_ok=True)
        own = [f"--socket={socket}", f"--rank={rank}", f"--port={first_port and first_port + rank}", f"--name={name}"]
        children.append(Child(name, [*role_command("sidecar"), address, *own]))
    return children


async def with_sidecars(worker: Main, config: ClusterConfig, role: str, launch: WorkerLaunch, first_port: int) -> None:
    """Runs a worker, and keeps its sidecars running for as long as it does."""
    ranks, (host, _) = config.section(role).ranks_per_host, split_address(launch.listen)
    with Ports() as ports, ExitStack() as cleanup:
        cleanup.callback(worker.close)  # it may never start
        if first_port + ranks - 1 > _LAST_PORT:
            raise SetupError(f"--sidecar-port {first_port} leaves no room for the ports of {ranks} sidecars")
        if first_port:
            ports.claim(*split_address(launch.listen), "--listen")
            for rank in range(ranks):
                ports.claim(host, first_port + rank, "--sidecar-port")
        children = sidecar_children(
            launch.process_name, launch.listen, launch.sidecar_socket, ranks, cleanup, first_port
        )
        await Supervisor(config.freeze_timeout_ms / 1000).run_beside(worker, children)
