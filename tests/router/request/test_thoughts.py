"""The switches, the budget, stop strings beside thoughts, and answers that continue a message."""

from functools import cache

import pytest

from kvbaton.v1.common_pb2 import FINISH_REASON_STOP, Grammar
from support.chats import CALLS, QUESTION, SPELLED_CALLS, TOOLS, Chats, joined, save_spelling_tokenizer, turn

TURNS = (
    "{% for m in messages %}<turn>{{ '<think>' + m.reasoning_content + '</think>' if m.reasoning_content }}"
    "{{ m.content }}<end>{% endfor %}"
)
OPENINGS = {
    "switched": "{{ '<think>\\n\\n</think>\\n' if enable_thinking is false }}",
    "opens if asked": "{{ '<think>' if thinking else '</think>' }}",
    "always opens": "<think>\n",
    "may open": "",
}
TEMPLATES = {
    name: TURNS + "{% if add_generation_prompt %}<turn>" + end + "{% endif %}" for name, end in OPENINGS.items()
}
TEMPLATES["never thinks"] = "{% for m in messages %}<turn>{{ m.content }}<end>{% endfor %}"
ON = [
    {"enable_thinking": True},
    {"reasoning_effort": "minimal"},
    {"reasoning": {"effort": "high"}},
    {"reasoning": {"enabled": True}},
    {"thinking": {"type": "enabled", "budget_tokens": 99}},
    {"thinking": True},
    {"chat_template_kwargs": {"enable_thinking": True}, "reasoning_effort": "none"},
]
OFF = [
    {"enable_thinking": False},
    {"reasoning_effort": "none"},
    {"reasoning": {"effort": "none"}},
    {"reasoning": False},
    {"thinking": {"type": "disabled"}, "reasoning_effort": "high"},
    {"thinking_token_budget": 0},
    {"chat_template_kwargs": {"thinking": False}},
]
JSON_OBJECT = {"response_format": {"type": "json_object"}}
CALL = f"<tool_call>{SPELLED_CALLS[1]}</tool_call>"


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    @cache
    def load(style, tags=("<think>", "</think>"), **variables):
        folder = save_spelling_tokenizer(tmp_path_factory.mktemp("thinking"), TEMPLATES[style], plain=tags)
        return Chats(folder, chat_template_kwargs=variables)

    return load


@pytest.mark.parametrize("default", [True, False])
def test_every_switch_reaches_the_template_and_outranks_the_config(load, default):
    for style, on, off in (("switched", "<turn>", "</think>\n"), ("opens if asked", "<think>", "</think>")):
        chats = load(style, enable_thinking=default)
        assert all(chats.text([QUESTION], **fields).endswith(on) for fields in ON)
        assert all(chats.text([QUESTION], **fields).endswith(off) for fields in OFF)
        assert chats.text([QUESTION]).endswith(on if default else off)


@pytest.mark.parametrize(("style", "start"), [("always opens", ""), ("may open", "<think>")])
def test_where_the_template_has_no_switch_the_thought_is_left_empty(load, style, start):
    chats = load(style)
    for fields in OFF:
        plan = chats.plan([QUESTION], **fields)
        assert chats.read(plan, f"{start}\n</think>\n\nNo.<end>") == ("", "No.", [])
        assert not chats.allows(plan, f"{start}Hm</think>No.<end>")


def test_with_thinking_off_a_constrained_answer_begins_at_once(load):
    chats = load("may open")
    plan = chats.plan([QUESTION], enable_thinking=False, **JSON_OBJECT)
    assert (chats.allows(plan, "{}<end>"), chats.allows(plan, "<think></think>{}<end>")) == (True, False)


def test_on_a_model_that_does_not_think_the_switches_change_nothing(load):
    chats = load("never thinks")
    assert all(chats.plan([QUESTION], seed=1, **fields) == chats.plan([QUESTION], seed=1) for fields in ON + OFF)


@pytest.mark.parametrize("tags", [("<think>", "</think>"), ()])
@pytest.mark.parametrize("fields", [{}, JSON_OBJECT, {"tools": TOOLS}])
def test_a_budget_ends_the_thought_after_a_whole_character(load, tags, fields):
    chats = load("switched", tags)
    plan = chats.plan([QUESTION], thinking_token_budget=4, **fields)
    for thought in ("a", "abcd", "abc🙂"):
        output = f"<think>{thought}\n</think>\n{{}}<end>"
        assert chats.read(plan, output) == (thought, "{}", [])
        assert chats.deltas(plan, [chats.ids(output)])[-1].reasoning_tokens == len(thought.encode())
    assert chats.read(plan, "<think>ab</think>{}<end>") == ("ab", "{}", [])
    for output in ("<think>abcde</think>{}", "<think>abc🙂e</think>{}", "<think>abcd</think><think>e</think>{}"):
        assert not chats.allows(plan, f"{output}<end>")


