"""What one router has yet to hear about this worker's prefix cache."""

from collections.abc import Callable

from kvbaton.kv.block_hash import Name
from kvbaton.v1.cache_pb2 import CacheNews
from kvbaton_engine.kv_cache.block_manager import BlockManager

NAMES_PER_MESSAGE = 2048  # so that no token waits long behind the contents of a large pool


class CacheFeed:
    """It begins with all that is cached. A change that is undone before it is sent is never sent, so however slowly
    the router reads, the backlog stays within twice the pool.

    It tells of the first cache group only, which is the one that keeps its blocks longest.
    """

    def __init__(self, block_manager: BlockManager, max_seq_len: int, on_news: Callable[[], None]) -> None:
        self._index = block_manager.allocators[0].index
        self._start: CacheNews.Start | None = _describe(block_manager, max_seq_len)  # until it has been sent
        self._on_news = on_news
        self._unsent = dict.fromkeys(self._index.names, True)  # whether each was stored or removed
        self._index.watchers.append(self._note)
        on_news()

    def close(self) -> None:
        self._index.watchers.remove(self._note)

    def take(self) -> CacheNews | None:
        if self._start is None and not self._unsent:
            return None
        news, self._start = CacheNews(start=self._start), None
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


def _describe(block_manager: BlockManager, max_seq_len: int) -> CacheNews.Start:
    blocking, needed = block_manager.blocking, block_manager.groups[0].kind.most_needed(max_seq_len)
    return CacheNews.Start(
        tokens_per_block=blocking.tokens_per_block,
        lookahead=blocking.lookahead,
        blocks_needed=max(1, block_manager.demand.blocks_for(needed - 1)) if needed < max_seq_len else 0,
    )
