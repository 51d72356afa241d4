"""`kvbaton router`."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from kvbaton.cli import roles
from kvbaton.runtime.process import Main

if TYPE_CHECKING:
    from kvbaton.config import ClusterConfig


def start(config: "ClusterConfig", reread: "Callable[[], ClusterConfig] | None", health_port: int | None) -> Main:
    from kvbaton_router.app import serve

    return serve(config, reread, health_port)


if __name__ == "__main__":
    roles.router(start)
