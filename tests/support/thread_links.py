"""Ranks of the native backend as threads of this process."""

from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from queue import Queue
from threading import Barrier

import numpy as np


class ThreadLinks:
    def __init__(self, shard, inboxes, stage):
        self.shard, self._inboxes = shard, inboxes
        self._barrier, self._parts = stage

    def gather(self, x, out):
        self._parts[self.shard.tensor_rank] = x
        self._barrier.wait()
        out[:] = np.concatenate([part for _, part in sorted(self._parts.items())], axis=1)
        self._barrier.wait()

    def send(self, x):
        self._inboxes[self.shard.rank - self.shard.tensor_size].put(x.copy())

    def receive(self, out):
        out[:] = self._inboxes[self.shard.rank].get(timeout=120)


def on_threads(run, shards):
    """What `run(links)` returns on each rank."""
    inboxes = [Queue() for _ in shards]
    stages = defaultdict(lambda: (Barrier(shards[0].tensor_size, timeout=120), {}))
    with ThreadPoolExecutor(len(shards)) as threads:
        return list(threads.map(run, [ThreadLinks(shard, inboxes, stages[shard.stage]) for shard in shards]))
