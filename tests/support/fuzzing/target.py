"""A property of a parser, with inputs to start from and ways to change them."""

import json
import re
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property

TARGETS = {}

_AWKWARD = [
    None,
    True,
    0,
    -1,
    1.5,
    2**31,
    2**64,
    10**400,
    1e308,
    float("inf"),
    "",
    "a",
    "\0",
    "\ud800",
    "é",
    [],
    {},
    [[]],
]
_AWKWARD_BYTES = [b"\0", b"\xff", b"\n", b"\\", b"9" * 30, b"[" * 2000, "\N{SLIGHTLY SMILING FACE}".encode()]


def target(*seeds, words=()):
    """Registers a function of bytes that raises if its property fails. A seed is bytes, text, or a value for JSON."""

    def register(check):
        TARGETS[check.__name__] = Target(check, [_bytes(seed) for seed in seeds], [_bytes(word) for word in words])
        return check

    return register


@dataclass
class Target:
    check: Callable[[bytes], None]
    seeds: list[bytes]
    words: list[bytes]  # that mean something to the parser, and that no seed has

    def mutate(self, data, rng):
        """One change, at the level of values if the input is JSON, and otherwise of words."""
        if rng.random() < 0.8 and (places := _places(document := _document(data))):
            holder, key = rng.choice(places)
            donor, name = rng.choice(self._seed_places or places)
            value = deepcopy(donor[name] if rng.random() < 0.5 else rng.choice(_AWKWARD))
            if (how := rng.random()) < 0.15:
                del holder[key]
            elif how < 0.3 and isinstance(holder[key], str):
                holder[key] = self._splice(_bytes(holder[key]), rng).decode(errors="replace")
            else:
                holder[name if how < 0.6 and type(holder) is type(donor) is dict else key] = value
            return _bytes(document)
        return self._splice(data, rng)

    def _splice(self, data, rng):
        pieces = _pieces(data)
        at = rng.randint(0, len(pieces))
        pieces[at : at + rng.randrange(3)] = rng.choices(self._all_words, k=rng.randrange(3))
        return b"".join(pieces)

    @cached_property
    def _all_words(self):
        return sorted({*self.words, *_AWKWARD_BYTES, *(piece for seed in self.seeds for piece in _pieces(seed))})

    @cached_property
    def _seed_places(self):
        return [place for seed in self.seeds for place in _places(_document(seed))]


def _bytes(value):
    if isinstance(value, bytes):
        return value
    return value.encode(errors="surrogatepass") if isinstance(value, str) else json.dumps(value).encode()


def _pieces(data):
    return re.findall(rb"</?[\w|]+>|\w+|.", data, re.DOTALL)


def _document(data):
    try:
        return json.loads(data) if data.count(b"[") + data.count(b"{") < 200 else None
    except ValueError:
        return None


def _places(value):
    """(list or dict, index or key) for everything inside a value."""
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    return [place for key in keys for place in [(value, key), *_places(value[key])]]
