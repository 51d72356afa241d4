"""Real kvbaton processes on loopback: a whole `kvbaton serve`, or single roles started by hand."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import httpx
import psutil
import pytest
import yaml

from kvbaton.cli.ports import Ports
from kvbaton.runtime.launch import role_command
from support import fork_server

KVBATON = [sys.executable, "-m", "kvbaton"]
PATIENCE_S = 240  # for what must happen: it is there to end a test that hangs, and never to time one
# A busy machine can take longer than the defaults allow over a restart, or over what a test does to a frozen process.
PATIENT = {"worker_wait_ms": 1000 * PATIENCE_S, "freeze_timeout_ms": 1000 * PATIENCE_S}
# Left to itself, a cluster places prefills, fetches and cuts steps by the times that it measures. A test's cluster
# splits every request, fetches all that it can and cuts by rows alone, unless its config has SELF_TUNING or such keys.
PREDICTABLE = {
    "conditional_disagg_config": {"max_local_prefill_length": 0},
    "schedule_style": "context_first",
    "peer_reads": "always",
    "latency_targets": {"tpot_ms": 1000 * PATIENCE_S},
}
SELF_TUNING = dict.fromkeys(PREDICTABLE) | {"peer_reads": "auto"}

# What each of these commands comes to, which for a role saves an `exec`.
_FORKED = {"serve": [*KVBATON, "serve"]} | {role: role_command(role) for role in ("router", "ctx", "gen", "sidecar")}

_running = []
_ports = Ports()


def wait_until(condition, what=None):
    """Returns the first true value of `condition()`."""
    deadline = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {PATIENCE_S} s for {what or condition}"
        time.sleep(0.05)
    return value


def free_port():
    """A loopback port that stays out of the system's hands, also while its server restarts."""
    return _ports.claim("127.0.0.1", 0, "a test")


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def run_kvbaton(*arguments, env=None, input=None):
    """Runs a command to its end."""
    return subprocess.run(
        [*KVBATON, *map(str, arguments)],
        env=os.environ | (env or {}),
        input=input,
        capture_output=True,
        text=True,
        timeout=PATIENCE_S,
    )


def running_logs():
    """(title, the end of its log) for each process that is running, for the report of a failed test."""
    return [(f"kvbaton {process.arguments[0]} ({process.pid})", process.log[-6000:]) for process in _running]


def with_descendants(pid):
    try:
        process = psutil.Process(pid)
        family = [process, *process.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []
    return family + [each for child in fork_server.children(pid) for each in with_descendants(child)]


class Process:
    """`kvbaton ARGUMENTS [-c CONFIG]` in the background, for the length of a `with`.

    A worker by hand is `Process("gen", model, "--listen", address)` beside `Process("sidecar", address)`.
    It is forked if `support.fork_server` is running. A test of how processes start, or of what /proc says of them,
    passes `forked=False`.
    """

    command = KVBATON

    def __init__(self, *arguments, config=None, env=None, forked=True):
        self.arguments = [str(argument) for argument in arguments]
        self.config = config
        self._env = env or {}
        self._forked = forked and fork_server.folder and self.command == KVBATON and self.arguments[0] in _FORKED

    def __enter__(self):
        self._folder = tempfile.TemporaryDirectory(prefix="kvbaton-test-")
        self._log_file = Path(self._folder.name, "log")
        self._final_log = None
        start, command = subprocess.Popen, [*self.command, *self.arguments]
        if self._forked:
            start, command = fork_server.Forked, [*_FORKED[self.arguments[0]], *self.arguments[1:]]
        if self.config is not None:
            command += ["-c", str(self.write_config(self.config))]
        with self._log_file.open("wb") as log:
            self.popen = start(
                command, env=os.environ | self._env, stdin=subprocess.DEVNULL, stdout=log, stderr=log, process_group=0
            )
        self.pid = self.popen.pid
        # Its input ends when this process does, even by SIGKILL. The children of `serve` then follow their parent.
        last_act = f"read _; kill -KILL {self.pid}"
        self._reaper = subprocess.Popen(["sh", "-c", last_act], stdin=subprocess.PIPE, process_group=0)
        _running.append(self)
        return self

    def __exit__(self, kind, *_):
        family = self.family()
        for process in family:  # a test may have left one frozen
            with suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGCONT)
        self.popen.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.popen.wait(20)
        for process in filter(is_alive, family):
            process.kill()
        self._reaper.kill()
        self._reaper.communicate()
        self.popen.wait()
        _running.remove(self)
        self._final_log = self.log
        self._folder.cleanup()
        if kind is not None:
            print(f"--- kvbaton {' '.join(self.arguments)}\n{self.log}")

    def write_config(self, config):
        file = Path(self._folder.name, "config.yaml")
        dumper = type("Dumper", (yaml.SafeDumper,), {})
        dumper.add_multi_representer(Path, lambda dumper, path: dumper.represent_str(str(path)))
        file.write_text(yaml.dump(config, Dumper=dumper))
        return file

    @property
    def log(self):
        """All that it and its children have printed."""
        return self._log_file.read_text(errors="replace") if self._final_log is None else self._final_log

    def family(self):
        """The process and its descendants."""
        return with_descendants(self.pid) if self.popen.poll() is None else []

    def wait_for_log(self, pattern):
        def found():
            ended = self.popen.poll() is not None
            match = re.search(pattern, self.log)
            assert match or not ended, f"kvbaton {self.arguments[0]} ended with {self.popen.returncode}:\n{self.log}"
            return match

        return wait_until(found, f"{pattern!r} in the log")


