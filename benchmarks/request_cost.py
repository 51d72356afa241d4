"""What each heavy request adds to each process's memory, and how long it holds an event loop.

    make request-cost [ARGS='--only "truncated cjk" --scales 1']

The requests are those of tests/support/heavy.py. It needs Linux, and exits with 1 if a request passes a bound.
"""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import httpx
import orjson
import psutil

import kvbaton
from support.checkpoints import make_checkpoint_with_real_tokenizer
from support.cluster import Cluster, is_alive
from support.costs import MB, LoopTimers, added_memory
from support.heavy import HEAVY, Request, chat

MOST_BYTES, MOST_HOLD_S = 300 * MB, 0.1
# A process that has kept this much could serve the next request from it, and so seem to add nothing.
KEPT_BYTES = 40 * MB
ALSO_BY_GRPC = ["truncated cjk", "scored echo", "many messages", "tool arguments"]
COLUMNS = {
    "router": ["router"],
    "ctx": ["ctx-0"],
    "gen": ["gen-0"],
    "sidecars": ["ctx-0 sidecar", "gen-0 sidecar"],
}

Send = Callable[[Cluster, Request, float], str]


def by_http(cluster: Cluster, request: Request, patience_s: float) -> str:
    content, deadline = orjson.dumps(request.body), time.monotonic() + patience_s
    with (
        suppress(httpx.TimeoutException),
        cluster.http.stream("POST", request.path, content=content, timeout=patience_s) as response,
    ):
        if response.status_code != 200:
            return f"{response.status_code}: {orjson.loads(response.read())['error']['message']}"
        end = b""
        for piece in response.iter_bytes():
            end = end[-1000:] + piece
            if time.monotonic() > deadline:
                return "hung up on"
        _, failed, error = end.partition(b'data: {"error":')
        return f"failed: {error.decode()}" if failed else "answered"
    return "hung up on"


def by_grpc(cluster: Cluster, request: Request, patience_s: float) -> str:
    fields = dict(request.body)
    if isinstance(fields.get("prompt"), list):
        fields.update(tokens=fields.pop("prompt"), top_logprobs=fields.pop("logprobs"))
    with kvbaton.Client(cluster.grpc_address) as client:
        try:
            client.generate(**fields, timeout=patience_s)
        except kvbaton.RequestError as error:
            return f"{error.status.name}: {error.message}"
    return "answered"


class Rig:
    def __init__(self, cluster: Cluster, timers: LoopTimers, options: argparse.Namespace) -> None:
        self._cluster, self._timers, self._options = cluster, timers, options
        self._roles = {cluster.child(name): column for column, names in COLUMNS.items() for name in names}
        # What any first request with a grammar sets up is not the cost of a heavy one.
        by_http(cluster, chat([{"role": "user", "content": "Warm up."}], guided_regex="a+", max_tokens=4), 60)
        self._at_rest = {process: process.memory_info().rss for process in self._roles}

    def is_fresh(self) -> bool:
        return all(
            is_alive(process) and process.memory_info().rss < rss + KEPT_BYTES for process, rss in self._at_rest.items()
        )

    def measure(self, send: Send, request: Request) -> tuple[str, bool]:
        """The figures, and whether they are within the bounds."""
        began = time.monotonic()
        with added_memory(self._cluster.family) as added:
            outcome = send(self._cluster, request, self._options.patience)
            seconds = time.monotonic() - began
            self._cluster.wait_clean()
        memory = dict.fromkeys([*COLUMNS, "children"], 0)
        for process, size in added.items():
            column = self._roles.get(process, "children")
            memory[column] = max(memory[column], size)
        hold, holder = max((self._hold(process, began), column) for process, column in self._roles.items())
        if not all(map(is_alive, self._roles)):
            return f"a process ended; {outcome}", False
        figures = "".join(f"{size / MB:9.0f}" for size in memory.values())
        figures += f"{1000 * hold:7.0f} {holder if hold else '':9}{seconds:5.1f}  {outcome:.100}"
        return figures, max(memory.values()) <= MOST_BYTES and hold <= MOST_HOLD_S

    def _hold(self, process: psutil.Process, since: float) -> float:
        return self._timers.longest_hold(process, since, self._options.cpu_time)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", help="by default a tiny random one, so that the rest is what shows")
    parser.add_argument("--only", nargs="+", choices=HEAVY, default=list(HEAVY), metavar="NAME")
    parser.add_argument("--scales", nargs="+", type=float, default=[1, 10])
    parser.add_argument("--patience", type=float, default=15, help="seconds until the client hangs up")
    parser.add_argument("--cpu-time", action="store_true", help="time holds by the process's CPU, on a busy machine")
    options = parser.parse_args()
    os.environ["UCX_NET_DEVICES"] = "lo"

    cases = [(name, "", by_http) for name in options.only]
    cases += [(name, ", gRPC", by_grpc) for name in options.only if name in ALSO_BY_GRPC]
    todo = [(*case, scale) for case in cases for scale in options.scales]
    print(f"{'':28}{'MB added, at the peak':>45}{'longest hold':>17}")
    print(f"{'request':23}scale" + "".join(f"{name:>9}" for name in [*COLUMNS, "children"]) + f"{'ms':>7}{'s':>15}")
    over = 0
    with tempfile.TemporaryDirectory() as folder:
        model = options.model or make_checkpoint_with_real_tokenizer(Path(folder, "tiny"), max_position_embeddings=8192)
        timers = LoopTimers(Path(folder))
        env = timers.env | ({} if options.model else {"KVBATON_CACHE": f"{folder}/cache"})
        while todo:
            with Cluster(model, {"kv_cache_config": {"max_tokens": 65536}}, env) as cluster:
                rig = Rig(cluster, timers, options)
                while todo and rig.is_fresh():
                    name, api, send, scale = todo.pop(0)
                    figures, within = rig.measure(send, HEAVY[name](scale))
                    print(f"{name + api:23}{scale:5g}{figures}{'' if within else '  <- OVER'}", flush=True)
                    over += not within
    print(f"\n{over} over {MOST_BYTES / MB:.0f} MB or {1000 * MOST_HOLD_S:.0f} ms")
    return 1 if over else 0


if __name__ == "__main__":
    sys.exit(main())
