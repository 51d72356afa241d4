"""A grammar as a graph of parts: literal text, free text, and the schemas, regexes and EBNF that an engine follows.

A state is a place in one part. Text takes a set of states to another set, a byte at a time, so a text that can be read
in several ways is read in all of them. One grammar for an engine could not do this: llguidance's lexer takes the
longest reading and never goes back, and xgrammar compiles every tool's schema before the first token.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Protocol

from kvbaton_engine.grammar.expressions import GrammarError
from kvbaton_engine.grammar.tokens import BYTES, Mask

_MAX_STATES = 10_000
_JSON_ENDINGS = dict(zip(b'{["tfn', (b"}", b"]", b'"', b"e", b"e", b"l"), strict=True))  # by a value's first byte


class Automaton(Protocol):
    """An engine's state in a grammar. It raises GrammarError at a limit of its own."""

    def fork(self) -> "Automaton": ...

    def mask(self) -> Mask:
        """At least as long as the vocabulary's mask. Only the bits of text tokens mean anything."""

    def may_end(self) -> bool: ...

    def peek(self, text: bytes) -> tuple[bool, bool]:
        """Whether `text` may come next, and whether the grammar may end after it."""

    def write(self, text: bytes) -> None: ...


@dataclass(eq=False)
class Junction:
    """A place between parts."""

    options: list["Junction | Literal | Free | Delegated"] = field(default_factory=list)
    is_end: bool = False

    @cached_property
    def states(self) -> list["State"]:
        """The states at the start of each part that may come next."""
        return self._reach(skip_free=False)

    @cached_property
    def states_after_free(self) -> list["State"]:
        """Like `states`, but skips further free text, which would swallow the trigger that ended the previous one."""
        return self._reach(skip_free=True)

    @cached_property
    def first_bytes(self) -> frozenset[int]:
        return frozenset().union(*(state.part.first_bytes for state in self.states if not isinstance(state, AtEnd)))

    def _reach(self, *, skip_free: bool) -> list["State"]:
        states: list[State] = []
        junctions, seen = [self], {self}
        for junction in junctions:  # grows as it goes
            if junction.is_end:
                states.append(AtEnd())
            for option in junction.options:
                if isinstance(option, Junction):
                    onward = option
                elif isinstance(option, Free) and skip_free:
                    onward = option.then
                else:
                    states.append(option.start())
                    if not (isinstance(option, Delegated) and option.leaf.may_be_empty):
                        continue
                    onward = option.then
                if onward not in seen:
                    seen.add(onward)
                    junctions.append(onward)
        return states


@dataclass(eq=False)
class Literal:
    text: bytes  # not empty
    then: Junction
    is_token: bool = False  # the model must write it as one token

    @property
    def first_bytes(self) -> Iterable[int]:
        return self.text[:1]

    def start(self) -> "InLiteral":
        return InLiteral(self, 0)


@dataclass(eq=False)
class Free:
    until: list[bytes]
    banned_openings: list[bytes]
    then: Junction
    max_tokens: int | None = None

    first_bytes = range(256)

    @cached_property
    def triggers(self) -> tuple[bytes, ...]:
        """The texts that end the free text: those in `until`, and any single-token marker that can come next."""
        markers = filter(None, map(marker_of, self.then.states_after_free))
        return tuple(dict.fromkeys([*self.until, *markers]))

    @cached_property
    def trigger_prefixes(self) -> frozenset[bytes]:
        return _prefixes(self.triggers)

    @cached_property
    def opening_prefixes(self) -> frozenset[bytes]:
        return _prefixes(self.banned_openings)

    def start(self) -> "InFree":
        return InFree(self, b"", b"" if self.banned_openings else None)


