"""Compiles each grammar once, in a process that stays for as long as the grammar is in use or recently used."""

import asyncio
import hashlib
from collections import OrderedDict
from dataclasses import dataclass, replace
from functools import partial

from tokenizers import Tokenizer
from tokenizers.models import BPE

from kvbaton.text.vocabulary import Vocabulary
from kvbaton.v1.common_pb2 import Grammar
from kvbaton_engine.grammar.compiler import BackendName
from kvbaton_engine.grammar.hosting.guide import Guide
from kvbaton_engine.grammar.hosting.messages import Budget, Compiled, Setup
from kvbaton_engine.grammar.hosting.process import GrammarProcess

IDLE_BYTES = 256 << 20  # for the grammars that no job is using
_PROCESS_BYTES = 4 << 20  # about what a fork has of its own before it compiles anything
_COMPILING_AT_ONCE = 64  # bounds memory, and is enough that a quick grammar seldom queues behind slow ones


@dataclass(eq=False)
class _Entry:
    compiling: asyncio.Task[tuple[GrammarProcess, Compiled]]
    users: int = 0

    @property
    def ready(self) -> bool:
        task = self.compiling
        return task.done() and not task.cancelled() and not task.exception() and task.result()[0].alive

    @property
    def broken(self) -> bool:
        return self.compiling.done() and not self.ready

    def close(self) -> None:
        if self.ready:
            self.compiling.result()[0].close()
        self.compiling.cancel()


class GrammarCache:
    """A worker's compiled grammars. It starts no process until the first grammar arrives."""

    def __init__(self, backend: BackendName, vocabulary: Vocabulary, budget: Budget | None = None) -> None:
        # Grammars never tokenize, and the real tokenizer takes long to pickle.
        self._setup = Setup(backend, replace(vocabulary, tokenizer=Tokenizer(BPE())), budget or Budget())
        self._root: GrammarProcess | None = None
        self._starting = asyncio.Lock()
        self._compiling = asyncio.Semaphore(_COMPILING_AT_ONCE)
        self._entries: OrderedDict[bytes, _Entry] = OrderedDict()  # the least recently used first

    async def open(self, grammar: Grammar) -> Guide:
        """Compiles a grammar or finds it cached. Raises InvalidRequest, with the reason, if it cannot be enforced.

        If all who wait for a grammar are cancelled, so is its compilation.
        """
        key = hashlib.sha256(grammar.SerializeToString(deterministic=True)).digest()
        if (entry := self._entries.get(key)) is None or entry.broken:
            entry = self._entries[key] = _Entry(asyncio.create_task(self._compile(grammar)))
        self._entries.move_to_end(key)
        entry.users += 1
        try:
            process, compiled = await asyncio.shield(entry.compiling)
        except BaseException:
            self._release(entry)
            raise
        return Guide(process, compiled.first_mask, partial(self._release, entry))

    def close(self) -> None:
        """Ends every process."""
        if self._root:
            self._root.close()

    async def _compile(self, grammar: Grammar) -> tuple[GrammarProcess, Compiled]:
        async with self._compiling:
            root = await asyncio.shield(self._live_root())
            process = await root.fork()
            try:
                process.send(grammar)
                return process, await process.receive()
            except BaseException:
                process.close()
                raise

    async def _live_root(self) -> GrammarProcess:
        async with self._starting:
            if not (self._root and self._root.alive):
                self._root = await GrammarProcess.start_root(self._setup)
            return self._root

    def _release(self, released: _Entry) -> None:
        released.users -= 1
        room = IDLE_BYTES
        for key, entry in reversed(list(self._entries.items())):
            if entry.users:
                continue
            if entry.ready and (size := _PROCESS_BYTES + entry.compiling.result()[1].memory_bytes) <= room:
                room -= size
            else:
                self._entries.pop(key).close()
