import json
import sys
from itertools import count, pairwise, product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvbaton_router.output.parsers import (
    TOOL_FORMATS,
    CallArguments,
    CallStart,
    Content,
    OutputParser,
    Reasoning,
    Thought,
    parse_forced,
)
from support.fuzzing.answers import CALL_PARSERS, parse

HERMES, LLAMA3, GRANITE, MISTRAL = (TOOL_FORMATS[name].parse for name in ("hermes", "llama3", "granite", "mistral"))
FORCED = parse_forced


def under_every_split(text, call_parser=None, reasoning=None):
    whole = parse([text], call_parser, reasoning)
    assert parse(list(text), call_parser, reasoning) == whole
    for cut in range(len(text) + 1):
        assert parse([text[:cut], text[cut:]], call_parser, reasoning) == whole
    return whole


F = '{"name": "f", "arguments": {"a": 1}}'
F_CALL = ("f", '{"a": 1}')
L = '{"name": "f", "parameters": {"a": 1}}'
TRICKY = json.dumps({"html": '</tool_call> \\" }]; <tool_call>é', "deep": [{"x": []}]}, ensure_ascii=False)


@pytest.mark.parametrize(
    ("call_parser", "text", "content", "calls"),
    [
        (HERMES, f"<tool_call>\n{F}\n</tool_call>", "", [F_CALL]),
        (HERMES, f"Let me see.\n\n<tool_call>{F}</tool_call>\n", "Let me see.", [F_CALL]),
        (HERMES, f"<tool_call>{F}</tool_call>\n<tool_call>{F}</tool_call>", "", [F_CALL] * 2),
        (HERMES, f"<tool_call>\n{F}\n{F}\n</tool_call>", "", [F_CALL] * 2),
        (HERMES, f"<tool_call>{F}\n<tool_call>{F}", "", [F_CALL] * 2),
        (HERMES, f"One\n<tool_call>{F}</tool_call>\nTwo", "One\nTwo", [F_CALL]),
        (HERMES, f'<tool_call>{{"name":"f","arguments":{TRICKY}}}</tool_call>', "", [("f", TRICKY)]),
        (HERMES, '<tool_call>{"arguments": {"a": 1}, "name": "f"}</tool_call>', "", [F_CALL]),
        (HERMES, '<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}</tool_call>', "", [F_CALL]),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"a": 1}, "id": "7"}</tool_call>', "", [F_CALL]),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"a": 1}</tool_call>', "", [F_CALL]),
        (HERMES, '<tool_call>{"name": "n\\u00e9"}</tool_call>', "", [("né", "{}")]),
        (HERMES, f"Use <tool_call> so: <tool_call>{F}</tool_call>", "Use <tool_call> so:", [F_CALL]),
        (LLAMA3, L, "", [F_CALL]),
        (LLAMA3, f"\n{F}\n", "", [F_CALL]),
        (LLAMA3, f"<|python_tag|>{L}; {L};{L};", "", [F_CALL] * 3),
        (LLAMA3, f"Sure. <|python_tag|>{L}", "Sure.", [F_CALL]),
        (LLAMA3, f'{{"type": "function", "name": "f", "parameters": {TRICKY}}}', "", [("f", TRICKY)]),
        (LLAMA3, f"{L}\nDone.", "Done.", [F_CALL]),
        (LLAMA3, f'{L}; {{"name": "g", "para', '; {"name": "g", "para', [F_CALL]),
        (GRANITE, f"<|tool_call|>[{F}]", "", [F_CALL]),
        (GRANITE, f"\n<tool_call> [\n    {F},\n    {F}\n]\n", "", [F_CALL] * 2),
        (GRANITE, f"One [1]\n<|tool_call|>[{F}]\nTwo<|tool_call|>{F} Three", "One [1]\nTwo Three", [F_CALL] * 2),
        (GRANITE, f" [ {F}, {F}]", "", [F_CALL] * 2),
        (GRANITE, f'<|tool_call|>[{{"arguments": {TRICKY}, "name": "f"}}]', "", [("f", TRICKY)]),
        (GRANITE, f'<|tool_call|>[{F}, {{"na', ', {"na', [F_CALL]),
        (MISTRAL, f"[TOOL_CALLS] [{F}, {F}]", "", [F_CALL] * 2),
        (MISTRAL, f'[TOOL] [[TOOL_CALLS][{F[:-1]}, "id": "a1b2c3d4e"}}]', "[TOOL] [", [F_CALL]),
        (FORCED, F, "", [F_CALL]),
        (FORCED, f"\n[{F}, {F}]", "", [F_CALL] * 2),
        (FORCED, f'[{{"name":"f","arguments":{TRICKY}}}]', "", [("f", TRICKY)]),
    ],
)
def test_calls_are_found(call_parser, text, content, calls):
    assert under_every_split(text, call_parser) == ("", content, calls)


