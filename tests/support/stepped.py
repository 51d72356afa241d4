"""A real engine in the test's own process, to be stepped by hand."""

from functools import cache
from mmap import mmap
from unittest import mock

from kvbaton.config import WorkerConfig
from kvbaton.kv.gpu_memory import Gpu
from kvbaton.text.vocabulary import Vocabulary
from kvbaton_engine.backends.choice import choose, usable_gpus
from kvbaton_engine.backends.native import NativeBackend
from kvbaton_engine.kv_cache.layout import pool_bytes
from kvbaton_engine.worker.core import build
from kvbaton_engine.worker.plan import plan_worker

# It takes far longer to load than all the rest of a tiny engine, so the engines of one model share it.
_vocabulary = cache(Vocabulary.load)


def load_core(model, on=None, **keys):
    """On the backend that `on` makes from the config, or else on the one that the suite is run with."""
    with mock.patch.object(Vocabulary, "load", _vocabulary):
        plan = plan_worker(model, WorkerConfig(**keys))
    backend = on(plan.config) if on else choose(plan.config) if usable_gpus() else NativeBackend(threads=1)
    memory = mmap(-1, pool_bytes(plan.layout))
    memory.write(b"\xff" * len(memory))  # NaN, so that reading what was never written shows
    if gpu := backend.gpu(0):
        memory = Gpu(gpu).allocate(len(memory))
    return build(plan, backend, backend.kv_pool(plan.layout, memory), lambda _: None)
