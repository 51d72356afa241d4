"""Updates a router's fleet as workers come and go in its config file and in DNS."""

import asyncio
import logging
import socket
from collections.abc import Callable

from kvbaton.config import ClusterConfig
from kvbaton.net.rpc import join_address
from kvbaton.runtime.launch import split_address
from kvbaton.setup_error import SetupError
from kvbaton_router.workers.fleet import Fleet

log = logging.getLogger(__name__)

PERIOD_S = 2.0
_ROLES = ("ctx", "gen")
_NO_RECORDS = (socket.EAI_NONAME, socket.EAI_NODATA)


async def resolve(name: str) -> list[str]:
    """Resolves `host:port` to addresses of one family, so that a worker with both IPv4 and IPv6 counts once."""
    host, port = split_address(name)
    found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    return sorted({join_address(str(place[0]), port) for family, *_, place in found if family == found[0][0]})


class Discovery:
    def __init__(self, fleet: Fleet, config: ClusterConfig, reread: Callable[[], ClusterConfig] | None) -> None:
        """`reread` loads the config file again. Only changes to `urls` and `dns` take effect."""
        self._fleet = fleet
        self._config = config
        self._reread = reread
        self._listed = [list(config.section(role).urls) for role in _ROLES]
        self._resolved: dict[str, list[str]] = {}  # by role
        self._last_logged: dict[str, str] = {}  # by subject

    async def follow(self) -> None:
        while True:
            await self.refresh()
            await asyncio.sleep(PERIOD_S)

    async def refresh(self) -> None:
        if self._reread:
            await self._read_file(self._reread)
        listed = await asyncio.gather(*map(self._addresses, _ROLES))
        if listed != self._listed:
            log.info("there are now %d ctx and %d gen workers", *map(len, listed))
            self._listed = listed
            self._fleet.relist(*listed)

    async def _read_file(self, reread: Callable[[], ClusterConfig]) -> None:
        try:
            config = await asyncio.to_thread(reread)
            if not (config.generation_servers.urls or config.generation_servers.dns):  # as in a half-written file
                raise SetupError("generation_servers.urls is empty")
        except SetupError as error:
            self._log_once("file", logging.ERROR, f"keeping the workers as they are: {error}")
        else:
            self._last_logged.pop("file", None)
            self._config = config

    async def _addresses(self, role: str) -> list[str]:
        section = self._config.section(role)
        self._resolved[role] = await self._look_up(role, section.dns) if section.dns else []
        return [*section.urls, *self._resolved[role]]

    async def _look_up(self, role: str, name: str) -> list[str]:
        before = self._resolved.get(role, [])
        try:
            found = await resolve(name)
        except (OSError, UnicodeError) as error:
            if isinstance(error, socket.gaierror) and error.errno in _NO_RECORDS:
                # The last worker has gone, or a name server has only just started. Keep those that are still connected.
                self._log_once(role, logging.WARNING, f"{name} names no {role} worker")
                return [address for address in before if self._fleet.is_connected(address)]
            self._log_once(role, logging.WARNING, f"keeping the {role} workers as they are: {name}: {error}")
            return before
        self._last_logged.pop(role, None)
        return found

    def _log_once(self, subject: str, level: int, message: str) -> None:
        if self._last_logged.get(subject) != message:
            self._last_logged[subject] = message
            log.log(level, "%s", message)
