"""What one router has yet to hear about this worker's prefix cache."""

from collections.abc import Callable

from kvbaton.kv.block_hash import Name
from kvbaton.v1.cache_pb2 import CacheNews
from kvbaton_engine.kv_cache.block_manager import BlockManager

NAMES_PER_MESSAGE = 2048  # so that no token waits long behind the contents of a large pool


class CacheFeed:
    """The changes to the prefix cache that are still to be sent to one router, starting with all that is cached.

    A change that is undone before it is sent is dropped. So however slowly the router reads, the backlog stays within
    twice the number of blocks in the pool and announced by its tiers.

    Only one cache group is reported: `BlockManager.deciding_group`.
    """

    def __init__(self, block_manager: BlockManager, max_seq_len: int, on_news: Callable[[], None]) -> None:
        self._index, kind = block_manager.deciding_group
        self._start: CacheNews.Start | None = CacheNews.Start(  # until it has been sent
            tokens_per_block=block_manager.tokens_per_block,
            lookahead=block_manager.blocking.lookahead,
            blocks_needed=kind.blocks_to_resume(block_manager.demand, max_seq_len),
        )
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
