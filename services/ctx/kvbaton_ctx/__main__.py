"""`kvbaton ctx`."""

from typing import TYPE_CHECKING

from kvbaton.cli import roles
from kvbaton.runtime.launch import WorkerLaunch
from kvbaton.runtime.process import Main

if TYPE_CHECKING:
    from kvbaton.config import ClusterConfig


def start(config: "ClusterConfig", launch: WorkerLaunch) -> Main:
    if launch.host_index:
        from kvbaton_engine.worker import other_host

        return other_host.serve(config, "ctx", launch)
    from kvbaton_ctx.service import serve

    return serve(config, launch)


if __name__ == "__main__":
    roles.worker("ctx", start)
