"""What a router believes to be in a worker's prefix cache. A wrong belief costs time, and never changes an answer."""

import asyncio
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

from kvbaton.kv.block_hash import Blocking, Name
from kvbaton.v1.cache_pb2 import CacheNews
from kvbaton.v1.job_pb2 import Job

INLINE_TOKENS = 2048  # to name so many takes about as long as to reach a thread


class HashedPrompt:
    """A job's prompt, as the names of its blocks. It is hashed once for each way in which workers cut it."""

    def __init__(self, job: Job) -> None:
        self.length = len(job.prompt)
        self._job = job
        self._names: dict[Blocking | None, list[Name]] = {}

    async def cut(self, blockings: Iterable[Blocking]) -> None:
        if self._job.score_prompt:  # it is computed whole, whatever is cached
            return
        for blocking in blockings:
            if blocking not in self._names:
                name = partial(blocking.names, self._job.prompt, self._job.cache_salt)
                self._names[blocking] = await asyncio.to_thread(name) if self.length > INLINE_TOKENS else name()

    def names(self, blocking: Blocking | None) -> Sequence[Name]:
        """Empty unless it has been `cut` that way."""
        return self._names.get(blocking, ())


class Match(NamedTuple):
    lacking: int  # tokens of the prompt; the last always is, as its logits are needed
    prefix: Name  # that of the last block that the worker has


class CacheIndex:
    """The blocks that the worker has reported, and those that it is about to have for jobs that were sent there."""

    def __init__(self) -> None:
        self.blocking: Blocking | None = None  # None while the worker reports nothing
        self.stored: set[Name] = set()
        self._expected: Counter[Name] = Counter()

    def hear(self, news: CacheNews) -> None:
        if news.HasField("start"):
            self.blocking, self.stored = Blocking(news.start.tokens_per_block, news.start.lookahead), set()
        self.stored.update(news.stored)
        self.stored.difference_update(news.removed)

    def forget(self) -> None:
        self.blocking, self.stored = None, set()

    def expect(self, prompt: HashedPrompt) -> Sequence[Name]:
        """Lets a burst of one new prefix find its first job before any news of it. `settle` takes the result."""
        self._expected.update(names := prompt.names(self.blocking))
        return names

    def settle(self, names: Sequence[Name]) -> None:
        for name in names:
            if others := self._expected.pop(name) - 1:
                self._expected[name] = others

    def match(self, prompt: HashedPrompt) -> Match:
        blocks, last = 0, b""
        for name in prompt.names(self.blocking):
            if name not in self.stored and name not in self._expected:
                break
            blocks, last = blocks + 1, name
        cached = blocks * self.blocking.tokens_per_block if self.blocking else 0
        return Match(max(1, prompt.length - cached), last)
