"""A grammar process, as the worker's event loop sees it."""

import asyncio
import os
import pickle
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from multiprocessing.reduction import send_handle
from typing import Any, Self

from kvbaton.errors import RequestError, Unavailable
from kvbaton.v1.job_pb2 import Failure
from kvbaton_engine.grammar.hosting.messages import Setup

# A process that takes this long over one reply gets a lower priority from then on, so that steps keep their cores.
_SLOW_S, _SLOW_NICENESS = 0.1, 10
_LENGTH_BYTES = 4  # before each message, as multiprocessing's Connection frames them
_ROOT_COMMAND = [sys.executable, "-P", "-m", "kvbaton_engine.grammar.hosting"]


class _ClosingAtEof(asyncio.StreamReaderProtocol):
    """Closes the socket at EOF.

    A plain stream stays half open, which would leak a descriptor if an idle process died.
    """

    def eof_received(self) -> bool:
        super().eof_received()
        return False


class GrammarProcess:
    def __init__(self, reader: asyncio.StreamReader, transport: asyncio.Transport) -> None:
        self._reader, self._transport = reader, transport
        self._pid: int | None = None
        self._forking = asyncio.Lock()  # one socket at a time, so that sending it never blocks

    @classmethod
    async def start_root(cls, setup: Setup) -> Self:
        ours, theirs = socket.socketpair()
        with theirs:
            root = subprocess.Popen(_ROOT_COMMAND, stdin=theirs.fileno(), start_new_session=True)
        threading.Thread(target=root.wait, name="grammar-reaper", daemon=True).start()
        return await cls._greet(ours, setup)

    async def fork(self) -> Self:
        async with self._forking:
            ours, theirs = socket.socketpair()
            with theirs, suppress(OSError):  # if this process has gone, the new socket reads as closed
                if self.alive:
                    send_handle(self._transport.get_extra_info("socket"), theirs.fileno(), self._pid)
            return await self._greet(ours)

    @property
    def alive(self) -> bool:
        return not self._transport.is_closing()

    def send(self, message: object) -> None:
        if self.alive:
            body = pickle.dumps(message)
            self._transport.write(len(body).to_bytes(_LENGTH_BYTES) + body)

    async def receive(self) -> Any:
        """Returns the next message. Raises the process's own Failure, or Unavailable if it has ended without one."""
        slow = asyncio.get_running_loop().call_later(_SLOW_S, self._lower_priority)
        try:
            length = int.from_bytes(await self._reader.readexactly(_LENGTH_BYTES))
            message = pickle.loads(await self._reader.readexactly(length))
        except (EOFError, OSError):
            raise Unavailable("a grammar process was lost") from None
        finally:
            slow.cancel()
        if isinstance(message, Failure):
            raise RequestError.from_failure(message)
        return message

    def close(self) -> None:
        """Closes the socket, which makes the process's parent kill it, whatever it is doing."""
        self._transport.abort()

    @classmethod
    async def _greet(cls, ours: socket.socket, setup: Setup | None = None) -> Self:
        reader, loop = asyncio.StreamReader(), asyncio.get_running_loop()
        transport, _ = await loop.create_unix_connection(lambda: _ClosingAtEof(reader), sock=ours)
        process = cls(reader, transport)
        try:
            if setup:
                process.send(setup)
            process._pid = await process.receive()
        except BaseException:
            process.close()
            raise
        return process

    def _lower_priority(self) -> None:
        if self._pid:
            with suppress(OSError):
                os.setpriority(os.PRIO_PROCESS, self._pid, _SLOW_NICENESS)
