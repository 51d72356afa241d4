"""Names for KV blocks, on which a worker's cache and a router's index of it agree.

A block's name is a digest of the name before it and of its own tokens, so it stands for a whole prefix.
"""

import hashlib
from array import array
from collections.abc import Sequence
from typing import NamedTuple

Name = bytes
Key = bytes  # a block's tokens, packed, and any that its name covers past its end
TOKEN_BYTES = array("i").itemsize
NAME_BYTES = 16


def pack(tokens: Sequence[int]) -> Key:
    return array("i", tokens).tobytes()


def root(scope: str) -> Name:
    """The hash from which a sequence's chain starts. Blocks of different scopes never share a name."""
    return hashlib.blake2b(scope.encode(), digest_size=NAME_BYTES, person=b"scope").digest()


def chain(before: Name, key: Key) -> Name:
    return hashlib.blake2b(before + key, digest_size=NAME_BYTES).digest()


class Blocking(NamedTuple):
    """How one worker cuts tokens into blocks."""

    tokens_per_block: int
    lookahead: int  # tokens past a block's end that its name covers too

    def key(self, tokens: Sequence[int], start: int, end: int) -> Key:
        """The key of the block that begins at `start`, if its KV reaches only as far as `end`."""
        return pack(tokens[start : min(start + self.tokens_per_block, end) + self.lookahead])

    def names(self, tokens: Sequence[int], scope: str) -> list[Name]:
        """The names of the sequence's full blocks, in order."""
        packed, name, names = pack(tokens), root(scope), []
        step, width = self.tokens_per_block * TOKEN_BYTES, (self.tokens_per_block + self.lookahead) * TOKEN_BYTES
        for start in range(0, len(packed) - width + 1, step):
            names.append(name := chain(name, packed[start : start + width]))
        return names
