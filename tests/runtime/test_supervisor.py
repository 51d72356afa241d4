"""The supervisor, with children that misbehave in ways that the real roles should not."""

import asyncio
import os
import re
import sys
import threading

import psutil
import pytest

from kvbaton.cli.ports import Ports
from kvbaton.runtime import supervisor
from kvbaton.runtime.supervisor import Child, Supervisor
from kvbaton.setup_error import SetupError


def supervise(tiers, until_ready):
    return Supervisor(freeze_s=5).run(tiers, until_ready)


def child(script, *arguments):
    return Child("child", [sys.executable, "-c", script, *map(str, arguments)])


async def test_a_child_that_keeps_dying_is_restarted_ever_more_slowly(caplog):
    running = asyncio.create_task(supervise([[child("exit(3)")]], lambda: asyncio.sleep(0)))
    while len(caplog.messages) < 3:
        await asyncio.sleep(0.05)
    running.cancel()
    await asyncio.wait([running])
    waits = [re.search(r"exit status was 3; restarting it in (\S+) s", message)[1] for message in caplog.messages]
    assert waits[:3] == ["0.1", "0.2", "0.4"]


async def test_a_failed_start_ends_even_a_child_that_ignores_signals(tmp_path, monkeypatch):
    monkeypatch.setattr(supervisor, "_EXIT_S", 0.1)
    flag = tmp_path / "pid"
    deaf = "import os, signal, sys, time; signal.signal(signal.SIGINT, signal.SIG_IGN); "
    deaf += "os.symlink(str(os.getpid()), sys.argv[1]); time.sleep(600)"
    failing = "import os, sys, time\nwhile not os.path.islink(sys.argv[1]): time.sleep(0.01)\nexit(3)"
    with pytest.raises(SetupError, match="child could not start: its exit status was 3"):
        await supervise([[child(deaf, flag)], [child(failing, flag)]], asyncio.Event().wait)
    assert not psutil.pid_exists(int(flag.readlink().name))


SLOW_TO_DRAIN = """
import os, signal, sys, time
from kvbaton.runtime.process import DRAIN

signal.pthread_sigmask(signal.SIG_BLOCK, [DRAIN])
os.mkdir(sys.argv[1])
signal.sigwait([DRAIN])
time.sleep(0.5)
os.rmdir(sys.argv[1])
"""


async def test_a_drain_takes_as_long_as_the_child_needs(tmp_path, monkeypatch):
    async def started():
        while not (tmp_path / "busy").exists():
            await asyncio.sleep(0.05)

    monkeypatch.setattr(supervisor, "_EXIT_S", 0)
    monkeypatch.setattr(supervisor.process, "terminated", started)
    await supervise([[child(SLOW_TO_DRAIN, tmp_path / "busy")]], started)
    assert not (tmp_path / "busy").exists()


def test_one_port_cannot_serve_two_purposes():
    with Ports() as ports:
        port = ports.claim("127.0.0.1", 0, "--port")
        with pytest.raises(SetupError, match="--port and --grpc-port both name"):
            ports.claim("127.0.0.1", port, "--grpc-port")


async def test_a_child_starts_while_another_thread_sets_variables():
    over = threading.Event()

    def churn():
        names = [f"KVBATON_TEST_{number}" for number in range(500)]
        while not over.is_set():
            os.environ.update(dict.fromkeys(names, ""))
            for name in names:
                del os.environ[name]

    churning = asyncio.create_task(asyncio.to_thread(churn))
    try:
        for _ in range(20):
            with pytest.raises(SetupError, match="its exit status was 0"):
                await Supervisor(60).run_as_one([Child("true", ["true"])])
    finally:
        over.set()
        await churning
