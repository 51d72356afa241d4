"""How each of our long-running processes starts, logs and ends."""

import gc
import logging
import os
import resource
import signal
import sys
import threading
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, NoReturn

from kvbaton.runtime.logs import start_logging
from kvbaton.setup_error import SetupError

Main = Coroutine[Any, Any, None]

log = logging.getLogger(__name__)

_ORPHAN_GRACE_S = 2.0
HEARTBEAT, HEARTBEAT_S = b"\0", 1.0
# A parent forwards SIGTERM as this signal. systemd sends SIGTERM to every process of a service, and a second SIGTERM
# would end the drain.
DRAIN = signal.SIGUSR1


def run(name: str, start: Callable[[], Main], lifeline: int | None = None) -> NoReturn:
    """Runs the coroutine that `start` makes until SIGINT or SIGTERM cancels it, then ends the process.

    `start` does the slow imports: until it returns there is nothing to clean up, and a signal ends the process at once.
    `lifeline` is a socket to `kvbaton serve`. It gets a heartbeat, and a SetupError is sent there instead of being
    printed. When the other end closes, for whatever reason, this process ends too.
    """
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if os.getpid() == 1:  # as in a container, where Linux drops a signal that has no handler
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda number, _: os._exit(128 + number))
    # Read when numpy and tokenizers load. Their pools would only compete with the kernels' threads.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # its failures reach us as exceptions, and are reported once
    allow_more_sockets()
    if lifeline is not None:
        os.set_inheritable(lifeline, False)
        threading.Thread(target=_end_with_parent, args=(lifeline,), name="lifeline", daemon=True).start()
    try:
        start_logging(name)
        _run_until_signalled(_without_collecting(start), lifeline)
    except SetupError as error:
        if lifeline is None:
            show_error(error)
        else:
            with suppress(OSError):
                os.write(lifeline, str(error).encode(errors="replace"))
        _exit(1)
    except Exception:
        log.exception("stopped by a bug")
        _exit(1)
    _exit(0)


async def terminated() -> None:
    """Returns at the first SIGTERM, so that the caller can drain. A second one cancels the process, as SIGINT does."""
    import asyncio

    loop, told = asyncio.get_running_loop(), asyncio.Event()

    def on_first() -> None:
        told.set()
        loop.add_signal_handler(signal.SIGTERM, signal.raise_signal, signal.SIGINT)

    loop.add_signal_handler(signal.SIGTERM, on_first)
    loop.add_signal_handler(DRAIN, told.set)
    await told.wait()


def show_error(error: SetupError) -> None:
    print("kvbaton: error:", *str(error).splitlines(), file=sys.stderr)


def allow_more_sockets() -> None:
    """Raises the limit on open files. At the usual 1,024, overload would refuse connections and not give a 429."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))


def _without_collecting(start: Callable[[], Main]) -> Main:
    """Runs `start` with the garbage collector off, then freezes what the imports made, so that it is never scanned."""
    gc.disable()
    main = start()
    gc.freeze()
    gc.enable()
    return main


def _run_until_signalled(main: Main, lifeline: int | None) -> None:
    import asyncio  # here, so that `--help` does not pay for it

    import uvloop

    loop = uvloop.new_event_loop()
    asyncio.set_event_loop(loop)
    task = loop.create_task(main)
    for number in (signal.SIGINT, signal.SIGTERM, DRAIN):
        # A second signal must not cut the clean-up short.
        loop.add_signal_handler(number, lambda: task.cancelling() or task.cancel())

    def beat(fd: int) -> None:
        with suppress(OSError):
            os.write(fd, HEARTBEAT)
        loop.call_later(HEARTBEAT_S, beat, fd)

    if lifeline is not None:
        loop.call_soon(beat, lifeline)
    with suppress(asyncio.CancelledError):
        loop.run_until_complete(task)


def _end_with_parent(lifeline: int) -> NoReturn:
    with suppress(OSError):
        os.read(lifeline, 1)  # nothing is ever sent, so this returns at the end of the stream
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(_ORPHAN_GRACE_S)
    os._exit(1)


def _exit(status: int) -> NoReturn:
    """Exits at once. Python's own exit would wait for threads that are downloading or loading weights."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    os._exit(status)
