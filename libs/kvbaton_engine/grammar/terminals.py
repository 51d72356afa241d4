"""Writes regexes as terminals of llguidance's Lark dialect.

Its regexes have no lookarounds, but its terminals can be intersected with `&` and negated with `~`. So `(?!A)B` becomes
`B & ~(A .*)`, where B is all the rest of the text, and `B(?<!A)` becomes `B & ~(.* A)`.
"""

import json
import re
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

from kvbaton_engine.grammar.expressions import (
    ANY_CHAR,
    EMPTY,
    END,
    NO_CHAR,
    START,
    Either,
    Expression,
    GrammarError,
    Lookaround,
    Repeat,
    Series,
    as_regex,
    nodes,
    quantifier,
    repeat,
    series,
    widths,
)
from kvbaton_engine.grammar.llguidance_api import Recognizer

_NOTHING = '""'
_MAX_STEPS = 20_000
_MAX_UNROLLED = 100  # copies of a group whose lookaround sees past the group's own text
# A regex allows only these escapes. Spelled with \u, a listed name could come again and replace the first value.
_SHORT_ESCAPES = '"\\\b\f\n\r\t'
_HEX = "[0-9a-fA-F]"
# What may follow a backslash: a short escape, a code that is no surrogate, or a whole surrogate pair.
JSON_ESCAPE = (
    rf"[\x22\x2f\x5cbfnrt]|u([0-9a-cefA-CEF]{_HEX}|[dD][0-7]){_HEX}{{2}}"
    rf"|u[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}"
)
_NEVER_BARE = r"[\x00-\x1f\x22\x5c\x7f]"
_CLASS = re.compile(r"\[.*]")
_PLAIN_CLASS = re.compile(r"\[(?:0-9|[a-z]-[a-z]|[A-Z]-[A-Z]|\w)+]")


class _Behind(NamedTuple):
    """The text just before a place in a regex, as far back as a lookbehind there may see."""

    symbol: str = _NOTHING
    shortest: int = 0
    is_all: bool = False  # it reaches back to the start of the text


class Terminals:
    """Each method returns the symbol of a terminal. With `in_json`, characters are spelled as in a JSON string."""

    def __init__(self, *, in_json: bool) -> None:
        self._spell = _in_json if in_json else str
        self._names: dict[str, str] = {}
        self._steps = 0
        self._any_text = self._regex(Repeat(ANY_CHAR, 0, None))
        # What follows a lookahead's match. llguidance sees at once that this holds for any text, and drops it.
        self._any_bytes = self.define(f"~{self._regex(NO_CHAR)}")

    def definitions(self) -> str:
        return "\n".join(f"{name}: {body}" for body, name in self._names.items())

    def define(self, body: str) -> str:
        return self._names.setdefault(body, f"T{len(self._names)}")

    def matching(self, regex: Expression) -> str:
        """The texts that match as a whole."""
        return self._follow(_Behind(is_all=True), [regex], _NOTHING)

    def with_any_escapes(self, least: int, most: int | None) -> str:
        """Any text of so many characters, in every way that a JSON string can spell it."""
        regex = as_regex(Repeat(ANY_CHAR, least, most), lambda chars: rf"({_in_json(chars)}|\\({JSON_ESCAPE}))")
        return self.define(f"/{regex}/") if regex else _NOTHING

    def containing(self, regex: Expression, *, all_of_them: bool = False) -> str:
        """The texts that have a match anywhere. Failing that, and unless `all_of_them`, those that start with one."""
        try:
            return self._follow(_Behind(self._any_text, is_all=True), [regex], self._any_text)
        except GrammarError:
            if all_of_them:
                raise
            return self._follow(_Behind(is_all=True), [regex], self._any_text)

    def _follow(self, behind: _Behind, parts: list[Expression], then: str) -> str:
        """The text `behind`, then `parts`, and then the terminal `then`, which runs to the end of the text."""
        self._steps += 1
        if self._steps > _MAX_STEPS:
            raise GrammarError("it has too many lookarounds, once its repeats are written out")
        parts = _in_runs(parts)
        for at, part in enumerate(parts):
            rest = parts[at + 1 :]
            if not looks_around(part):
                behind = self._longer(behind, self._regex(part), part)
            elif part == START:
                if behind.shortest:
                    return self._regex(NO_CHAR)
                if not behind.is_all:
                    raise GrammarError("^ is supported only at the start of a regex")
                behind = _Behind(is_all=True)
            elif isinstance(part, Lookaround) and not part.ahead:
                behind = self._looking_behind(behind, part)
            elif isinstance(part, Repeat) and (loop := self._loop(part, ends_text=rest == [END])):
                behind = self._longer(behind, loop, part)
            else:
                return self._depending_on_rest(behind, part, rest, then)
        return self._joined(behind.symbol, then)

    def _depending_on_rest(self, behind: _Behind, part: Expression, rest: list[Expression], then: str) -> str:
        if isinstance(part, Repeat):
            return self._follow(behind, [_peeled(part), *rest], then)
        if isinstance(part, Either):
            onward = self._follow(_Behind(), rest, then)
            return self.define(" | ".join(self._follow(behind, [option], onward) for option in part.children()))
        here = _Behind(is_all=behind.is_all and behind.symbol == _NOTHING)
        onward = self._follow(here, rest, then)
        if isinstance(part, Lookaround):
            onward = self._where(onward, self._follow(here, [part.body], self._any_bytes), part)
        else:  # it is END
            onward = self.define(f"{onward} & {_NOTHING}")
        return self._joined(behind.symbol, onward)

    def _looking_behind(self, behind: _Behind, look: Lookaround) -> _Behind:
        shortest, longest = widths(look.body)
        if looks_around(look.body) or not shortest or not (behind.is_all or longest <= behind.shortest):
            raise GrammarError("a lookbehind or \\b is supported only after plain text that is at least as long")
        symbol = self._where(behind.symbol, self._joined(self._any_text, self._regex(look.body)), look)
        return _Behind(symbol, max(behind.shortest, 0 if look.negated else shortest), behind.is_all)

    def _loop(self, part: Repeat, *, ends_text: bool) -> str | None:
        """The terminal for a repeat that has lookarounds, or None if the repeat depends on the text around it."""
        if _is_self_contained(part.node):
            return self.define(self._follow(_Behind(), [part.node], _NOTHING) + quantifier(part))
        match _in_runs([part.node]):
            case [Lookaround(body, True, True) as look, char] if ends_text and widths(body)[0]:  # as in ((?!ab).)*$
                if widths(char) == (1, 1) and not looks_around(char):
                    found = self._follow(_Behind(self._any_text), [body], self._any_bytes)
                    return self._where(self._regex(Repeat(char, part.min_times, part.max_times)), found, look)
        return None

    def _where(self, symbol: str, condition: str, look: Lookaround) -> str:
        return self.define(f"{symbol} & {'~' * look.negated}{condition}")

    def _longer(self, behind: _Behind, symbol: str, part: Expression) -> _Behind:
        return _Behind(self._joined(behind.symbol, symbol), behind.shortest + widths(part)[0], behind.is_all)

    def _joined(self, first: str, second: str) -> str:
        if _NOTHING in (first, second):
            return second if first == _NOTHING else first
        return self.define(f"{first} {second}")

    def _regex(self, plain: Expression) -> str:
        regex = as_regex(plain, self._spell)
        return self.define(f"/{regex}/") if regex else _NOTHING


