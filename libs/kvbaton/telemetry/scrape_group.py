"""Processes that are scraped as one, as the children of `kvbaton serve` are. Each gives its metrics at a socket."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kvbaton.runtime.launch import socket_path

_VARIABLE = "KVBATON_METRICS_SOCKETS"  # the common prefix of the members' socket paths


@contextmanager
def created() -> Iterator[None]:
    """The processes that are started meanwhile form one scrape group."""
    os.environ[_VARIABLE] = str(socket_path(f"{os.getpid()}-metrics")).removesuffix("sock")
    try:
        yield
    finally:
        for path in members().values():  # a process that was killed has left its socket behind
            path.unlink(missing_ok=True)
        del os.environ[_VARIABLE]


def socket_of(name: str) -> Path | None:
    """None if this process is in no scrape group."""
    return Path(prefix + name) if (prefix := os.environ.get(_VARIABLE)) else None


def members() -> dict[str, Path]:
    """Each member's socket, by process name. A process that was killed is still listed."""
    if (prefix := socket_of("")) is None:
        return {}
    return {path.name.removeprefix(prefix.name): path for path in sorted(prefix.parent.glob(f"{prefix.name}*"))}
