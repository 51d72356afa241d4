"""A real engine in the test's own process, to be stepped by hand."""

from functools import cache
from mmap import mmap
from unittest import mock

from kvbaton.config import WorkerConfig
from kvbaton.vocabulary import Vocabulary
from kvbaton_engine.backends.native import NativeBackend
from kvbaton_engine.grammar import GrammarEngine
from kvbaton_engine.kv_pool import KvPool
from kvbaton_engine.layout import pool_bytes
from kvbaton_engine.worker.startup import build, draw_up

# These take far longer to make than all the rest of a tiny engine, so the engines of one model share them.
_vocabulary, _grammars = cache(Vocabulary.load), cache(GrammarEngine)


def load_core(model, **keys):
    with (
        mock.patch.object(Vocabulary, "load", _vocabulary),
        mock.patch(f"{draw_up.__module__}.GrammarEngine", _grammars),
    ):
        blueprint = draw_up(model, WorkerConfig(**keys))
    memory = mmap(-1, pool_bytes(blueprint.layout))
    memory.write(b"\xff" * len(memory))  # NaN, so that reading what was never written shows
    return build(blueprint, NativeBackend(threads=1), KvPool(blueprint.layout, memory), lambda _: None)
