"""A rank other than 0. It loads its shard, and then runs each pass that it is sent."""

import asyncio
import os
from multiprocessing.connection import Connection

from kvbaton.kv.shared_memory import map_pool
from kvbaton.runtime.liveness import race
from kvbaton.v1.handoff_pb2 import KvLayout
from kvbaton.v1.ranks_pb2 import RankStatus
from kvbaton_engine.backends.base import Model, load_by_layer
from kvbaton_engine.backends.choice import choose
from kvbaton_engine.kv_cache.groups import TARGET
from kvbaton_engine.kv_cache.pool import KvPool
from kvbaton_engine.ranks.links import link
from kvbaton_engine.ranks.messages import Assignment, decode_pass

_METRICS_S = 1.0  # the most by which the worker's metrics lag behind this rank's counts


async def follow(worker: Connection) -> None:
    task: Assignment = worker.recv()
    worker.send_bytes(RankStatus(rank=task.shard.rank, pid=os.getpid()).SerializeToString())
    backend = await asyncio.to_thread(choose, task.config, task.gpu, task.cores_fd)
    kv = backend.kv_pool(KvLayout.FromString(task.layout), map_pool(task.pool))

    def load() -> Model:
        cache = kv.regions_of(TARGET)
        return backend.load(
            task.folder, task.architecture, cache, task.step_tokens, lambda _: None, task.captured, links
        )

    async def report() -> None:
        told = None
        while True:
            status = RankStatus(
                rank=task.shard.rank,
                pid=os.getpid(),
                loaded=True,
                progress=backend.progress(),
                backend=backend.name,
                numerics=backend.numerics,
                weights=model.digest,
            )
            if task.shard.tensor_rank == 0:  # every rank of a stage routes every token, so one speaks for all
                for layer, load in load_by_layer(model, task.architecture, task.shard).items():
                    status.expert_load[layer].tokens.extend(load)
            if status != told:
                worker.send_bytes((told := status).SerializeToString())
            await asyncio.sleep(min(task.report_s, _METRICS_S))

    links = await link(task.shard, backend.device, task.rendezvous)
    model = await asyncio.to_thread(load)
    await race(report(), asyncio.to_thread(_run_passes, worker, model, kv))


def _run_passes(worker: Connection, model: Model, kv: KvPool) -> None:
    while True:
        try:
            copies, spans = decode_pass(worker.recv_bytes())
        except (EOFError, ConnectionError):  # the worker has gone
            return
        kv.copy(copies)
        model.run(spans)
