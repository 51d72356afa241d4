"""An answer as blocks: runs of reasoning, runs of text, and calls. Responses calls them items."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import replace
from io import StringIO
from typing import Any

import orjson

from kvbaton.text.vocabulary import Vocabulary
from kvbaton.v1.common_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP
from kvbaton_router.api.buffer import joined
from kvbaton_router.api.exchange import Exchange, Json
from kvbaton_router.output.deltas import Call, Delta, Part


class Block:
    def __init__(self, first: Part) -> None:
        """`first` sets the block's kind. The block has no text until `add` is called, with `first` too."""
        self.first = first
        self.closed = False
        self.cut_short = False
        self._text = StringIO()

    @property
    def text(self) -> str:
        """The block's text, or a call's arguments."""
        return self._text.getvalue()

    def takes(self, piece: Part) -> bool:
        return type(piece) is type(self.first) and not (isinstance(piece, Call) and piece.id)

    def add(self, piece: Part) -> str:
        """Returns the text that it has added."""
        self._text.write(text := piece.arguments if isinstance(piece, Call) else piece.text)
        return text

    def as_one_piece(self) -> Part:
        if isinstance(self.first, Call):
            return replace(self.first, arguments=self.text)
        return replace(self.first, text=self.text)


class BlockExchange(Exchange):
    """An Exchange for an API that streams its one choice block by block. The last of `_blocks` is the open one."""

    def __init__(self, body: Any, request_id: str, vocabulary: Vocabulary) -> None:
        super().__init__(body, request_id, vocabulary)
        self._blocks: list[Block] = []

    async def whole(self, choices: Iterable[Delta]) -> bytes:
        [choice] = choices
        await self.events(choice)  # builds the blocks as a stream would, so that the two cannot differ
        return await joined([orjson.dumps(self._answer())])

    async def events(self, delta: Delta) -> bytes:
        self._latest = delta
        return await joined(self._events(delta))

    def _events(self, delta: Delta) -> Iterator[bytes]:
        for piece in delta.pieces:
            if not (self._blocks and self._blocks[-1].takes(piece)):
                yield self._close(cut_short=False)
                self._blocks.append(Block(piece))
                yield self._block_opened(self._blocks[-1])
            if text := self._blocks[-1].add(piece):
                yield self._block_grew(self._blocks[-1], text)
        if delta.finish_reason:
            yield self._close(cut_short=self._cuts_short(delta))

    def _cuts_short(self, last: Delta) -> bool:
        """Whether the last block is incomplete. max_tokens can cut off any block, and a stop token can cut off a call.

        A stop string is never matched inside a call.
        """
        if last.finish_reason == FINISH_REASON_STOP and not last.stop_string:
            return bool(self._blocks) and isinstance(self._blocks[-1].first, Call)
        return last.finish_reason == FINISH_REASON_LENGTH

    def _close(self, cut_short: bool) -> bytes:
        if not self._blocks:
            return b""
        block = self._blocks[-1]
        block.closed, block.cut_short = True, cut_short
        return self._block_closed(block)

    @abstractmethod
    def _answer(self) -> Json:
        """The finished answer."""

    @abstractmethod
    def _block_opened(self, block: Block) -> bytes: ...

    @abstractmethod
    def _block_grew(self, block: Block, text: str) -> bytes: ...

    @abstractmethod
    def _block_closed(self, block: Block) -> bytes: ...