@pytest.mark.parametrize(
    ("style", "output", "thought", "content"),
    [
        ("switched", "<think>\nHm.\n\nSo.\n</think>\n\nYes. ", "Hm.\n\nSo.", "Yes. "),
        ("switched", "\n<think>\n\n</think>\n\nYes", "", "Yes"),
        ("switched", " <thin ice> <think>a</think>", "", " <thin ice> <think>a</think>"),
        ("switched", "<think>a</think>b</think><think>", "a", "b</think><think>"),
        ("switched", "<think>a < b </thi", "a < b </thi", ""),
        ("always opens", "Hm.\n</think>\n\nYes", "Hm.", "Yes"),
        ("always opens", "<think>Hm.</think>Yes", "Hm.", "Yes"),
        ("never thinks", "<think>Hm.</think>", "", "<think>Hm.</think>"),
    ],
)
def test_a_thought_is_told_from_the_answer(load, style, output, thought, content):
    chats = load(style, ())
    assert chats.read(chats.plan([QUESTION]), f"{output}<end>") == (thought, content, [])


def test_a_call_inside_a_thought_is_only_thought(load):
    chats = load("switched")
    assert chats.read(chats.plan([QUESTION], tools=TOOLS), f"<think>{CALL}</think>\n{CALL}<end>") == (
        CALL,
        "",
        CALLS[1:],
    )


def test_under_a_grammar_the_content_is_just_what_was_constrained(load):
    chats = load("switched")
    assert chats.read(chats.plan([QUESTION], guided_regex=" a"), "<think>Hm</think> a<end>") == ("Hm", " a", [])
    assert chats.read(chats.plan([QUESTION], **JSON_OBJECT), "{}<end>") == ("", "{}", [])
    for marker, expected in (("</think>", ("Hm", "a", [])), ("So:", ("", "HmSo:a", []))):
        plan = chats.plan([QUESTION], grammar=Grammar(regex="a", start_after=marker))
        assert chats.read(plan, f"Hm{marker}a<end>") == expected


def test_stop_strings_apply_to_the_content_only(load):
    chats = load("switched")
    plan = chats.plan([QUESTION], tools=TOOLS, stop=["e", "\n", "So?"])
    assert chats.read(plan, f"<think>\ne\n</think>\n\nSo\n{CALL}<end>") == ("e", "So", CALLS[1:])
    [delta] = chats.deltas(plan, [chats.ids("<think>e</think>Ye")])
    assert (delta.reasoning, delta.text, delta.stop_string) == ("e", "Y", "e")
    [delta] = chats.deltas(plan, [chats.ids("So\n")], cut_short=True)  # the newline might have led up to a call
    assert (delta.text, delta.finish_reason) == ("So", FINISH_REASON_STOP)


@pytest.mark.parametrize("style", OPENINGS)
@pytest.mark.parametrize("fields", [{}, {"enable_thinking": False, "thinking_token_budget": -1}, JSON_OBJECT])
@pytest.mark.parametrize("last", [turn("assistant", "<think>\nIt"), turn("assistant", None, reasoning_content="It")])
def test_a_message_that_ends_inside_a_thought_resumes_as_reasoning(load, style, fields, last):
    chats = load(style)
    plan = chats.plan([QUESTION, last], continue_final_message=True, **fields)
    assert chats.planner.decode(list(plan.jobs[0].prompt)).endswith("<end><turn><think>\nIt")
    assert joined(chats.deltas(plan, [chats.ids(" is.</think>\n{}<end>")])) == (" is.", "{}", [])


@pytest.mark.parametrize(
    ("content", "rest", "wrong"),
    [
        ('{"fruit": "', 'fig"}', '{"a": 1}'),
        ('<think>[a</think>\n{\n  "a": ["]', '"]}', '"}'),
        ('See [1]:\n```json\n{"a": ', "1}", "{}"),
        ('{"a": 1}\n', "", "{}"),
        ("Here it is: ", "{}", "1}"),
    ],
)
def test_a_message_that_ends_inside_json_goes_on_with_that_value(load, content, rest, wrong):
    chats = load("switched")
    plan = chats.plan([QUESTION, turn("assistant", content)], continue_final_message=True, tools=TOOLS, **JSON_OBJECT)
    assert chats.read(plan, f"{rest}<end>") == ("", rest, [])
    assert not chats.allows(plan, f"{wrong}<end>")


def test_continued_text_keeps_its_space_and_may_lead_to_a_call(load):
    chats = load("switched")
    plan = chats.plan([QUESTION, turn("assistant", "Let")], continue_final_message=True, tools=TOOLS)
    assert chats.read(plan, f" me see.\n{CALL}<end>") == ("", " me see.", CALLS[1:])


@pytest.mark.parametrize(
    "earlier",
    [
        turn("assistant", "No.", reasoning_content="Hm"),
        turn("assistant", "No.", reasoning="Hm"),
        turn("assistant", "<think>Hm</think>No."),
        turn("assistant", [{"type": "thinking", "thinking": "Hm"}, {"type": "text", "text": "No."}]),
        turn("assistant", [{"type": "reasoning", "text": "Hm"}, {"type": "text", "text": "No."}]),
    ],
)
def test_a_thought_in_the_history_is_the_same_tokens_however_it_is_sent(load, earlier):
    chats = load("switched")
    assert chats.prompt([earlier]) == chats.ids("<turn><think>Hm</think>No.<end><turn>")
