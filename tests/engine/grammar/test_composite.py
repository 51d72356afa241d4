"""Grammars made of parts, as tool calls need them."""

import json
import random
import re
from itertools import product

import pytest

from kvbaton.errors import InvalidRequest
from kvbaton_engine.grammar import compiler

THINK_END, EOS, SPECIAL = 256, {259, 260}, 261
WORDS = ["".join(letters) for length in range(5) for letters in product("ab", repeat=length)]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


def part(value):
    return {"text": value} if isinstance(value, str) else value


def sequence(*parts):
    return {"sequence": {"parts": list(map(part, parts))}}


def one_of(*parts):
    return {"one_of": {"parts": list(map(part, parts))}}


def repeat(body, low=0, high=None):
    return {"repeat": {"part": part(body), "min": low, "max": high}}


def free(*until, not_starting_with=()):
    return {"free_text": {"until": until, "not_starting_with": not_starting_with}}


def value(schema, fallback=""):
    return {"json_schema": json.dumps(schema), "fallback_schema": fallback}


def call(tools):
    return sequence('{"name": "', one_of(*(sequence(f'{name}", "arguments": ', tools[name]) for name in tools)), "}")


def text_or_calls(tools, opening="<tool_call>"):
    block = sequence({"special_token": opening}, "\n", call(tools), "\n</tool_call>", free(opening))
    return sequence(free(opening), repeat(block))


def after(compiled, tokens):
    matcher = compiled.matcher()
    for token in tokens:
        matcher.advance(token)
    return matcher


def assert_written_in_its_own_tokens(real, compiled, text):
    matcher = compiled.matcher()
    for token in real.vocabulary.tokenizer.encode(text).ids:
        assert token in real.ids(matcher), real.text([token])
        matcher.advance(token)
    assert real.vocabulary.eos_ids[0] in real.ids(matcher)


def random_tree(rng, depth):
    """A grammar, and a regex for the same texts."""
    if depth == 0:
        text, regex = rng.choice(["a", "b", "ab", "aa", ""]), rng.choice(["a+", "b?", "[ab]b"])
        return rng.choice([(part(text), text), ({"regex": regex}, regex)])
    (left, first), (right, second) = random_tree(rng, depth - 1), random_tree(rng, rng.randrange(depth))
    low, high = rng.choice([(0, None), (1, None), (0, 1), (1, 2)])
    return rng.choice(
        [
            (sequence(left, right), first + second),
            (one_of(left, right), f"({first}|{second})"),
            (sequence(repeat(left, low, high), right), f"({first}){{{low},{high or ''}}}{second}"),
        ]
    )


def test_every_reading_of_a_tree_is_followed(spelled):
    rng = random.Random(0)
    for _ in range(30):
        tree, regex = random_tree(rng, 3)
        compiled = spelled.compile(**tree)
        assert [w for w in WORDS if spelled.accepts(compiled, w)] == [w for w in WORDS if re.fullmatch(regex, w)], regex


def test_free_text_masks_no_token_and_a_call_is_held_to_its_tool(real):
    compiled = real.compile(**text_or_calls({"weather": value(CITY), "wait": value({"type": "integer"})}))
    encode = real.vocabulary.tokenizer.encode
    for text in ("", "Well, a < b", "<tool"):
        assert len(real.ids(after(compiled, encode(text).ids))) == len(real.vocabulary)
    good = '<tool_call>\n{"name": "weather", "arguments": {"city": "Paris."}}\n</tool_call>'
    assert_written_in_its_own_tokens(real, compiled, f"Let me see.{good}\n{good} Done.")
    assert real.accepts(compiled, '<tool_call>\n{"name": "wait", "arguments": 12}\n</tool_call>')
    for bad in (good.replace("weather", "Paris"), good.replace("weather", "wait"), good[:-1], "<tool_call>"):
        assert not real.accepts(compiled, bad)


def test_a_token_may_span_parts(real):
    arguments = sequence("a=", value({"type": "string"}), ", b=", value({"type": "array"}), ", c=", {"regex": "[a-z]+"})
    compiled = real.compile(**sequence("[", one_of(sequence("f(", arguments, ")"), "g()"), "]"))
    assert_written_in_its_own_tokens(real, compiled, '[f(a="Why?", b=["x"], c=abc)]')
    assert_written_in_its_own_tokens(real, compiled, "[g()]")


