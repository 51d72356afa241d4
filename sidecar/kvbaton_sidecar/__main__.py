"""`kvbaton sidecar`."""

from pathlib import Path

from kvbaton.cli import roles
from kvbaton.runtime.process import Main


def start(socket: Path, host: str, port: int, health_port: int | None) -> Main:
    from kvbaton_sidecar.service import serve

    return serve(socket, host, port, health_port)


if __name__ == "__main__":
    roles.sidecar(start)
