"""Ports that are checked, or picked, before the processes that will listen on them exist."""

import errno
import socket
import sys
from contextlib import ExitStack

from kvbaton.net.rpc import join_address
from kvbaton.setup_error import SetupError


class CannotListen(SetupError):
    """A port cannot be bound because of the state of this host, and not because the config is invalid."""


class Ports(ExitStack):
    """Keeps each claimed port from being given out as a free one, until the stack is closed."""

    def __init__(self) -> None:
        super().__init__()
        self._claims: dict[tuple[str, int], str] = {}

    def claim(self, host: str, port: int, setting: str) -> int:
        """Reserves and returns `port`, or a free one for 0. Errors tell the user to change `setting`."""
        address = join_address(host, port)
        try:
            family, kind, _, _, place = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            holder = self.enter_context(socket.socket(family, kind))
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind(place)
        except (OSError, UnicodeError) as error:
            problems = {errno.EADDRINUSE: "the port is taken", errno.EACCES: "the port needs privileges"}
            problem = problems.get(getattr(error, "errno", 0), "it is not an address of this host")
            raise CannotListen(f"cannot listen on {address}: {problem}; choose another with {setting}") from None
        bound: tuple[str, int] = holder.getsockname()[:2]
        if bound in self._claims:
            raise SetupError(f"{self._claims[bound]} and {setting} both name {address}")
        self._claims[bound] = setting
        # On Linux, a server can bind a port that is held by a socket which is not listening. Elsewhere it must be
        # closed first.
        if sys.platform != "linux":
            holder.close()
        return bound[1]
