"""A vocabulary as grammars see it, and masks over it."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from kvbaton.text.vocabulary import Vocabulary

Mask = NDArray[np.int32]  # token i is bit i % 32 of word i // 32
Ids = NDArray[np.intp]

BYTES = [bytes([byte]) for byte in range(256)]


def has(mask: Mask, token: int) -> bool:
    return bool(int(mask[token // 32]) >> token % 32 & 1)


def flags(mask: Mask) -> NDArray[np.bool_]:
    """Unpacks a mask into one bool for each token."""
    return np.unpackbits(mask.view(np.uint8), bitorder="little").view(bool)


class Tokens:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        eos_ids = [i for i in vocabulary.eos_ids if i < len(vocabulary)]
        hidden = vocabulary.special_ids.union(eos_ids)
        # Each token's bytes; empty for special and end tokens. An engine is given an extra token as its end token, so
        # that it treats no real token specially.
        self.spellings = [b"" if i in hidden else text for i, text in enumerate(vocabulary.token_bytes)]
        self.eos_texts = {vocabulary.token_bytes[i] for i in eos_ids}
        self.specials = {i: vocabulary.token_bytes[i] for i in hidden.difference(eos_ids) if i < len(vocabulary)}

        self._sorted_ids = sorted((i for i, text in enumerate(self.spellings) if text), key=self.spellings.__getitem__)
        self._sorted = [self.spellings[i] for i in self._sorted_ids]
        self._joined = b"".join(self.spellings)
        self._offsets = [0, *accumulate(map(len, self.spellings))]
        self._splits = self._all_splits()

        self.text = self.mask(self._sorted_ids)
        self.eos = self.mask(eos_ids)
        self.all_but_eos = self.mask(range(len(vocabulary))) & ~self.eos

    def mask(self, ids: Iterable[int]) -> Mask:
        bits = np.zeros(-(-len(self.vocabulary) // 32) * 32, dtype=bool)
        bits[np.fromiter(ids, np.intp)] = True
        return np.packbits(bits, bitorder="little").view(np.int32)

    def spelled(self, text: bytes) -> list[int]:
        """The text tokens that are just `text`. A vocabulary with byte fallback has two for some."""
        return self._sorted_ids[bisect_left(self._sorted, text) : bisect_right(self._sorted, text)]

    def starts_of(self, text: bytes) -> Iterator[int]:
        """The text tokens that `text` starts with, or is."""
        for length in range(1, len(text) + 1):
            first = bisect_left(self._sorted, start := text[:length])
            if first == len(self._sorted) or not self._sorted[first].startswith(start):
                return
            yield from self.spelled(start)

    def starting_with(self, text: bytes) -> list[int]:
        first = bisect_left(self._sorted, text)
        return self._sorted_ids[first : bisect_right(self._sorted, text, first, key=lambda token: token[: len(text)])]

    def containing(self, text: bytes) -> Iterator[int]:
        at = -1
        while (at := self._joined.find(text, at + 1)) >= 0:
            token = bisect_right(self._offsets, at) - 1
            if at + len(text) <= self._offsets[token + 1]:
                yield token

    def split_between(self, before: Iterable[int], after: Iterable[int]) -> tuple[Ids, Ids]:
        """The tokens that begin with a shorter token, where one of the bytes `before` meets one of those `after`.

        Returns them, and the shorter token of each.
        """
        tokens, heads, last, following = self._splits
        chosen = np.isin(last, list(before)) & np.isin(following, list(after))
        return tokens[chosen], heads[chosen]

    def _all_splits(self) -> tuple[Ids, Ids, NDArray[np.uint8], NDArray[np.uint8]]:
        longest_head = np.full(len(self.spellings), -1)
        path: list[int] = []
        for token, text in zip(self._sorted_ids, self._sorted, strict=True):
            while path and not (text.startswith(head := self.spellings[path[-1]]) and text != head):
                path.pop()
            if path:
                longest_head[token] = path[-1]
            path.append(token)
        tokens, heads = [np.arange(len(self.spellings))], [longest_head]
        while (found := heads[-1] >= 0).any():
            tokens.append(tokens[-1][found])
            heads.append(longest_head[heads[-1][found]])
        token_ids, head_ids = np.concatenate(tokens), np.concatenate(heads)
        token_ids, head_ids = token_ids[head_ids >= 0], head_ids[head_ids >= 0]
        joined, offsets = np.frombuffer(self._joined, np.uint8), np.array(self._offsets)
        at = offsets[token_ids] + np.diff(offsets)[head_ids]
        return token_ids, head_ids, joined[at - 1], joined[at]