class Router:
    """A client of a running router."""

    def __init__(self, url):
        self.url = url  # without /v1

    @cached_property
    def http(self):
        return httpx.Client(base_url=self.url, timeout=PATIENCE_S, trust_env=False)

    @cached_property
    def openai(self):
        from openai import OpenAI  # slow to import, and many tests do without

        return OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0, timeout=PATIENCE_S)

    def workers(self):
        return self.http.get("/cluster_info").raise_for_status().json()["workers"]

    def worker(self, name):
        return {worker["id"]: worker for worker in self.workers()}[name]

    def wait_for(self, name, **fields):
        """Waits until /cluster_info says these things of a worker, and returns all that it says."""

        def matches():
            with suppress(httpx.TransportError):
                worker = self.worker(name)
                return worker if all(want in str(worker[key]) for key, want in fields.items()) else None

        return wait_until(matches, f"{name} to show {fields}")

    def wait_ready(self):
        def ready():
            with suppress(httpx.TransportError):
                return all(worker["state"] == "ready" for worker in self.workers())

        wait_until(ready, "every worker to be ready")

    def wait_clean(self, timeout=45):
        """Waits until no worker has a block in use, but not so long that a forgotten lease would lapse."""
        deadline = time.monotonic() + timeout
        while held := {worker["id"]: worker["blocks_in_use"] for worker in self.workers() if worker["blocks_in_use"]}:
            assert time.monotonic() < deadline, f"blocks still in use after {timeout} s: {held}"
            time.sleep(0.05)


class Cluster(Process, Router):
    """`kvbaton serve` on free ports, ready to answer for the length of a `with`.

    `config` holds the keys of a config file. `url`, `grpc_address` and `model`, the served name, are set on entry.
    """

    def __init__(self, model, config=None, env=None, forked=True):
        # Many clusters run side by side, so by default none sizes its pools by the memory that is free.
        pool = (config or {}).get("kv_cache_config") or {}
        config = PATIENT | PREDICTABLE | (config or {}) | {"kv_cache_config": {"max_tokens": 16384} | pool}
        super().__init__("serve", model, "--port=0", "--grpc-port=0", config=config, env=env, forked=forked)

    def __enter__(self):
        super().__enter__()
        try:
            greeting = r"kvbaton is serving (.*) on \d+ ctx.*\n +OpenAI API +(\S+)/v1\n +gRPC +(\S+)\n"
            self.model, self.url, self.grpc_address = self.wait_for_log(greeting).groups()
        except BaseException:
            few_gpus = re.search("a worker of .* needs a GPU for each.*", self.log)
            self.__exit__(*sys.exc_info())
            if few_gpus:
                pytest.skip(few_gpus[0])
            raise
        return self

    def child(self, name):
        """The process that is now `router`, or for example `gen-0` or `gen-0 sidecar`."""
        if name == "router":
            [router] = [process for process in self.family() if "kvbaton_router" in process.cmdline()]
            return router
        worker, _, sidecar = name.partition(" ")
        return psutil.Process(self.worker(worker)["sidecar_pids" if sidecar else "pids"][0])

    def wait_whole(self):
        """Waits until every worker is ready, and has a sidecar that runs."""

        def whole():
            with suppress(httpx.TransportError, psutil.NoSuchProcess):
                return all(
                    w["state"] == "ready" and not w["detail"] and is_alive(psutil.Process(w["sidecar_pids"][0]))
                    for w in self.workers()
                )

        wait_until(whole, "every worker and sidecar to be back")