@pytest.mark.parametrize(
    ("call_parser", "text"),
    [
        (None, f" <think>a</think> <tool_call>{F}</tool_call> "),
        (HERMES, " a < b <tool_cal <<tool \n"),
        (HERMES, F),
        (HERMES, "Write <tool_call> and </tool_call> around it."),
        (HERMES, '<tool_call>{"city": "Oslo"}</tool_call>'),
        (HERMES, '<tool_call>{"name": 3, "arguments": {}}</tool_call>'),
        (HERMES, '<tool_call>{"name": "", "arguments": {}}</tool_call>'),
        (HERMES, '<tool_call>{"name": "\\ud800", "arguments": {}}</tool_call>'),
        (HERMES, '<tool_call>{"name": "f", "arguments": [1]}</tool_call>'),
        (GRANITE, '[{"name": "Ada"}, {"name": "Bo"}]'),
        (GRANITE, " [1, 2] <|tool_call|> is the tag, <|tool"),
        (GRANITE, "<|tool_call|>[]"),
        (GRANITE, f"A call looks like [{F}]"),
        (MISTRAL, "[TOOL_CALL] [TOOL_CALLS] none ["),
        (LLAMA3, '{"name": "Ada"}'),
        (LLAMA3, '{"name": "Ada", "age": 36}'),
        (LLAMA3, '{"name": "resnet", "parameters": 25000000}'),
        (LLAMA3, '{"name": "f", "parameters": {"a": 1}, "result": 2}'),
        (LLAMA3, '{"name": "f", "parameters": {a: 1}}'),
        (LLAMA3, f"A call looks like {L}"),
        (LLAMA3, '  <|python_tag|>search.call(query="x")'),
    ],
)
def test_text_that_only_looks_like_a_call_stays_content(call_parser, text):
    assert under_every_split(text, call_parser) == ("", text, [])


@pytest.mark.parametrize(
    ("call_parser", "opening"),
    [(HERMES, "<tool_call>\n"), (GRANITE, "<|tool_call|>["), (MISTRAL, "[TOOL_CALLS] ["), (FORCED, "[")],
)
def test_a_call_cut_short_loses_nothing(call_parser, opening):
    head = opening + '{"name": "f", "arguments": '
    text = head + TRICKY
    for end in range(len(text) + 1):
        expected = ("", text[:end], []) if end <= len(head) else ("", "", [("f", text[len(head) : end])])
        assert parse([text[:end]], call_parser) == expected


def test_a_bare_call_cut_short_is_content():
    for end in range(len(L)):
        assert parse([L[:end]], LLAMA3) == ("", L[:end], [])


