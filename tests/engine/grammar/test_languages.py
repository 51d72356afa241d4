import random
import re
from itertools import product

import pytest

from kvbaton.errors import InvalidRequest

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


def random_rule(rng, depth):
    """Its text, and a function from the languages of the rules to its own, as far as WORDS go."""
    if depth == 0:
        if rng.random() < 0.35:
            name = rng.choice(["root", "other"])
            return name, lambda languages: languages[name]
        text, words = rng.choice([('"a"', "a"), ('"c"', "c"), ("[ab]", "ab"), ('"ab"', ["ab"]), ('""', [""])])
        return text, lambda _: set(words)
    (left, of_left), (right, of_right) = random_rule(rng, depth - 1), random_rule(rng, rng.randrange(depth))

    def joined(*languages):
        return {"".join(parts) for parts in product(*languages)}.intersection(WORDS)

    return rng.choice(
        [
            (f"{left} {right}", lambda known: joined(of_left(known), of_right(known))),
            (f"({left} | {right})", lambda known: of_left(known) | of_right(known)),
            (f"{right} ({left})?", lambda known: joined(of_right(known), of_left(known) | {""})),
            (f"({left})* {right}", lambda known: joined(*[of_left(known) | {""}] * 3, of_right(known))),
        ]
    )


def test_every_string_of_a_grammar_is_reachable_and_no_other(spelled):
    rng = random.Random(2)
    for _ in range(60):
        rules = {"root": random_rule(rng, 3), "other": random_rule(rng, 2)}
        known = {name: set() for name in rules}
        while known != (known := {name: language(known) for name, (_, language) in rules.items()}):
            pass
        if known["root"]:
            ebnf = "\n".join(f"{name} ::= {text}" for name, (text, _) in rules.items())
            compiled = spelled.compile(ebnf=ebnf)
            assert {word for word in WORDS if spelled.accepts(compiled, word)} == known["root"], ebnf


@pytest.mark.parametrize(
    "fields",
    [
        {"regex": r"(.{1,80}\n?){1,10}"},
        {"ebnf": 'root ::= [a-z ] root | ""'},
        {"ebnf": "root ::= root root | [a-z ]"},
        {"ebnf": 'root ::= [a-z ] rest\nrest ::= root | ""'},
    ],
)
def test_a_long_answer_can_be_finished(real, fields):
    matcher = real.compile(**fields).matcher()
    for token in real.vocabulary.tokenizer.encode(" and so on" * 20).ids:
        assert token in real.ids(matcher)
        matcher.advance(token)
    assert real.vocabulary.eos_ids[0] in real.ids(matcher)


@pytest.mark.parametrize(
    "fields",
    [
        {"regex": "(.{0,30}e.{0,30}){1,300}"},
        {"regex": r"\d{33}(.{1,80}\n?){1,1000}"},
        {"ebnf": 'root ::= [0-9]{33} line{1,1000}\nline ::= [^\\n]{1,80} "\\n"?'},
    ],
)
def test_a_grammar_whose_masks_are_costly_is_refused_before_any_answer(real, fields):
    with pytest.raises(InvalidRequest, match="more work than one token may take"):
        real.compile(**fields)


def test_a_pattern_finds_just_what_python_finds(spelled):
    rng = random.Random(1)
    for _ in range(20):
        regex = rng.choice(["{}{}", "^{}{}", "{}{}$", "^{}|{}$"]).format(random_regex(rng, 2), random_regex(rng, 2))
        found = [w for w in WORDS if re.search(regex, w)]
        for schema in ({"pattern": regex}, {"pattern": regex, "enum": [*WORDS, None]}):
            compiled = spelled.compile(schema)
            assert [w for w in WORDS if spelled.accepts(compiled, f'"{w}"')] == found, schema


def random_lookarounds(rng, depth):
    if depth == 0:
        return rng.choice(["a", "b", " ", "[ab]", ".", ".*", "a?", "b+"] * 3 + ["^", "$", r"\b", "(?<=a)", "(?<!b)"])
    left, right = random_lookarounds(rng, depth - 1), random_lookarounds(rng, rng.randrange(depth))
    count = rng.choice(["*", "?", "{1,2}"])
    forms = ["{}{}", "{}{}", "({}|{})", "(?={}){}", "(?!{}){}", "{}(?!{})", "({})COUNT{}", "((?!{}).)*{}$"]
    return rng.choice(forms).format(left, right).replace("COUNT", count)


