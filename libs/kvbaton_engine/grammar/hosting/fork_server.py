"""Forks a child for each socket that the worker sends, and kills the child when the worker closes its end."""

import os
import select
import signal
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import NoReturn

from grpc import StatusCode

from kvbaton.errors import InvalidRequest, RequestError

Work = Callable[[Connection], None]

# Why the grammar is to blame, by the signal that ended its process. After any other end, the request is retried.
_OVER_BUDGET = {
    signal.SIGPROF: "it takes too much CPU time",
    signal.SIGABRT: "it takes too much memory",  # how Rust and C++ end when an allocation fails
    signal.SIGSEGV: "it is nested too deeply, or takes too much memory",
}


@dataclass(frozen=True)
class _Child:
    pid: int
    socket: Connection  # a copy of its end, on which to see the worker hang up
    sentinel: int  # a pipe that closes when it ends

    def end(self) -> None:
        os.kill(self.pid, signal.SIGKILL)
        _, status = os.waitpid(self.pid, 0)
        with self.socket, suppress(OSError):
            if os.WIFSIGNALED(status) and (cause := _OVER_BUDGET.get(signal.Signals(os.WTERMSIG(status)))):
                self.socket.send(InvalidRequest(f"cannot enforce the grammar: {cause}").to_failure())
        os.close(self.sentinel)


def serve_forks(control: Connection, work: Work) -> None:
    """Runs `work` in a new child for each socket that arrives on `control`. Returns when the worker closes that."""
    children: dict[int, _Child] = {}  # by socket, and again by sentinel
    events = select.poll()
    events.register(control, select.POLLIN)
    while True:
        (ready, _), *_ = events.poll()
        if child := children.get(ready):
            for fd in (child.socket.fileno(), child.sentinel):
                events.unregister(fd)
                del children[fd]
            child.end()
            continue
        try:
            child = _fork(Connection(recv_handle(control)), work)
        except (EOFError, ConnectionError):
            return
        for fd in (child.socket.fileno(), child.sentinel):
            events.register(fd, select.POLLHUP)
            children[fd] = child


def _fork(socket: Connection, work: Work) -> _Child:
    sentinel, held = os.pipe()
    if (pid := os.fork()) == 0:
        _close_all_but(socket.fileno(), held)
        _run(work, socket)
    os.close(held)
    return _Child(pid, socket, sentinel)


def _close_all_but(*kept: int) -> None:
    """Closes inherited descriptors, since a copy of another process's socket or sentinel would hide its exit."""
    first = 3
    for fd in [*sorted(kept), os.sysconf("SC_OPEN_MAX")]:
        os.closerange(first, fd)
        first = fd + 1


def _run(work: Work, socket: Connection) -> NoReturn:
    try:
        socket.send(os.getpid())
        work(socket)
    except (EOFError, ConnectionError):
        pass
    except MemoryError:
        os.abort()
    except BaseException as error:  # a bug, or a panic in Rust
        traceback.print_exc()
        with suppress(OSError):
            socket.send(RequestError(StatusCode.INTERNAL, f"the grammar engine failed: {error}").to_failure())
    os._exit(0)