class Leaf:
    """A schema, a regex or the like. It is compiled when it is first needed, once for all the places that it is in."""

    def __init__(self, compile_it: Callable[[], Automaton], *, is_json: bool) -> None:
        self._compile = compile_it
        self.is_json = is_json

    @cached_property
    def start(self) -> Automaton:
        return self._compile()

    @cached_property
    def first_mask(self) -> Mask:
        return self.start.mask()

    @cached_property
    def may_be_empty(self) -> bool:
        return not self.is_json and self.start.may_end()

    @cached_property
    def first_bytes(self) -> bytes:
        return b"".join(byte for byte in BYTES if self.start.peek(byte)[0])

    @property
    def last_bytes(self) -> Iterable[int]:
        """A superset of the bytes with which the leaf's text can end."""
        if not self.is_json:
            return range(256)
        return b"".join(_JSON_ENDINGS.get(first, b"0123456789") for first in self.first_bytes)


@dataclass(eq=False)
class Delegated:
    leaf: Leaf
    then: Junction

    @property
    def first_bytes(self) -> Iterable[int]:
        return self.leaf.first_bytes

    def start(self) -> "InLeaf":
        return InLeaf(self, None, b"")


class AtEnd(NamedTuple):
    def after(self, byte: bytes) -> list["State"]:
        return []


class InLiteral(NamedTuple):
    part: Literal
    written: int

    def after(self, byte: bytes) -> list["State"]:
        part, written = self
        if part.text[written] != byte[0]:
            return []
        return part.then.states if written + 1 == len(part.text) else [InLiteral(part, written + 1)]


class InFree(NamedTuple):
    part: Free
    tail: bytes  # the longest end of the text that could be the start of a trigger
    opening: bytes | None  # the text without leading white space, while it could be the start of a banned opening

    def after(self, byte: bytes) -> list["State"]:
        part, tail, opening = self.part, self.tail + byte, self.opening
        if tail.endswith(part.triggers):
            completed = (trigger for trigger in part.triggers if tail.endswith(trigger))
            return [state for trigger in completed for state in follow(part.then.states_after_free, trigger)]
        while tail and tail not in part.trigger_prefixes:
            tail = tail[1:]
        if opening is not None:
            opening = (opening + byte).lstrip()
            if opening in part.banned_openings:
                return []
        return [InFree(part, tail, opening if opening in part.opening_prefixes else None)]


class InLeaf(NamedTuple):
    part: Delegated
    own: Automaton | None  # None until the leaf has been written to
    pending: bytes  # read, but not yet written to the automaton, so that trying a token changes nothing

    @property
    def automaton(self) -> Automaton:
        return self.own or self.part.leaf.start

    def after(self, byte: bytes) -> list["State"]:
        fits, may_end = self.automaton.peek(text := self.pending + byte)
        if not fits:
            return []
        return [InLeaf(self.part, self.own, text), *(self.part.then.states if may_end else ())]

    def committed(self) -> "InLeaf":
        """Writes the pending bytes to the automaton. That changes it in place, so this state must not be used again."""
        if not self.pending:
            return self
        own = self.own or self.automaton.fork()
        own.write(self.pending)
        return InLeaf(self.part, own, b"")


State = AtEnd | InLiteral | InFree | InLeaf


def follow(states: Iterable[State], text: bytes, *, as_token: bool = False, special: bool = False) -> list[State]:
    """The states after `text`. A token can be a marker only as a whole, and a special one is never part of a leaf."""
    reached = list(states)
    for at, byte in enumerate(text):
        if as_token:
            markers = (None, text) if at == 0 else (None,)
            reached = [state for state in reached if marker_of(state) in markers]
        if special:
            reached = [state for state in reached if not isinstance(state, InLeaf)]
        if not (reached := list({new: None for state in reached for new in state.after(BYTES[byte])})):
            break
        if len(reached) > _MAX_STATES:
            raise GrammarError(f"the text can be read in more than {_MAX_STATES} ways")
    return reached


def marker_of(state: State) -> bytes | None:
    """The one token that can come next, if the state is at a marker."""
    return state.part.text if isinstance(state, InLiteral) and state.part.is_token and not state.written else None


def may_end(state: State) -> bool:
    return AtEnd() in state.part.then.states_after_free if isinstance(state, InFree) else isinstance(state, AtEnd)


def _prefixes(texts: Iterable[bytes]) -> frozenset[bytes]:
    return frozenset(text[:length] for text in texts for length in range(len(text)))
