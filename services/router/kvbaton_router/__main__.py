"""`kvbaton router`."""

from typing import TYPE_CHECKING

from kvbaton.cli import roles
from kvbaton.process import Main

if TYPE_CHECKING:
    from kvbaton.config import ClusterConfig


def start(config: "ClusterConfig") -> Main:
    from kvbaton_router.app import serve

    return serve(config)


if __name__ == "__main__":
    roles.router(start)
