"""A real engine in the test's own process, to be stepped by hand."""

from mmap import mmap

from kvbaton.config import WorkerConfig
from kvbaton_engine.backends.native import NativeBackend
from kvbaton_engine.kv_pool import KvPool
from kvbaton_engine.layout import pool_bytes
from kvbaton_engine.worker.startup import build, draw_up


def load_core(model, **keys):
    blueprint = draw_up(model, WorkerConfig(**keys))
    memory = mmap(-1, pool_bytes(blueprint.layout))
    memory.write(b"\xff" * len(memory))  # NaN, so that reading what was never written shows
    return build(blueprint, NativeBackend(threads=1), KvPool(blueprint.layout, memory), lambda _: None)
