import random
import re
from itertools import product

import pytest

from kvbaton.errors import InvalidRequest
from kvbaton_engine.grammar.regex import matches, parse_regex

WORDS = ["".join(letters) for length in range(4) for letters in product("abc", repeat=length)]
SUMS = r"""
# Sums of numbers and names.
root ::= term (ws [-+] ws term)*
term ::= [0-9]{1,3} | name
       | "(" root ")"
name ::= "\u00e9" [^\x00-\x60]? | "\"" . "\""
ws   ::= " "?  # one space at most
"""


def random_regex(rng, depth):
    if depth == 0:
        return rng.choice(["a", "b", "c", "[ab]", "[^a]", ""])
    left, right = random_regex(rng, depth - 1), random_regex(rng, rng.randrange(depth))
    return rng.choice([left + right, f"({left}|{right})", f"({left}){rng.choice(['*', '+', '?', '{1,2}'])}{right}"])


def test_a_regex_allows_just_what_python_matches(spelled):
    rng = random.Random(0)
    for regex in (random_regex(rng, 4) for _ in range(30)):
        compiled = spelled.compile(regex=regex)
        assert [w for w in WORDS if spelled.accepts(compiled, w)] == [w for w in WORDS if re.fullmatch(regex, w)], regex


def test_a_pattern_finds_just_what_python_finds():
    rng = random.Random(1)
    for _ in range(100):
        regex = rng.choice(["{}{}", "^{}{}", "{}{}$", "^{}|{}$"]).format(random_regex(rng, 2), random_regex(rng, 2))
        pattern = parse_regex(regex, search=True)
        assert [w for w in WORDS if matches(pattern, w)] == [w for w in WORDS if re.search(regex, w)], regex


CHOICES = ['say "hi"', "a\\b/c", "two\nlines", "日本語 🙂", "a|b.*", "<eos>", "nul\0", "a", ""]


@pytest.mark.parametrize(
    ("fields", "good", "bad"),
    [
        ({"choices": {"texts": CHOICES}}, CHOICES, ["b", "a\\", "two"]),
        ({"regex": r"(?i)^(?<x>k)\d\W$"}, ["k1-", "K2 "], ["k1a", "k1é", "k\u0663-"]),
        ({"ebnf": SUMS}, ["1 + (22-é)", "éz", '"\n"'], ["1234", "1  + 2", "(1", "éA"]),
        ({"ebnf": "\ufeff" + SUMS.replace("\n", "\r\n")}, ["1+2"], ["1+"]),
        ({"ebnf": 'root ::= word "s" | "x" stuck\nword ::= [a-z]+\nstuck ::= "1" stuck'}, ["cats"], ["cat", "x1"]),
    ],
)
def test_texts_are_allowed_as_written(spelled, fields, good, bad):
    compiled = spelled.compile(**fields)
    assert [text for text in good + bad if spelled.accepts(compiled, text)] == good


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({}, "empty"),
        ({"json_schema": "{"}, "not valid JSON"),
        ({"choices": {}}, "no text"),
        ({"choices": {"texts": ["x" * 20_000]}}, "more than 10000 characters"),
        ({"regex": "("}, "not a valid regex"),
        ({"regex": r"(a)\1"}, "backreference"),
        ({"regex": "a^b"}, "only at the start"),
        ({"regex": r"[^\s\S]"}, "no text"),
        ({"regex": "a{999999}"}, "over the limit"),
        ({"regex": "(a{9999}){9999}"}, "multiply"),
        ({"regex": "(" * 3000 + ")" * 3000}, "deeply"),
        ({"ebnf": 'start ::= "a"'}, "no rule named root"),
        ({"ebnf": "root ::= other"}, "other, which is not defined"),
        ({"ebnf": 'root ::= "a"\nb ::= "c'}, "line 2"),
        ({"ebnf": 'root ::= "a" root'}, "no text"),
        ({"ebnf": "root ::= " + "(" * 3000}, "deep"),
        ({"ebnf": "root ::= r0 " + "".join(f"r{i} ::= {'(x ' * 25}r{i + 1}{')?' * 25} " for i in range(99))}, "deep"),
    ],
)
def test_a_bad_grammar_is_refused_with_the_reason(spelled, fields, reason):
    with pytest.raises(InvalidRequest, match=reason):
        spelled.compile(**fields)
