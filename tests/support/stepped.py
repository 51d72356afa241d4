"""A real engine in the test's own process, to be stepped by hand."""

from functools import cache
from mmap import mmap
from unittest import mock

from kvbaton.config import WorkerConfig
from kvbaton.gpu import Gpu
from kvbaton.vocabulary import Vocabulary
from kvbaton_engine.backends.choice import choose, usable_gpus
from kvbaton_engine.backends.native import NativeBackend
from kvbaton_engine.layout import pool_bytes
from kvbaton_engine.worker.blueprint import draw_up
from kvbaton_engine.worker.core import build

# It takes far longer to load than all the rest of a tiny engine, so the engines of one model share it.
_vocabulary = cache(Vocabulary.load)


def load_core(model, on=None, **keys):
    """On the backend that `on` makes from the config, or else on the one that the suite is run with."""
    with mock.patch.object(Vocabulary, "load", _vocabulary):
        blueprint = draw_up(model, WorkerConfig(**keys))
    backend = on(blueprint.config) if on else choose(blueprint.config) if usable_gpus() else NativeBackend(threads=1)
    memory = mmap(-1, pool_bytes(blueprint.layout))
    memory.write(b"\xff" * len(memory))  # NaN, so that reading what was never written shows
    if gpu := backend.gpu(0):
        memory = Gpu(gpu).allocate(len(memory))
    return build(blueprint, backend, backend.kv_pool(blueprint.layout, memory), lambda _: None)
