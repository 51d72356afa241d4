"""`make soak`: mixed traffic on 2 ctx and 2 gen, while they are killed, frozen and drained, and their disk is damaged.

Every ordinary answer must have the bits of one plain worker's, while one more client sends only heavy requests.
The seed fixes the requests and the faults, but not how they interleave.
Memory and descriptors are read at rest, after a warm-up and the first fifth of the run, and at its end.
"""

import argparse
import os
import random
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import psutil

from support.answers import ask, body, ids, stream, together
from support.checkpoints import smol_folder
from support.cluster import SELF_TUNING, Cluster, is_alive, wait_until
from support.drafts import ngram
from support.heavy import HEAVY
from support.telemetry import Metrics

CLIENTS = 6
HANG_UPS = 0.2
HEAVY_SCALE = 0.1  # at which the longest prompts fit the pools
HEAVY_PATIENCE_S = 8  # after which the heavy client hangs up
FAULT_EVERY_S = 20
NAP_S = 7  # past the 5 seconds after which routers give up on a process, short of the 10 after which `serve` does
WORKERS = ["ctx-0", "ctx-1", "gen-0", "gen-1"]
# A restart would hide a leak. So these are frozen, and lose their sidecars, but are never killed.
ELDERS = ["ctx-0", "gen-0"]
FLAT_MEMORY, FLAT_DESCRIPTORS = 1.10, 4  # the most growth that counts as none: a ratio, and a number
# glibc keeps tens of megabytes that it has freed for each thread, and they would look like a leak.
RETURN_FREED_MEMORY = {"MALLOC_ARENA_MAX": "1", "MALLOC_MMAP_THRESHOLD_": "65536", "MALLOC_TRIM_THRESHOLD_": "65536"}
STEP_ROWS = 64
CONFIG = SELF_TUNING | {
    "freeze_timeout_ms": 5000,
    "worker_wait_ms": 30_000,
    "max_num_tokens": STEP_ROWS,
    "context_servers": {"num_instances": 2},
    "generation_servers": {"num_instances": 2} | ngram(),
    # Too small to keep every prompt, so that prefills and transfers never die down.
    "kv_cache_config": {"max_tokens": 1024, "tokens_per_block": 16},
}
# Each is larger than a pool, but too small for all the prompts, so that both keep evicting.
TIERS = {"host_cache_size": 40_000_000, "disk_cache_size": 64_000_000}

PREFIXES = [
    "",
    "You keep the records of a small harbour. Each entry names a ship, its cargo and the day on which it sailed. ",
    "Red, green, blue. Red, green, blue. Red, green, blue. Go on in the same way, whatever is said next. ",
]
SUBJECTS = ["a lighthouse", "the tides", "a night train", "sourdough", "a chess opening", "bees", "an old map"]
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "year": {"type": "integer"}, "notes": {"type": "string"}},
    "required": ["name", "year", "notes"],
}
STYLES = [
    {},
    {"temperature": 0.8},
    {"temperature": 1.1, "top_p": 0.9, "top_k": 40, "n": 2},
    {"temperature": 0.7, "repetition_penalty": 1.2, "frequency_penalty": 0.3, "logprobs": None},
    {"guided_json": SCHEMA},
    {"guided_json": SCHEMA, "temperature": 0.9},
    {"guided_regex": r"( [a-z]{2,8}){10,20}\.", "temperature": 0.6},
    {"stop": ["\n\n"], "temperature": 0.5},
]


def make_requests(rng, count=32):
    return [
        {
            "prompt": f"{rng.choice(PREFIXES)}Entry {rng.randrange(10**6)}. Here is a note on {rng.choice(SUBJECTS)}:",
            "seed": rng.randrange(2**31),
            "max_tokens": rng.randint(16, 64),
            "always_split": i % 3 > 0,  # left to itself, the router would hand few of these short prompts off
            **STYLES[i % len(STYLES)],
        }
        for i in range(count)
    ]


def make_faults(rng):
    """(what to do, to whom)."""
    victims = [name + part for name in WORKERS for part in ("", " sidecar")]
    faults = [("freeze and wake", victim) for victim in victims]
    faults += [(fault, victim) for fault in ("kill", "freeze") for victim in victims if victim not in ELDERS]
    faults += [("drain", name) for name in ("ctx-1", "gen-1", "gen-1")]
    faults += [("kill", f"{name} grammars") for name in ELDERS]
    faults += [("damage", "the disk")] * 2
    return shuffled_for_ever(rng, faults)