def looks_around(regex: Expression) -> bool:
    """Whether it has a lookaround or an anchor."""
    return any(isinstance(node, Lookaround) or node in (START, END) for node in nodes([regex]))


def _in_runs(parts: list[Expression]) -> list[Expression]:
    """Flattens nested series, and then groups each run of parts without lookarounds into one series."""
    flat: list[Expression] = []
    unseen = parts[::-1]
    while unseen:
        if isinstance(part := unseen.pop(), Series):
            unseen += reversed(part.nodes)
        else:
            flat.append(part)
    return [part for looks, run in groupby(flat, looks_around) for part in (run if looks else [Series(list(run))])]


def _is_self_contained(body: Expression) -> bool:
    """Whether its lookarounds see only its own text."""
    parts = _in_runs([body])
    for at, part in enumerate(parts):
        if isinstance(part, Lookaround):
            beside = parts[at + 1 :] if part.ahead else parts[:at][-1:]
            if looks_around(part.body) or widths(part.body)[1] > widths(Series(beside))[0]:
                return False
        elif part in (START, END) or (looks_around(part) and not all(map(_is_self_contained, part.children()))):
            return False
    return True


def _peeled(part: Repeat) -> Expression:
    """The same repeat, with its first copy written out."""
    if part.max_times is None or part.max_times > _MAX_UNROLLED:
        raise GrammarError(f"a group whose lookaround or anchor sees past it may repeat {_MAX_UNROLLED} times at most")
    once = series(part.node, repeat(part.node, max(part.min_times - 1, 0), part.max_times - 1)) or NO_CHAR
    return once if part.min_times else Either([once, EMPTY])


@lru_cache(4_096)
def _in_json(chars: str) -> str:
    """A regex for the spellings of a class's characters."""
    if _PLAIN_CLASS.fullmatch(chars):
        return chars
    members = Recognizer(f"start: /{chars}/")
    escapes = "".join(json.dumps(char)[2] for char in _SHORT_ESCAPES if members.accepts(char)).replace("\\", r"\\")
    bare = _CLASS.sub(lambda found: f"[{found[0]}--{_NEVER_BARE}]", chars)
    return rf"({bare}|\\[{escapes}])" if escapes else bare