@pytest.mark.parametrize(
    ("reasoning", "text", "thought", "content"),
    [
        (Reasoning.POSSIBLE, "<think>\nHm.\n\nSo.\n</think>\n\nYes. ", "Hm.\n\nSo.", "Yes. "),
        (Reasoning.POSSIBLE, "\n<think>\n\n</think>\n\nYes", "", "Yes"),
        (Reasoning.POSSIBLE, " <thin ice> <think>a</think>", "", " <thin ice> <think>a</think>"),
        (Reasoning.POSSIBLE, "<think>a</think>b</think><think>", "a", "b</think><think>"),
        (Reasoning.POSSIBLE, "<think>a < b </thi", "a < b </thi", ""),
        (Reasoning.POSSIBLE, "<thi", "", "<thi"),
        (Reasoning.OPEN, "Hm.\n</think>\n\nYes", "Hm.", "Yes"),
        (Reasoning.OPEN, "<think>Hm.</think>Yes", "Hm.", "Yes"),
        (Reasoning.OPEN, "</think>Yes", "", "Yes"),
        (Reasoning.OPEN, "Still going ", "Still going ", ""),
        (Reasoning.OPEN_EXACT, "Hm.</think> \nyes", "Hm.", " \nyes"),
    ],
)
def test_a_think_block_is_told_from_the_answer(reasoning, text, thought, content):
    assert under_every_split(text, None, reasoning) == (thought, content, [])


@pytest.mark.parametrize("tool_format", TOOL_FORMATS.values(), ids=repr)
def test_each_format_reads_the_calls_that_it_writes(tool_format):
    calls = [f'{{"name": "{name}", "{tool_format.arguments_key}": {TRICKY}}}' for name in "fg"]
    assert under_every_split(tool_format.write(calls), tool_format.parse) == ("", "", [("f", TRICKY), ("g", TRICKY)])


def test_a_call_inside_a_thought_is_only_thought():
    call = f"<tool_call>{F}</tool_call>"
    assert under_every_split(f"<think>{call}</think>\n{call}", HERMES, Reasoning.POSSIBLE) == (call, "", [F_CALL])


def test_text_and_arguments_are_passed_on_as_they_come():
    parser = OutputParser(HERMES, Reasoning.POSSIBLE)
    assert parser.feed("<think>Hm") == [Thought("Hm")]
    assert parser.feed("[") == [Thought("[")]
    assert parser.feed("</think>Well <tool") == [Content("Well")]
    assert parser.feed('_call>{"name": "f", "arguments": {"a') == [CallStart(0, "f"), CallArguments(0, '{"a')]
    assert parser.feed('": 1}}') == [CallArguments(0, '": 1}')]


FRAGMENTS = [
    *["<tool_call>", "</tool_call>", "<think>", "</think>", "<|python_tag|>", '{"name": "f"', ', "arguments": '],
    *["<|tool_call|>", "[TOOL_CALLS]", F, L, '"parameters":', '"id": "1"', *'{}[]<",;:\\ \nxé'],
]


@settings(max_examples=400)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=14), st.data())
def test_any_text_under_any_split_joins_up_to_the_whole_parse(fragments, data):
    text = "".join(fragments)
    cuts = sorted(data.draw(st.sets(st.integers(0, len(text)))) | {0, len(text)})
    parts = [text[start:end] for start, end in pairwise(cuts)]
    for call_parser, reasoning in product(CALL_PARSERS, [None, *Reasoning]):
        thought, content, calls = whole = parse([text], call_parser, reasoning)
        assert parse(parts, call_parser, reasoning) == whole
        assert (thought + content + str(calls)).count("x") == text.count("x")
        if not calls and reasoning is None:
            assert content == text


@pytest.mark.parametrize(
    "unit", [" ", "<", "<tool_call>", '<tool_call>{"name": "', f"<tool_call>{F} ", f"{L};", "\\", "[", "[TOOL_CALLS]["]
)
@pytest.mark.parametrize("call_parser", [HERMES, LLAMA3, GRANITE, MISTRAL])
def test_work_is_linear_in_the_text(call_parser, unit):
    def calls_made(repeats):
        events = count()
        sys.setprofile(lambda *_: next(events))
        try:
            parse(list(unit * repeats), call_parser, Reasoning.POSSIBLE)
        finally:
            sys.setprofile(None)
        return next(events)

    assert calls_made(200) < 2.1 * calls_made(100)