def shuffled_for_ever(rng, items):
    """Each one before any comes again."""
    while True:
        yield from rng.sample(items, len(items))


class Soak:
    def __init__(self, cluster, cases, rng, disk):
        self.disk = disk
        self.answers, self.heavy, self.faults, self.leaked = Counter(), Counter(), Counter(), 0
        self._cluster, self._cases, self._rng = cluster, cases, rng
        self._plan = make_faults(random.Random(rng.random()))
        self._heavy = shuffled_for_ever(random.Random(rng.random()), list(HEAVY))
        self._counting = threading.Lock()

    def warm_up(self):
        """Has each worker run a step with logits in every row, or the first such step would look like a leak.

        A step's buffers take memory only as they are first written, and a row of logits is 0.2 MB.
        """
        scored = {"prompt": [ids(STEP_ROWS, i) for i in range(4)], "echo": True, "logprobs": 1, "always_split": True}
        crowd = {"prompt": [ids(2, i) for i in range(4)], "n": STEP_ROWS, "temperature": 1, "max_tokens": 6}
        for request in (scored | {"max_tokens": 1}, crowd | {"ignore_eos": True}):
            self._cluster.http.post("/v1/completions", json=request).raise_for_status()

    def run(self, faults):
        """Traffic for the time of so many faults. Returns the footprint at rest of each process that lives on."""
        over = threading.Event()
        with ThreadPoolExecutor(CLIENTS + 1) as threads:
            clients = [threads.submit(self._client, random.Random(self._rng.random()), over) for _ in range(CLIENTS)]
            clients.append(threads.submit(self._heavy_client, over))
            try:
                for fault, victim in islice(self._plan, faults):
                    end = time.monotonic() + FAULT_EVERY_S
                    time.sleep(FAULT_EVERY_S / 4)
                    self._strike(fault, victim)
                    time.sleep(max(0, end - time.monotonic()))
            finally:
                over.set()
        for client in clients:
            client.result()
        with suppress(AssertionError):
            self._cluster.wait_clean()
        self.leaked = max(self.leaked, sum(worker["blocks_in_use"] for worker in self._cluster.workers()))
        return {name: footprint(self._cluster.child(name)) for name in ("router", *ELDERS)}

    def _strike(self, fault, victim):
        print(f"{time.strftime('%H:%M:%S')} {fault} {victim}; so far {dict(self.answers)}", flush=True)
        self.faults[fault] += 1
        if victim == "the disk":
            for block in list(self.disk.glob("*/*.kv"))[::3]:
                with suppress(FileNotFoundError), block.open("r+b") as file:
                    file.seek(100)
                    file.write(b"not what was stored")
            return
        if victim.endswith(" grammars"):
            for process in self._cluster.child(victim.split()[0]).children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            return
        process = self._cluster.child(victim)
        if fault == "kill":
            process.kill()
        elif fault == "drain":
            process.terminate()
        else:
            process.suspend()
        if fault == "freeze and wake":
            time.sleep(NAP_S)
            process.resume()
        else:
            wait_until(lambda: not is_alive(process), f"serve to end {victim}")
        self._cluster.wait_whole()

    def _client(self, rng, over):
        while not over.is_set():
            request, expected = rng.choice(self._cases)
            streamed, patience = rng.random() < 0.5, rng.random()
            try:
                if rng.random() < HANG_UPS:
                    self._hang_up(request, streamed, patience)
                    outcome = "hang-ups"
                elif (reply := ask(self._cluster, **request, stream=streamed)) == expected:
                    outcome = "same"
                else:
                    outcome = "changed"
                    print(f"changed: {request}\n  expected {expected}\n  got {reply}")
            except (AssertionError, httpx.HTTPError) as error:
                outcome = "errors"
                print(f"error: {request}\n  {error!r}")
                over.wait(1)
            with self._counting:
                self.answers[outcome] += 1

    def _heavy_client(self, over):
        """It may be refused, but only for a fault of its own. It sends every kind before the first reading at rest."""
        while not (over.wait(1) and self.heavy.total() >= len(HEAVY)):
            path, request = HEAVY[name := next(self._heavy)](HEAVY_SCALE)
            try:
                response = self._cluster.http.post(path, json=request, timeout=HEAVY_PATIENCE_S)
            except httpx.ReadTimeout:
                self.heavy["hung up"] += 1
                continue
            outcome = {200: "answered", 400: "refused", 413: "refused"}.get(response.status_code, "errors")
            self.heavy[outcome] += 1
            if outcome == "errors":
                print(f"error: {name}\n  {response.status_code} {response.text[:500]}")

    def _hang_up(self, request, streamed, patience):
        if streamed:
            with closing(stream(self._cluster, **request)) as chunks:
                list(islice(chunks, 1 + int(patience * 12)))
        else:
            with suppress(httpx.ReadTimeout):
                timeout = httpx.Timeout(60, read=0.001 + 0.3 * patience)
                self._cluster.http.post("/v1/completions", json=body(**request), timeout=timeout).raise_for_status()


