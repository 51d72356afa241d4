"""Compiles grammars off the event loop, each once."""

import asyncio
import hashlib
import threading
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from kvbaton.v1.common_pb2 import Grammar
from kvbaton.vocabulary import Vocabulary
from kvbaton_engine.grammar.compiler import BackendName, GrammarCompiler, fingerprint
from kvbaton_engine.grammar.matcher import CompiledGrammar

_CACHED_GRAMMARS = 128
_THREADS = 32  # not for speed: so that a quick grammar never queues behind slow ones
# The engines recurse along a chain of subschemas, and would overflow a usual stack. Untouched pages cost nothing.
_STACK_BYTES = 128 << 20


class GrammarEngine:
    def __init__(self, name: BackendName, vocabulary: Vocabulary) -> None:
        self.fingerprint = fingerprint(name)
        self._threads = ThreadPoolExecutor(_THREADS, "grammar")
        self._cache: OrderedDict[bytes, asyncio.Future[CompiledGrammar]] = OrderedDict()
        # The tables are built now, as that holds the GIL, and a worker that is serving would look frozen.
        self._compiler = GrammarCompiler(name, vocabulary)

    async def compile(self, grammar: Grammar) -> CompiledGrammar:
        """Raises InvalidRequest, with the reason, for a grammar that cannot be enforced."""
        message = grammar.SerializeToString(deterministic=True)
        key = hashlib.sha256(message).digest()
        if (compiling := self._cache.get(key)) is None:
            compiling = self._start(Grammar.FromString(message))
            compiling.add_done_callback(partial(self._settle, key))
            self._cache[key] = compiling
        self._cache.move_to_end(key)
        return await asyncio.shield(compiling)

    def _start(self, grammar: Grammar) -> "asyncio.Future[CompiledGrammar]":
        usual = threading.stack_size(_STACK_BYTES)  # for the thread that `submit` may start
        try:
            return asyncio.wrap_future(self._threads.submit(self._compiler.compile, grammar))
        finally:
            threading.stack_size(usual)

    def _settle(self, key: bytes, compiling: "asyncio.Future[CompiledGrammar]") -> None:
        if compiling.exception() is not None:
            self._cache.pop(key, None)
        finished = [key for key, entry in self._cache.items() if entry.done()]
        for oldest in finished[:-_CACHED_GRAMMARS]:
            del self._cache[oldest]
