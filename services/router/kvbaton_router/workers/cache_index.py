"""What a router believes to be in a worker's prefix cache. A wrong belief costs time, and never changes an answer."""

import asyncio
from collections import Counter
from collections.abc import Container, Iterable, Sequence
from functools import partial
from typing import NamedTuple

from kvbaton.kv.block_hash import Blocking, Name
from kvbaton.v1.cache_pb2 import CacheNews
from kvbaton.v1.job_pb2 import Job

INLINE_TOKENS = 2048  # hashing this many takes about as long as handing the work to a thread


class HashedPrompt:
    """A job's prompt as block hashes (`Name`s). It is hashed once for each block layout (`Blocking`) in use."""

    def __init__(self, job: Job) -> None:
        self.length = len(job.prompt)
        self._job = job
        self._names: dict[Blocking | None, list[Name]] = {}

    async def hash_blocks(self, blockings: Iterable[Blocking]) -> None:
        if self._job.score_prompt:  # a scored prompt is computed in full, whatever is cached
            return
        for blocking in blockings:
            if blocking not in self._names:
                name = partial(blocking.names, self._job.prompt, self._job.cache_salt)
                self._names[blocking] = await asyncio.to_thread(name) if self.length > INLINE_TOKENS else name()

    def names(self, blocking: Blocking | None) -> Sequence[Name]:
        """The prompt's block hashes. Empty unless `hash_blocks` has been given this blocking."""
        return self._names.get(blocking, ())


class Match(NamedTuple):
    uncached: int  # prompt tokens to compute, which always include the last, for its logits
    prefix: Name  # the name of the last block that the worker has


class CacheIndex:
    """The blocks that the worker has reported, and those that it is about to have for jobs that were sent there."""

    def __init__(self) -> None:
        self.blocking: Blocking | None = None  # None while the worker reports nothing
        self.stored: set[Name] = set()
        self._blocks_needed = 0  # how many of a prefix's last blocks must be cached to reuse it; 0 means all
        self._expected: Counter[Name] = Counter()
        self._computing: Counter[Name] = Counter()

    def apply(self, news: CacheNews) -> None:
        if news.HasField("start"):
            self.blocking, self.stored = Blocking(news.start.tokens_per_block, news.start.lookahead), set()
            self._blocks_needed = news.start.blocks_needed
        self.stored.update(news.stored)
        self.stored.difference_update(news.removed)

    def forget(self) -> None:
        self.blocking, self.stored = None, set()

    def expect(self, prompt: HashedPrompt) -> Sequence[Name]:
        """Counts the prompt as cached before the worker reports it, so that a burst with one prefix stays together.

        Pass the result to `stop_expecting` when the job leaves the worker.
        """
        self._expected.update(names := prompt.names(self.blocking))
        return names

    def stop_expecting(self, names: Sequence[Name]) -> None:
        _subtract(self._expected, names)

    def begin_computing(self, prompt: HashedPrompt, start: int) -> Sequence[Name]:
        """The worker will compute the prompt from `start` on, so others can soon fetch those blocks from it.

        Pass the result to `end_computing` at the first token.
        """
        names = prompt.names(self.blocking)[start // self.blocking.tokens_per_block :] if self.blocking else ()
        self._computing.update(names)
        return names

    def end_computing(self, names: Sequence[Name]) -> None:
        _subtract(self._computing, names)

    def match(self, prompt: HashedPrompt, expected: bool = True) -> Match:
        """Finds the prompt's longest cached prefix. With `expected` false, only blocks that were reported count."""
        tokens, last = self._longest_prefix(prompt, self._expected if expected else ())
        return Match(max(1, prompt.length - tokens), last)

    def lendable(self, prompt: HashedPrompt, computing: bool = True) -> int:
        """How many leading tokens another worker could fetch from this one. `computing` includes blocks under way."""
        return self._longest_prefix(prompt, self._computing if computing else ())[0]

    def _longest_prefix(self, prompt: HashedPrompt, coming: Container[Name]) -> tuple[int, Name]:
        blocks, last, missing = 0, b"", 0
        for count, name in enumerate(prompt.names(self.blocking), 1):
            if name not in self.stored and name not in coming:
                if not self._blocks_needed:
                    break
                missing = count
            elif not missing or count - missing >= self._blocks_needed:
                blocks, last = count, name
        return blocks * self.blocking.tokens_per_block if self.blocking else 0, last


def _subtract(counts: Counter[Name], names: Sequence[Name]) -> None:
    for name in names:
        if others := counts.pop(name) - 1:
            counts[name] = others
