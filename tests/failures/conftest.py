from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest

from support.answers import cold_ids
from support.by_hand import ByHand


@pytest.fixture
def background():
    """Calls a function in a thread, and returns its future."""
    threads = ThreadPoolExecutor(32)
    yield threads.submit
    threads.shutdown(wait=False)


@pytest.fixture
def fresh(request):
    """Makes prompts that no other test has left in a cache. The same arguments give the same prompt."""
    return cache(lambda length, name="": cold_ids(length, f"{request.node.name} {name}"))


class Pair(ByHand):
    """ctx-0 and gen-0, whose pools hold 256 tokens. gen-1 is listed, but not running.

    KV goes by TCP, where a frozen source keeps a transfer in flight. No freeze lasts long enough to be noticed.
    """

    def __init__(self, model, traps):
        config = {
            "kv_cache_config": {"max_tokens": 256, "tokens_per_block": 16},
            "context_servers": {"cache_transceiver_config": {"kv_transfer_timeout_ms": 3000}},  # the lease
        }
        super().__init__(model, config, gen=2)
        self._env = traps.env | {"UCX_TLS": "tcp"}
        self._usual = {}

    def start_worker(self, name, model=None, env=None, **config):
        super().start_worker(name, model, self._env | (env or {}), **config)
        self._usual[name] = not (model or env or config)

    def start_sidecar(self, name, env=None):
        super().start_sidecar(name, self._env)

    def wait_up(self, name, router=None):
        (router or self).wait_for(name, state="ready", pids=str(self.pid(name)))

    def pid(self, name):
        return self.processes[name].pid

    def kill(self, name):
        self.processes[name].popen.kill()
        self.stop(name)

    def mend(self):
        """Undoes what the last test did."""
        self.stop("gen-1")
        self.stop("gen-1 sidecar")
        running = {name for name, process in self.processes.items() if process.popen.poll() is None}
        for name in ("gen-0", "ctx-0"):
            if f"{name} sidecar" not in running:
                self.start_sidecar(name)
            if name not in running or not self._usual[name]:
                self.start_worker(name)
        for name in ("gen-0", "ctx-0"):
            self.wait_for(name, state="ready", pids=str(self.pid(name)), sidecar_pids=str(self.pid(f"{name} sidecar")))


@pytest.fixture(scope="session")
def session_pair(tiny, session_traps):
    with Pair(tiny, session_traps) as pair:
        yield pair


@pytest.fixture
def pair(session_pair, traps):
    session_pair.mend()
    yield session_pair
    traps.release()
    session_pair.wait_clean()