def test_a_call_and_json_may_start_alike(spelled):
    nation = {"type": "object", "properties": {"nation": {"type": "null"}}, "required": ["nation"]}
    compiled = spelled.compile(**one_of(call({"f": value(CITY)}), value(nation)))
    assert spelled.accepts(compiled, '{"nation": null}')
    assert spelled.accepts(compiled, '{"name": "f", "arguments": {"city": ""}}')


def test_free_text_cannot_open_like_a_call(spelled):
    compiled = spelled.compile(**one_of("[f()]", free(not_starting_with=["[f(", "[g("])))
    good, bad = ["[f()]", "", "[f", " [fine]", "a [g("], ["[f(1)]", "[g()]", " \n[f(x"]
    assert [text for text in good + bad if spelled.accepts(compiled, text)] == good


def test_a_trigger_that_nothing_follows_cannot_be_written(spelled):
    compiled = spelled.compile(**repeat(free("aab", "<sp>")))
    assert [text for text in ("aa b", "aaab", "<sp>") if spelled.accepts(compiled, text)] == ["aa b"]
    assert SPECIAL not in spelled.ids(compiled.matcher())


def test_a_marker_is_one_token_if_the_vocabulary_has_it(spelled):
    markers = [{"special_token": text} for text in ("<sp>", "</think>", "<x>", "<eot>")]
    compiled = spelled.compile(**sequence(*markers))
    tokens = [SPECIAL, THINK_END, *b"<x>"]
    for count, token in enumerate(tokens):
        assert list(spelled.ids(after(compiled, tokens[:count]))) == [token]
    assert set(spelled.ids(after(compiled, tokens))) == EOS


def test_a_special_token_ends_free_text_but_is_never_inside_json(spelled):
    compiled = spelled.compile(**sequence(free(), {"special_token": "<sp>"}, value({"type": "string"})))
    for trigger in ([SPECIAL], b"<sp>"):
        assert list(spelled.ids(after(compiled, [*b"a<", *trigger]))) == [ord('"')]
    assert SPECIAL not in spelled.ids(after(compiled, [SPECIAL, ord('"')]))


def test_a_schema_that_cannot_be_enforced_falls_back_if_it_may(spelled):
    hard = {"type": "object", "properties": {"a": {"$ref": "elsewhere.json"}}}
    compiled = spelled.compile(**value(hard, fallback='{"type": "object"}'))
    assert spelled.accepts(compiled, '{"b": [1]}') and not spelled.accepts(compiled, "[]")
    with pytest.raises(InvalidRequest, match="outside this schema"):
        spelled.compile(**one_of(*(value({"const": i}) for i in range(20)), value(hard)))


def test_of_many_lenient_tools_only_the_one_that_is_called_is_compiled(real, monkeypatch):
    compiled_schemas, plain_schema = [], compiler.plain_schema
    monkeypatch.setattr(compiler, "plain_schema", lambda text: compiled_schemas.append(text) or plain_schema(text))
    tools = {f"tool_{i}": value(CITY | {"title": str(i)}, fallback="{}") for i in range(512)}
    text = '<tool_call>\n{"name": "tool_51", "arguments": {"city": "Oslo"}}\n</tool_call>'
    assert_written_in_its_own_tokens(real, real.compile(**text_or_calls(tools)), text)
    assert compiled_schemas == [tools["tool_51"]["json_schema"]]


@pytest.mark.parametrize("written", ['{"fruit": "', '{"fruit":"', '\n{\n  "fruit" :  "', '{"a": [1,\t2], "fruit": "é'])
def test_written_text_is_continued(spelled, written):
    compiled = spelled.compile({"type": "object"}, written=written)
    assert spelled.accepts(compiled, 'fig"}') and not spelled.accepts(compiled, '{"fruit": "fig"}')


def test_written_text_may_end_in_a_thought(spelled):
    compiled = spelled.compile(regex="x", start_after="</think>", written="Hm.</thi")
    assert spelled.accepts(compiled, "nk>x") and not spelled.accepts(compiled, "x")


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        (one_of(), "no parts"),
        (sequence("a", {}), "empty"),
        (free(""), "1 to 256 bytes"),
        (repeat("a", 2, 1), "at least 2"),
        (repeat(repeat("", 2**31), 2**31), "more than 100000 parts"),
        (sequence({"text": "a", "written": "a"}), "outermost"),
        (value(CITY) | {"written": '{"town": '}, "does not fit the grammar, from 'town"),
    ],
)
def test_a_bad_tree_is_refused_with_the_reason(spelled, fields, reason):
    with pytest.raises(InvalidRequest, match=reason):
        spelled.compile(**fields)
