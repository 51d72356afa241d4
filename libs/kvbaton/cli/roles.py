"""The command lines of the four roles. Each service's `__main__` passes in the function that starts it."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kvbaton.cli.options import ConfigFile, GrpcPort, Host, Model, Overrides, Port, new_app, read_config
from kvbaton.runtime import process
from kvbaton.runtime.launch import WorkerLaunch, process_name, rank_socket, socket_path, split_address
from kvbaton.setup_error import SetupError
from kvbaton.telemetry import tracing

if TYPE_CHECKING:
    from kvbaton.config import ClusterConfig

SUMMARIES = {
    "router": "Run only a router, which serves the APIs.",
    "ctx": "Run only a ctx worker, which prefills prompts.",
    "gen": "Run only a gen worker, which decodes answers.",
    "sidecar": "Run only a sidecar, which copies a worker's KV cache.",
}

_SECTIONS = {"ctx": "context_servers", "gen": "generation_servers"}
_Descriptor = Annotated[int | None, typer.Option(hidden=True)]  # inherited from `kvbaton serve`
_Socket = Annotated[
    Path | None,
    typer.Option(
        metavar="PATH",
        help="The Unix socket between worker and sidecar.",
        show_default="named after the worker's address",
    ),
]
_HealthPort = Annotated[
    int | None, typer.Option(min=1, max=65535, help="Also serve gRPC health here, without TLS, for probes.")
]
_MetricsPort = Annotated[
    int | None, typer.Option(min=1, max=65535, help="Serve Prometheus metrics here, without TLS or a key.")
]


def router(start: "Callable[[ClusterConfig, Callable[[], ClusterConfig] | None, int | None], process.Main]") -> None:
    def command(
        model: Model = None,
        file: ConfigFile = None,
        overrides: Overrides = None,
        host: Host = None,
        port: Port = None,
        grpc_port: GrpcPort = None,
        health_port: _HealthPort = None,
        metrics_port: _MetricsPort = None,
        lifeline: _Descriptor = None,
    ) -> None:
        options = {"model": model, "hostname": host, "port": port, "grpc_port": grpc_port}

        def reread() -> "ClusterConfig":
            from kvbaton.config import load_config

            return load_config(file, overrides or (), **options)

        def begin() -> process.Main:
            from kvbaton.net.rpc import public_access
            from kvbaton.telemetry.service import with_telemetry

            config = read_config(file, overrides, **options)
            public_access().check_host(config.hostname)
            tracing.start("router", "router", config.otlp_config.otlp_traces_endpoint)
            # A pipe, such as `-c <(...)`, can be read only once.
            main = start(config, reread if file and file.is_file() else None, health_port)
            return with_telemetry(main, "router", config.hostname, metrics_port)

        process.run("router", begin, lifeline)

    _parse_and_run("router", command)


def worker(role: str, start: Callable[["ClusterConfig", WorkerLaunch], process.Main]) -> None:
    def command(
        model: Model = None,
        file: ConfigFile = None,
        overrides: Overrides = None,
        index: Annotated[int, typer.Option(min=0, help="Which of its urls in the config to listen at.")] = 0,
        listen: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Listen here, not at a url.")] = None,
        socket: _Socket = None,
        workers_on_host: Annotated[int, typer.Option(min=1, help="How many workers share the free memory.")] = 1,
        first_gpu: Annotated[int, typer.Option(min=0, help="The GPU of the first rank here; the others follow.")] = 0,
        ranks_on_host: Annotated[int | None, typer.Option(min=1, help="How many ranks share the GPUs.")] = None,
        host_index: Annotated[
            int, typer.Option(min=0, help="Which of a worker's num_hosts hosts this is. 0 is its leader.")
        ] = 0,
        leader: Annotated[
            str | None, typer.Option(metavar="HOST:PORT", help="On a worker's other hosts: where its leader listens.")
        ] = None,
        interface: Annotated[
            str | None,
            typer.Option(
                metavar="NAME",
                help="The network interface on which ranks reach those of other hosts.",
                show_default="that of its own address",
            ),
        ] = None,
        health_port: _HealthPort = None,
        metrics_port: _MetricsPort = None,
        start_sidecars: Annotated[
            bool, typer.Option("--start-sidecars", help="Start a sidecar for each rank here, as child processes.")
        ] = False,
        sidecar_port: Annotated[
            int,
            typer.Option(min=0, max=65535, help="The first of those sidecars' ports; 0 picks free ones."),
        ] = 0,
        cores_fd: _Descriptor = None,
        lifeline: _Descriptor = None,
    ) -> None:
        worker_name = f"{role}-{index}"
        name = process_name(worker_name, host_index)

        def begin() -> process.Main:
            from kvbaton.cli.hosts import on_its_host
            from kvbaton.net.rpc import cluster_access
            from kvbaton.telemetry.service import with_telemetry

            if sidecar_port and not start_sidecars:
                raise SetupError("--sidecar-port needs --start-sidecars")
            if host_index and not listen:
                raise SetupError("--host-index needs --listen, with an address of this host")
            if leader:
                _checked("--leader", leader)
            config = read_config(file, overrides, model=model)
            urls = config.section(role).urls
            if not listen and index >= len(urls):
                raise SetupError(f"{_SECTIONS[role]}.urls has no entry {index}: add one, or give --listen HOST:PORT")
            address = listen or urls[index]
            host, port = _checked("--listen", address)
            cluster_access().check_host(host)
            sidecar_socket = socket or socket_path(str(port))
            launch = WorkerLaunch(
                address, sidecar_socket, workers_on_host, cores_fd, health_port, worker_name, first_gpu, ranks_on_host
            )
            launch = on_its_host(launch, config.section(role), host_index, leader, interface)
            tracing.start(role, name, config.otlp_config.otlp_traces_endpoint)
            main = start(config, launch)
            if start_sidecars:
                from kvbaton.cli.sidecars import with_sidecars

                main = with_sidecars(main, config, role, launch, sidecar_port)
            return with_telemetry(main, name, host, metrics_port, has_children=start_sidecars)

        process.run(name, begin, lifeline)

    _parse_and_run(role, command)


def sidecar(start: Callable[[Path, str, int, int | None], process.Main]) -> None:
    def command(
        worker: Annotated[str, typer.Argument(metavar="WORKER", help="The HOST:PORT of its worker on this host.")],
        host: Annotated[
            str | None, typer.Option(help="Where other sidecars reach this one.", show_default="the worker's host")
        ] = None,
        port: Annotated[int, typer.Option(min=0, max=65535, help="Its gRPC port; 0 picks a free one.")] = 0,
        rank: Annotated[int, typer.Option(min=0, help="Which of the worker's ranks on this host it serves.")] = 0,
        socket: _Socket = None,
        health_port: _HealthPort = None,
        metrics_port: _MetricsPort = None,
        name: Annotated[str, typer.Option(hidden=True)] = "sidecar",
        lifeline: _Descriptor = None,
    ) -> None:
        def begin() -> process.Main:
            from kvbaton.net.rpc import cluster_access
            from kvbaton.telemetry.service import with_telemetry

            worker_host, worker_port = _checked("WORKER", worker)
            cluster_access().check_host(host or worker_host)
            sidecar_socket = rank_socket(socket or socket_path(str(worker_port)), rank)
            tracing.start("sidecar", name)
            main = start(sidecar_socket, host or worker_host, port, health_port)
            return with_telemetry(main, name, host or worker_host, metrics_port)

        process.run(name, begin, lifeline)

    _parse_and_run("sidecar", command)


def _checked(argument: str, address: str) -> tuple[str, int]:
    try:
        return split_address(address)
    except ValueError as error:
        raise SetupError(f"{argument} {error}, not {address!r}") from None


def _parse_and_run(role: str, command: Callable[..., None]) -> None:
    app = new_app()
    app.command(help=SUMMARIES[role], context_settings={"help_option_names": ["-h", "--help"]})(command)
    app(prog_name=f"kvbaton {role}")