def footprint(process: psutil.Process):
    """Private memory leaves out the pool and the weights, whose shared pages fill as they are touched.

    Two kinds of descriptor come and go by chance, and are not counted: a worker has one for each grammar process, and
    the router has one for each connection that the clients here keep alive.
    """
    memory = process.memory_info()
    clients = {each.laddr for each in psutil.Process().net_connections() if each.status == psutil.CONN_ESTABLISHED}
    kept_alive = sum(each.raddr in clients for each in process.net_connections())
    return memory.rss - memory.shared, process.num_fds() - len(process.children(recursive=True)) - kept_alive


def report(soak, early, late, cluster):
    """Prints the figures, and returns whether they pass."""
    answers, log, workers = soak.answers, cluster.log, cluster.workers()
    moved = Metrics(cluster.url)("prefills_total", reason="drain")
    print(f"\nanswers          {answers['same'] + answers['changed']}, and {answers['hang-ups']} hang-ups")
    print(f"changed answers  {answers['changed']}\nerrors           {answers['errors']}")
    print(f"heavy requests   {soak.heavy.total()}: {', '.join(f'{n} {kind}' for kind, n in soak.heavy.items())}")
    print(f"leaked blocks    {soak.leaked}\ntracebacks       {log.count('Traceback')}")
    print(f"faults           {soak.faults.total()}: {', '.join(f'{n} {kind}' for kind, n in soak.faults.items())}")
    print(f"failed handoffs  {log.count('so its prompt is computed here')}, each recomputed")
    fetched = sum(worker["tokens_fetched"] for worker in workers)
    print(f"fetches          {fetched} tokens by the workers that are left, and {log.count('a fetch from')} failed")
    host, disk = (Metrics(cluster.url)("prompt_kv_tokens_total", origin=tier) for tier in ("host", "disk"))
    stored = sum(file.stat().st_size for file in soak.disk.glob("*/*"))
    print(
        f"tiers            {host:.0f} of those from the host and {disk:.0f} from disk, which has {stored / 1e6:.0f} MB"
    )
    print(f"answers moved    {moved:.0f} by drains")
    print("\n         private MB, early and late   descriptors, early and late")
    grown = []
    for name, (memory, descriptors) in early.items():
        memory_now, descriptors_now = late[name]
        if memory_now > memory * FLAT_MEMORY or descriptors_now > descriptors + FLAT_DESCRIPTORS:
            grown.append(name)
        note = "  grew" * (name in grown)
        print(f"{name:8} {memory / 1e6:12.1f} {memory_now / 1e6:13.1f} {descriptors:14} {descriptors_now:14}{note}")
    faulty = (
        answers["changed"] or answers["errors"] or soak.heavy["errors"] or soak.leaked or grown or "Traceback" in log
    )
    return answers["same"] > 0 and fetched > 0 and disk > 0 and stored <= TIERS["disk_cache_size"] and not faulty


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    os.environ["UCX_NET_DEVICES"] = "lo"
    rng, model = random.Random(options.seed), smol_folder()
    requests = make_requests(rng)
    with Cluster(model, {"context_servers": {"num_instances": 0}}) as plain:
        cases = list(zip(requests, together(plain, requests), strict=True))

    faults = max(2, round(options.minutes * 60 / FAULT_EVERY_S))
    first = max(1, faults // 5)
    print(f"seed {options.seed}: {len(cases)} requests from {CLIENTS} clients, {faults} faults", flush=True)
    disk = TemporaryDirectory(prefix="kvbaton-soak-")
    config = CONFIG | {"kv_cache_config": CONFIG["kv_cache_config"] | TIERS | {"disk_cache_path": disk.name}}
    with disk, Cluster(model, config, RETURN_FREED_MEMORY) as cluster:
        soak = Soak(cluster, cases, rng, Path(disk.name))
        soak.warm_up()
        early, late = soak.run(first), soak.run(faults - first)
        passed = report(soak, early, late, cluster)
    print("\npassed" if passed else f"\nThe cluster's log:\n{cluster.log}\nFAILED")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
