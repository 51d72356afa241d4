"""Child processes that are restarted when they die, and that cannot outlive their parent."""

import asyncio
import logging
import signal
import socket
import subprocess
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NoReturn

from kvbaton.setup_error import SetupError

log = logging.getLogger(__name__)

_FIRST_BACKOFF_S = 0.1
_MAX_BACKOFF_S = 10.0
_STEADY_S = 30.0  # a child that ran this long is not in a crash loop
_STOP_GRACE_S = 5.0


@dataclass(frozen=True)
class Child:
    name: str
    command: Sequence[str]  # of a role, which takes `--lifeline`
    descriptors: Sequence[int] = ()


async def supervise(tiers: Sequence[Sequence[Child]], until_ready: Callable[[], Awaitable[None]]) -> None:
    """Runs the children until cancelled. One that ends before `until_ready` has returned fails the whole start.

    They start together, but stop a tier at a time, so that none sees what it depends on vanish.
    """
    ready = asyncio.Event()

    async def become_ready() -> None:
        await until_ready()
        ready.set()

    groups = [[asyncio.create_task(become_ready())]]
    groups += [[asyncio.create_task(_keep_running(child, ready)) for child in tier] for tier in tiers]
    try:
        # Raises the first failure. Any others are its echoes.
        await asyncio.gather(*(asyncio.shield(task) for group in groups for task in group))
    finally:
        for group in groups:
            for task in group:
                task.cancel()
            await asyncio.gather(*group, return_exceptions=True)


async def _keep_running(child: Child, ready: asyncio.Event) -> NoReturn:
    backoff = _FIRST_BACKOFF_S
    while True:
        began = time.monotonic()
        cause = await _run_once(child)
        if not ready.is_set():
            raise SetupError(f"{child.name} could not start: {cause}")
        if time.monotonic() - began > _STEADY_S:
            backoff = _FIRST_BACKOFF_S
        log.warning("%s ended: %s; restarting it in %.1f s", child.name, cause, backoff)
        await asyncio.sleep(backoff)
        backoff = min(2 * backoff, _MAX_BACKOFF_S)


async def _run_once(child: Child) -> str:
    """Returns why the child ended. If cancelled, stops the child first."""
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            process = subprocess.Popen(
                [*child.command, "--lifeline", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=(theirs.fileno(), *child.descriptors),
                process_group=0,  # so that Ctrl-C reaches us alone, and a child that stops is not taken for a crash
            )
        ours.setblocking(False)
        try:
            last_words = await _read_to_end(ours)
        except asyncio.CancelledError:
            process.terminate()
            with suppress(TimeoutError):
                await asyncio.wait_for(_read_to_end(ours), _STOP_GRACE_S)
            raise
        finally:
            process.kill()  # no effect on one that is already exiting
            status = process.wait()
    return last_words or _describe(status)


async def _read_to_end(lifeline: socket.socket) -> str:
    """The stream ends when the child does."""
    received = b""
    while more := await asyncio.get_running_loop().sock_recv(lifeline, 4096):
        received += more
    return received.decode(errors="replace")


def _describe(status: int) -> str:
    if status == -signal.SIGKILL:
        return "it was killed (SIGKILL), as happens when memory runs out"
    return (
        f"it got the signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"its exit status was {status}"
    )