def test_lookarounds_allow_just_what_python_matches(spelled):
    rng, served = random.Random(0), 0
    words = [word.replace("c", " ") for word in WORDS if word]
    for _ in range(60):
        regex = random_lookarounds(rng, rng.choice([2, 3]))
        for fields, quote in (({"regex": regex}, ""), ({"schema": {"pattern": f"^(?:{regex})"}}, '"')):
            found = [word for word in words if (re.match if quote else re.fullmatch)(regex, word)]
            try:
                compiled = spelled.compile(**fields)
            except InvalidRequest as error:
                assert not (found and "no text" in str(error)), regex
                continue
            served += 1
            assert [word for word in words if spelled.accepts(compiled, quote + word + quote)] == found, fields
    assert served > 50


CHOICES = ['say "hi"', "a\\b/c", "two\nlines", "日本語 🙂", "a|b.*", "<eos>", "nul\0", "a", ""]


@pytest.mark.filterwarnings("ignore:Possible .*set")
@pytest.mark.parametrize(
    ("fields", "good", "bad"),
    [
        ({"choices": {"texts": CHOICES}}, CHOICES, ["b", "a\\", "two"]),
        ({"regex": r"(?i)^(?<x>k)\d\W$"}, ["k1-", "K2 "], ["k1a", "k1é", "k\u0663-"]),
        ({"regex": r"[a&&b][[:c]{,2}x{\Z"}, ["&x{", "a[:x{"], ["&x"]),
        ({"regex": r"(?i)[^é\d]\S[^\W]"}, ["aé_"], ["Éaa", "\u0663aa", "a\xa0a", "aaé"]),
        ({"regex": "[^a]."}, ["\né"], ["a.", ".\n", b"\xed\xa0\x80.", b".\xed\xa0\x80"]),
        ({"ebnf": r'root ::= [a&&b] [+--] "\x2eab" [^] [#/]'}, ["&,.ab\n#", "a-.ab./"], ["&a.ab.#"]),
        ({"ebnf": 'root ::= aB a-b start\naB ::= "1" a-b ::= "2" start ::= | "3"'}, ["12", "123"], ["1"]),
        ({"ebnf": 'root ::= [a-z]+ more\nmore ::= "s" | "s" "(" root ")"'}, ["cats", "ss(as(bs))"], ["s", "as(a)"]),
        ({"ebnf": 'root ::= ("a" | "aé") rest\nrest ::= "è" | "(" rest ")"'}, ["aè", "aéè"], ["aé"]),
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
        ({"regex": "a*+"}, "possessive"),
        ({"regex": "(" * 3000 + ")" * 3000}, "deeply"),
        ({"ebnf": 'start ::= "a"'}, "no rule named root"),
        ({"ebnf": "root ::= other"}, "other, which is not defined"),
        ({"ebnf": 'root ::= "a"\nb ::= "c'}, "line 2"),
        ({"ebnf": 'root ::= "a"\n\nb ::= "c" | *\nc ::= "d"'}, "line 3"),
        ({"ebnf": 'root ::= "a"\nroot ::= "b"'}, "line 2: rule root is defined twice"),
        ({"ebnf": 'root ::= "a"{2,1}'}, "at least 2"),
        ({"ebnf": r'root ::= "\ud800"'}, "no character"),
        ({"ebnf": r"root ::= [\d]"}, "unknown escape"),
        ({"ebnf": r"root ::= [^\x00-ab-\U0010ffff]"}, "no text"),
        ({"ebnf": "root ::= " + '"a"? ' * 30_000}, "optional parts in a row"),
        ({"ebnf": "root ::= " + "b " * 200 + "\nb ::= " + '"a"? ' * 200}, "optional parts in a row"),
        ({"ebnf": 'root ::= "a" root'}, "no text"),
        ({"ebnf": "root ::= " + "(" * 3000}, "deep"),
        (
            {"ebnf": "root ::= r0 " + "".join(f"r{i} ::= {'(. ' * 25}r{(i + 1) % 99}{')?' * 25} " for i in range(99))},
            "deep",
        ),
    ],
)
def test_a_bad_grammar_is_refused_with_the_reason(spelled, fields, reason):
    with pytest.raises(InvalidRequest, match=reason):
        spelled.compile(**fields)
