"""Child processes that are restarted when they die or hang, and that cannot outlive their parent."""

import asyncio
import logging
import os
import signal
import socket
import subprocess
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NoReturn

from kvbaton.runtime import process
from kvbaton.runtime.liveness import Watchdog, race
from kvbaton.setup_error import SetupError

log = logging.getLogger(__name__)

_FIRST_BACKOFF_S = 0.1
_MAX_BACKOFF_S = 5.0
_STEADY_S = 10.0  # a child that ran this long is not in a crash loop
_IMPORT_S = 60.0  # a child has no heartbeat until its libraries are imported, perhaps from a cold disk
_EXIT_S = 5.0  # allowed between the end of a child's work and the end of its process


@dataclass(frozen=True)
class Child:
    name: str
    command: Sequence[str]  # of a role, which takes `--lifeline`
    descriptors: Sequence[int] = ()


def hang_seconds(freeze_s: float) -> float:
    """How long a process may be silent before it is given up.

    Routers move a silent worker's requests first. If it wakes soon after, it keeps its cache.
    """
    return max(2 * freeze_s, 5 * process.HEARTBEAT_S)


class Supervisor:
    def __init__(self, freeze_s: float) -> None:
        self._hang_s = hang_seconds(freeze_s)
        self._ready = asyncio.Event()
        self._draining = False

    async def run(self, tiers: Sequence[Sequence[Child]], until_ready: Callable[[], Awaitable[None]]) -> None:
        """Runs the children until SIGTERM, which drains them, or until cancelled, which ends a drain too.

        A child that ends before `until_ready` has returned fails the whole start. The children start together, but stop
        one tier at a time, so that none outlives what it depends on.
        """

        async def wait_for_sigterm() -> None:
            await until_ready()
            self._ready.set()
            await process.terminated()

        async def stop() -> None:
            for group in groups:
                for task in group:
                    task.cancel()
                await asyncio.gather(*group, return_exceptions=True)

        groups = [[asyncio.create_task(self._keep_running(child)) for child in tier] for tier in tiers]
        try:
            # Raises the first failure. Any others follow from it.
            await race(wait_for_sigterm(), *(asyncio.shield(task) for group in groups for task in group))
            self._draining = True
            await stop()
        finally:
            self._draining = False
            await stop()

    async def run_beside(self, main: Awaitable[None], children: Sequence[Child]) -> None:
        """Keeps the children running until `main` ends. Signals are left to `main`."""
        self._ready.set()
        await race(main, *map(self._keep_running, children))

    async def run_as_one(self, children: Sequence[Child]) -> None:
        """Runs children that are of no use without each other, so that when one ends or hangs, all are killed."""

        async def run(child: Child) -> NoReturn:
            raise SetupError(f"{child.name} ended: {await self._run_once(child, warn=False)}")

        self._ready.set()
        await race(*map(run, children))

    async def _keep_running(self, child: Child) -> NoReturn:
        backoff = _FIRST_BACKOFF_S
        while True:
            began = time.monotonic()
            cause = await self._run_once(child)
            if not self._ready.is_set():
                raise SetupError(f"{child.name} could not start: {cause}")
            if time.monotonic() - began > _STEADY_S:
                backoff = _FIRST_BACKOFF_S
            log.warning("%s ended: %s; restarting it in %.1f s", child.name, cause, backoff)
            await asyncio.sleep(backoff)
            backoff = min(2 * backoff, _MAX_BACKOFF_S)

    async def _run_once(self, child: Child, warn: bool = True) -> str:
        """Runs the child, and returns why it ended. If cancelled, kills it, after a chance to clean up if `warn`."""
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                running = subprocess.Popen(
                    [*child.command, "--lifeline", str(theirs.fileno())],
                    stdin=subprocess.DEVNULL,
                    env=_environment(),
                    pass_fds=(theirs.fileno(), *child.descriptors),
                    process_group=0,  # so that Ctrl-C reaches us alone, and a child that stops is not taken for a crash
                )
            ours.setblocking(False)
            try:
                error_message = await self._listen(ours)
            except asyncio.CancelledError:
                if warn:
                    await self._stop(running, ours)
                raise
            finally:
                running.kill()  # no effect on one that is already exiting
                status = running.wait()
        return error_message or _describe(status)

    async def _stop(self, running: subprocess.Popen[bytes], lifeline: socket.socket) -> None:
        """Lets the child drain, if we are draining, until it ends or hangs or we are cancelled. Then interrupts it."""
        try:
            if self._draining:
                running.send_signal(process.DRAIN)
                await self._listen(lifeline)
        finally:
            running.send_signal(signal.SIGINT)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._listen(lifeline), _EXIT_S)

    async def _listen(self, lifeline: socket.socket) -> str:
        """Waits for the child to end or hang. Returns the error that it sent, if any, or says that it hung."""
        watchdog, received = Watchdog(self._hang_s), bytearray()
        beating = asyncio.Event()

        async def read() -> None:
            while more := await asyncio.get_running_loop().sock_recv(lifeline, 4096):
                beating.set()
                watchdog.feed()
                received.extend(more.replace(process.HEARTBEAT, b""))

        async def hang() -> None:
            with suppress(TimeoutError):
                await asyncio.wait_for(beating.wait(), _IMPORT_S)
            await self._ready.wait()
            await watchdog.expiry()

        if await race(read(), hang()):
            return f"it was silent for {self._hang_s:g} seconds"
        return received.decode(errors="replace")


def _environment() -> dict[str, str]:
    """A copy of the environment. Spawning from the original fails if another thread sets a variable meanwhile."""
    return {name: value for name in os.environ if (value := os.environ.get(name)) is not None}


def _describe(status: int) -> str:
    if status == -signal.SIGKILL:
        return "it was killed (SIGKILL), as happens when memory runs out"
    return (
        f"it got the signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"its exit status was {status}"
    )
