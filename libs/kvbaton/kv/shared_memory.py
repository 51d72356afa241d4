"""How a worker and its sidecar come to share a KV pool: one message each way over a Unix socket.

The sidecar's reply carries a file descriptor for a pool in host memory, or a CUDA IPC handle for one on a GPU.
"""

import asyncio
import logging
import os
import struct
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from mmap import mmap
from pathlib import Path
from socket import AF_UNIX, recv_fds, send_fds
from socket import socket as Socket

from google.protobuf.message import Message

from kvbaton.kv.gpu_memory import Gpu, GpuMemory
from kvbaton.setup_error import SetupError
from kvbaton.v1.transfer_pb2 import AttachRequest, AttachResponse, GpuPool

logger = logging.getLogger(__name__)

_LENGTH = struct.Struct("<H")
_RETRY_SECONDS = 0.05
_QUIET_ATTEMPTS = 200


def allocate(size: int) -> int:
    """Returns the descriptor of an unnamed file of `size` zero bytes. A page costs nothing until it is touched."""
    if sys.platform == "linux":
        fd = os.memfd_create("kvbaton-kv-pool")
    else:
        fd, path = tempfile.mkstemp(prefix="kvbaton-kv-pool-")
        Path(path).unlink()
    try:
        os.ftruncate(fd, size)
    except BaseException:
        os.close(fd)
        raise
    return fd


class Connection:
    """Either end of the socket. It stays open after the exchange, so that each side notices when the other exits."""

    def __init__(self, socket: Socket) -> None:
        socket.setblocking(False)
        self._socket = socket
        self._readable = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._watched = False

    def send(self, message: Message, fd: int | None = None) -> None:
        data = message.SerializeToString()
        send_fds(self._socket, [_LENGTH.pack(len(data)) + data], [] if fd is None else [fd])

    async def receive(self, message: Message) -> int | None:
        """Fills in `message`, and returns any descriptor that came with it. Raises ConnectionError once closed."""
        fds: list[int] = []
        try:
            (length,) = _LENGTH.unpack(await self._read(_LENGTH.size, fds))
            message.ParseFromString(await self._read(length, fds))
            return fds.pop() if fds else None
        finally:
            for fd in fds:
                os.close(fd)

    async def closed(self) -> None:
        """Returns when either end has closed."""
        with suppress(ConnectionError):
            while True:
                await self._read(1, [])

    def close(self) -> None:
        self._wake()
        self._socket.close()

    async def _read(self, size: int, fds: list[int]) -> bytes:
        data = b""
        while len(data) < size:
            if self._socket.fileno() < 0:
                raise ConnectionAbortedError
            try:
                part, received, _, _ = recv_fds(self._socket, size - len(data), 1)
            except BlockingIOError:
                await self._until_readable()
                continue
            if not part:
                raise ConnectionResetError
            for fd in received:
                os.set_inheritable(fd, False)
            fds += received
            data += part
        return data

    async def _until_readable(self) -> None:
        if not self._watched:
            self._watched = True
            self._readable.clear()
            self._loop.add_reader(self._socket.fileno(), self._wake)
        await self._readable.wait()

    def _wake(self) -> None:
        if self._watched:
            self._watched = False
            self._loop.remove_reader(self._socket.fileno())
        self._readable.set()


@dataclass(frozen=True)
class Attachment:
    """A worker's connection to its sidecar. The worker owns `pool_fd`, and offers it to a restarted sidecar."""

    response: AttachResponse
    pool_fd: int | None  # None for a pool on a GPU
    _connection: Connection

    @property
    def pool(self) -> int | GpuPool:
        return self.response.gpu_pool if self.pool_fd is None else self.pool_fd

    async def closed(self) -> None:
        """Returns when the sidecar has gone. No byte of any pull lands after that."""
        await self._connection.closed()

    def close(self) -> None:
        """Disconnects from the sidecar. `pool_fd` stays open."""
        self._connection.close()


def map_pool(pool: int | GpuPool) -> mmap | GpuMemory:
    """Opens `Attachment.pool` in whichever process computes with it."""
    return mmap(pool, 0) if isinstance(pool, int) else Gpu(pool.gpu).open(pool.ipc_handle, pool.pool_bytes)


async def attach(socket: Path, request: AttachRequest, pool_fd: int | None = None) -> Attachment:
    """Waits for the sidecar at `socket`, and gets a pool from it. Given `pool_fd`, has it adopt that pool instead."""
    attempts = 0
    while True:
        try:
            return await _attach_once(socket, request, pool_fd)
        except (FileNotFoundError, ConnectionError, BlockingIOError):
            attempts += 1
            if attempts == _QUIET_ATTEMPTS:
                logger.warning("still waiting for a sidecar at %s", socket)
            await asyncio.sleep(_RETRY_SECONDS)
        except OSError as error:
            raise SetupError(f"cannot reach the sidecar at {socket}: {error}") from None


async def _attach_once(path: Path, request: AttachRequest, pool_fd: int | None) -> Attachment:
    with ExitStack() as on_failure:
        socket = Socket(AF_UNIX)
        connection = Connection(socket)
        on_failure.callback(connection.close)
        socket.connect(str(path))
        connection.send(request, pool_fd)
        response = AttachResponse()
        received = await connection.receive(response)
        fd = received if pool_fd is None else pool_fd
        if response.error or (fd is None and not response.HasField("gpu_pool")):
            raise SetupError(f"the sidecar at {path} gave no pool: {response.error or 'its descriptor was lost'}")
        on_failure.pop_all()
        return Attachment(response, fd, connection)


@contextmanager
def listen_for_workers(path: Path) -> Iterator[Socket]:
    """The sidecar's listening socket. Whoever can connect gets the pool, so only this user can."""
    with Socket(AF_UNIX) as listener:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            _remove_if_stale(path)
            listener.bind(str(path))
            path.chmod(0o600)  # nobody can connect before listen
        except OSError as error:
            raise SetupError(f"cannot listen on {path}: {error}") from None
        try:
            listener.listen()
            listener.setblocking(False)
            yield listener
        finally:
            path.unlink(missing_ok=True)


def _remove_if_stale(path: Path) -> None:
    if not path.exists():
        return
    if not path.is_socket() and path.stat().st_size:
        raise SetupError(f"cannot listen on {path}: it is not a socket")
    with Socket(AF_UNIX) as probe:
        probe.settimeout(1)
        try:
            probe.connect(str(path))
        except ConnectionRefusedError:
            path.unlink()
            return
    raise SetupError(f"another sidecar is listening on {path}")
