"""GBNF, the dialect of EBNF that llama.cpp made common. llguidance's reader parses it.

That reader takes `\\u00e9` for `\\ue9`, ends a rule at a line break, and passes a class on as a regex. So the text is
first spelled in a way that it cannot misread.
"""

import re
from typing import NoReturn

from llguidance.gbnf_to_lark import GbnfToLarkError, GrammarParser

from kvbaton_engine.grammar.expressions import ANY_CHAR, GrammarError, Rules, chars, escaped

_MAX_RULES = 1_000
_MAX_DEPTH = 32

_TOKEN = re.compile(
    r"""
      "(?P<literal>(?:[^"\\]|\\.)*+)"
    | \[(?P<negated>\^?+)(?P<class>(?:[^]\\]|\\.)*+)]
    | (?P<defined>[\w-]++)\s*+::=
    | (?P<comment>\#[^\r\n]*)
    | [\w-]+ | .
    """,
    re.VERBOSE | re.DOTALL,
)
_CHAR = r"\\x[0-9A-Fa-f]{2}|\\u[0-9A-Fa-f]{4}|\\U[0-9A-Fa-f]{8}|\\?."
_RANGE = re.compile(f"({_CHAR})(?:-({_CHAR}))?", re.DOTALL)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "v": "\v", "b": "\b", "0": "\0"}


def parse_gbnf(source: str) -> Rules:
    try:
        parsed = GrammarParser().parse(_respelled(source.removeprefix("\ufeff")))
    except GbnfToLarkError as error:
        _fail(error.pos.text, error.pos.pos, str(error).partition(" at line ")[0].lower())
    except ValueError:
        raise GrammarError("it has a repetition count that is not a number") from None
    if "root" not in parsed:
        raise GrammarError("it has no rule named root")
    return {name: rule.alternatives for name, rule in parsed.items()}


def _respelled(source: str) -> str:
    """Rewrites GBNF for llguidance's reader, with each rule's body in brackets so that it may span lines.

    The line breaks that it adds are carriage returns, which leave the line numbers in errors unchanged.
    """
    pieces: list[str] = []
    defined: set[str] = set()
    depth = 0
    for token in _TOKEN.finditer(source):
        try:
            depth += (token[0] == "(") - (token[0] == ")")
            if not 0 <= depth <= _MAX_DEPTH:
                raise GrammarError(f"groups do not match, or nest more than {_MAX_DEPTH} deep")
            if (name := token["defined"]) is None:
                pieces.append(_token(token))
                continue
            if name in defined:
                raise GrammarError(f"rule {name} is defined twice")
            if len(defined) == _MAX_RULES:
                raise GrammarError(f"it has more than {_MAX_RULES} rules")
            pieces.append((")\r" if defined else "") + f"{name} ::= (")
            defined.add(name)
        except GrammarError as error:
            _fail(source, token.start(), str(error))
    return "".join(pieces) + (")" if defined else "")


def _token(token: re.Match[str]) -> str:
    if token["literal"] is not None:
        return '"' + escaped("".join(chr(_code(char)) for char in re.findall(_CHAR, token["literal"], re.DOTALL))) + '"'
    if token["class"] is not None:
        ranges = [(_code(first), _code(last or first)) for first, last in _RANGE.findall(token["class"])]
        if any(first > last for first, last in ranges):
            raise GrammarError("a range runs backwards")
        return chars(ranges, negated=bool(token["negated"])).rx
    if token[0] in ('"', "["):
        raise GrammarError("a literal or a class is not closed")
    if token["comment"] or (token[0].isspace() and token[0] != "\n"):
        return " "
    return ANY_CHAR.rx if token[0] == "." else token[0]


def _code(char: str) -> int:
    if len(char) > 2:
        if (code := int(char[2:], 16)) > 0x10FFFF or 0xD800 <= code <= 0xDFFF:
            raise GrammarError(f"{char} is no character")
        return code
    if len(char) == 2 and char[1].isalnum():
        if char[1] not in _ESCAPES:
            raise GrammarError(f"{char} is an unknown escape")
        return ord(_ESCAPES[char[1]])
    return ord(char[-1])


def _fail(text: str, position: int, problem: str) -> NoReturn:
    line = text.count("\n", 0, position) + 1
    raise GrammarError(f"line {line}: {problem}") from None
