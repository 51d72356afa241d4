"""What one router has yet to hear about this worker's prefix cache."""

from collections.abc import Callable

from kvbaton.kv.block_hash import Name
from kvbaton.v1.cache_pb2 import CacheNews
from kvbaton_engine.kv_cache.blocks import BlockPool

NAMES_PER_MESSAGE = 2048  # so that no token waits long behind the contents of a large pool


class CacheFeed:
    """It begins with all that is cached. A change that is undone before it is sent is never sent, so however slowly
    the router reads, the backlog stays within twice the pool.
    """

    def __init__(self, pool: BlockPool, on_news: Callable[[], None]) -> None:
        self._pool = pool
        self._on_news = on_news
        self._started = False
        self._unsent = dict.fromkeys(pool.names, True)  # whether each was stored or removed
        pool.watchers.append(self._note)
        on_news()

    def close(self) -> None:
        self._pool.watchers.remove(self._note)

    def take(self) -> CacheNews | None:
        if self._started and not self._unsent:
            return None
        news = CacheNews()
        if not self._started:
            self._started = True
            news.start.tokens_per_block, news.start.lookahead = self._pool.tokens_per_block, self._pool.lookahead
        for _ in range(min(len(self._unsent), NAMES_PER_MESSAGE)):
            name, stored = self._unsent.popitem()
            (news.stored if stored else news.removed).append(name)
        if self._unsent:
            self._on_news()
        return news

    def _note(self, name: Name, stored: bool) -> None:
        if self._unsent.pop(name, None) is None:
            self._unsent[name] = stored
            self._on_news()
