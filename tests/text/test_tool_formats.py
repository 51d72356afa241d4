"""Each format's grammar and parser agree with each other, and with what its models write."""

import json
import sys
from functools import cache
from itertools import count
from typing import get_args

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jsonschema import validate

from kvbaton.config.schema import ReasoningParser, ToolParser
from kvbaton.errors import InvalidRequest
from kvbaton.text.markup.formats import THOUGHT_FORMATS, TOOL_FORMATS, pick_formats
from kvbaton.text.markup.tool_format import EarlierCall
from kvbaton.text.markup.tool_schema import Tool
from kvbaton.v1.common_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP, FINISH_REASON_TOOL_CALLS
from support.chats import QUESTION, Chats, joined, save_spelling_tokenizer
from support.fuzzing.answers import parse

STRING = {"type": "string"}
UNIT = {"Unit": {"enum": ["K", "°C"]}, "Tree": {"type": "object", "properties": {"sub": {"$ref": "#/$defs/Tree"}}}}
SCHEMAS = {
    "f": {
        "properties": {"a": STRING, "b": {"type": "integer", "minimum": 0}, "c": {"type": "boolean"}},
        "required": ["a"],
    },
    "now": {"type": "object", "properties": {}},
    "ns.opt": {
        "properties": {
            "s": {"type": ["string", "null"]},
            "full": STRING | {"minLength": 1},
            "p": STRING | {"pattern": "^a[0-3]$"},
            "e": {"type": ["string", "null"], "enum": ["x", None]},
            "u": {"anyOf": [STRING, {"type": "array", "items": STRING, "minItems": 1}]},
        }
    },
    "refs": {
        "properties": {"unit": {"$ref": "#/$defs/Unit"}, "tree": {"$ref": "#/$defs/Tree"}},
        "required": ["unit", "tree"],
        "$defs": UNIT,
    },
    "self": {"type": "object", "properties": {"child": {"$ref": "#"}}},
    "odd": {"properties": {"a>=b: c": {"const": "<1"}}, "required": ["a>=b: c"]},
}
TOOLS = [{"function": {"name": name, "parameters": schema, "strict": True}} for name, schema in SCHEMAS.items()]
TRICKY = 'é "}]), \\ <b>\n7'
F = {"name": "f", "arguments": {"a": "7", "b": 7, "c": True}}
ARGUMENTS = json.dumps(F["arguments"])
JSON = json.dumps(F)


def deepseek(text):
    return text.replace("|", "\N{FULLWIDTH VERTICAL LINE}").replace("_", "\N{LOWER ONE EIGHTH BLOCK}")


# The call F, as the models write it.
WRITTEN = [
    ("hermes", f"<tool_call>\n{JSON}\n</tool_call>"),
    ("hermes", f"<tool_call>{JSON}</tool_call>\n"),
    ("llama3", f'{{"name": "f", "parameters": {ARGUMENTS}}}'),
    ("llama3", f'<|python_tag|>{{"type": "function", "name": "f", "parameters": {ARGUMENTS}}}'),
    ("granite", f"<|tool_call|>[{JSON}]"),
    ("granite", f"<tool_call>[{JSON}]"),
    ("granite", f"[{JSON}]"),
    ("mistral", f'[TOOL_CALLS] [{JSON[:-1]}, "id": "a1b2c3d4e"}}]'),
    ("mistral_args", f"[TOOL_CALLS]f[ARGS]{ARGUMENTS}"),
    ("mistral_args", f"[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{ARGUMENTS}"),
    (
        "qwen_xml",
        "<tool_call>\n<function=f>\n<parameter=a>\n7\n</parameter>\n<parameter=b>\n7\n</parameter>\n"
        "<parameter=c>\nTrue\n</parameter>\n</function>\n</tool_call>",
    ),
    ("pythonic", '[f(a="7", b=7, c=True)]'),
    ("pythonic", '<|tool_call_start|>[f(a="7",b=7,c=true)]<|tool_call_end|>'),
    ("gemma4", '<|tool_call>call:f{a:<|"|>7<|"|>,b:7,c:true}<tool_call|>'),
    ("harmony", f"<|channel|>commentary to=functions.f <|constrain|>json<|message|>{ARGUMENTS}"),
    ("harmony", f" to=functions.f<|channel|>commentary json<|message|>{ARGUMENTS}"),
    (
        "deepseek_v3",
        deepseek(
            f"<|tool_calls_begin|><|tool_call_begin|>function<|tool_sep|>f\n```json\n{ARGUMENTS}\n```"
            "<|tool_call_end|><|tool_calls_end|>"
        ),
    ),
    (
        "deepseek_v31",
        deepseek(f"<|tool_calls_begin|><|tool_call_begin|>f<|tool_sep|>{ARGUMENTS}<|tool_call_end|><|tool_calls_end|>"),
    ),
    (
        "kimi_k2",
        f"<|tool_calls_section_begin|><|tool_call_begin|>functions.f:12<|tool_call_argument_begin|>{ARGUMENTS}"
        "<|tool_call_end|><|tool_calls_section_end|>",
    ),
]
every_format = pytest.mark.parametrize("name", TOOL_FORMATS)


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    """A model with this format, whose tags are special tokens or are spelled out."""

    @cache
    def load(name, special=True):
        tags = [*TOOL_FORMATS[name].tags, "<|channel>", "<channel|>"] if special else []
        folder = save_spelling_tokenizer(tmp_path_factory.mktemp(name), "{{ messages }}", tags)
        return Chats(folder, tool_parser=name)

    return load


def as_text(name, text):
    return f"<|channel|>final<|message|>{text}" if name == "harmony" else text


def written(name, *calls):
    earlier = [EarlierCall(call["name"], call["arguments"], f"functions.{call['name']}:0") for call in calls]
    return TOOL_FORMATS[name].write(earlier).removesuffix("<|call|>")


def ended(name, calls):
    return calls + ("<|call|>" if name == "harmony" else "<end>")


def assert_every_cut_reads_the_same(plan, text):
    markup = {field.name: value for field, value in plan.jobs[0].stop.markup.ListFields() if field.name != "tools"}
    whole = parse([text], plan.tools, **markup)
    assert parse(list(text), plan.tools, **markup) == whole
    for cut in range(len(text)):
        assert parse([text[:cut], text[cut:]], plan.tools, **markup) == whole


@pytest.mark.parametrize(("name", "text"), WRITTEN)
def test_a_call_as_its_model_writes_it_is_allowed_and_read(load, name, text):
    chats = load(name)
    for choice in ("auto", "required"):
        plan = chats.plan([QUESTION], tools=TOOLS[:2], tool_choice=choice)
        assert chats.read(plan, ended(name, text)) == ("", "", [F])
    assert_every_cut_reads_the_same(plan, text)


@pytest.mark.parametrize(("name", "text"), WRITTEN)
def test_a_call_that_is_cut_short_leaks_no_wrapper(load, name, text):
    chats = load(name, special=False)
    plan, ids = chats.plan([QUESTION], tools=TOOLS, tool_choice="required"), chats.ids(text)
    [(_, whole)] = joined(chats.deltas(plan, [ids]))[2]
    for length in range(1, len(ids)):
        [delta] = chats.deltas(plan, [ids[:length]], cut_short=True)
        assert (delta.text, delta.reasoning, delta.finish_reason) == ("", "", FINISH_REASON_LENGTH)
        assert all(call.name == "f" and whole.startswith(call.arguments) for call in delta.calls)


@every_format
def test_whatever_the_grammar_allows_reads_as_valid_calls_however_it_is_cut(load, name):
    chats, called = load(name), set()
    plan = chats.plan([QUESTION], tools=TOOLS, tool_choice="required")
    for number, ids in enumerate(chats.walks(plan, 24 if name in ("qwen_xml", "gemma4", "pythonic") else 5)):
        _, content, calls = chats.read(plan, ids)
        assert (content, bool(calls)) == ("", True)
        for call in calls:
            validate(call["arguments"], SCHEMAS[call["name"]])
            called.add(call["name"])
        if number < 2:
            assert_every_cut_reads_the_same(plan, chats.planner.decode(ids[:-1])[:200])
    assert len(called) > 1


@every_format
def test_under_auto_a_call_is_held_to_an_offered_name_and_its_schema(load, name):
    chats, call = load(name), {"name": "f", "arguments": {"a": TRICKY}}
    plan = chats.plan([QUESTION], tools=TOOLS[:2])
    several = [call] if name == "harmony" else [call, {"name": "now", "arguments": {}}]
    assert chats.read(plan, ended(name, written(name, *several))) == ("", "", several)
    assert chats.read(plan, as_text(name, " a < [1] {b} \n<end>")) == ("", " a < [1] {b} \n", [])
    opener = "" if name != "pythonic" else "<|python_start|>"  # without one, a list of other names is only text
    assert not chats.allows(plan, ended(name, opener + written(name, call | {"name": "Paris"})))
    for arguments in ({}, {"a": "x", "b": -1}, {"a": "x", "z": 1}):
        assert not chats.allows(plan, ended(name, written(name, call | {"arguments": arguments})))


@pytest.mark.parametrize("name", [name for name in TOOL_FORMATS if name != "gemma4"])  # which sorts its keys
def test_an_optional_argument_that_the_model_has_passed_over_can_still_be_written(load, name):
    parameters = {"properties": dict.fromkeys(["limit", "offset", "path"], STRING), "required": ["path"]}
    chats, call = load(name), {"name": "read", "arguments": {"path": "a.py", "offset": "7", "limit": "2"}}
    plan = chats.plan([QUESTION], tools=[{"function": {"name": "read", "parameters": parameters}}])
    assert chats.read(plan, ended(name, written(name, call))) == ("", "", [call])


@every_format
def test_tool_choice_and_parallel_tool_calls_bound_the_calls(load, name):
    chats, now = load(name), {"name": "now", "arguments": {}}
    only_now = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [{"function": {"name": "now"}}]}}

    def allowed(**fields):
        plan = chats.plan([QUESTION], tools=TOOLS[:2], **fields)
        answers = [ended(name, written(name, *calls)) for calls in ([F], [now])] + [as_text(name, "No.<end>")]
        return [chats.allows(plan, answer) for answer in answers]

    assert allowed(tool_choice="none") == [False, False, True]
    assert allowed(tool_choice=only_now) == [False, True, True]
    assert allowed(tool_choice={"type": "function", "function": {"name": "f"}}) == [True, False, False]
    if name != "harmony":
        plan = chats.plan([QUESTION], tools=TOOLS[:2], parallel_tool_calls=False)
        assert not chats.allows(plan, ended(name, written(name, F, now)))


@every_format
def test_with_a_response_format_the_answer_is_a_call_or_fits(load, name):
    chats = load(name, special=False)
    plan = chats.plan([QUESTION], tools=TOOLS[:2], response_format={"type": "json_object"})
    answer = json.dumps({"name": "".join(TOOL_FORMATS[name].tags)}, ensure_ascii=False)
    assert chats.read(plan, as_text(name, f"{answer}<end>")) == ("", answer, [])
    assert chats.read(plan, ended(name, written(name, F)) + "<end>" * (name == "harmony")) == ("", "", [F])
    assert not chats.allows(plan, as_text(name, "No.<end>"))


@every_format
def test_a_schema_that_cannot_be_enforced_is_refused_only_if_the_tool_is_strict(load, name):
    chats, call = load(name), {"name": "f", "arguments": {"a": [1]}}
    parameters = {"properties": {"a": {"$ref": "#/$defs/Missing"}}, "required": None}
    plan = chats.plan([QUESTION], tools=[{"function": {"name": "f", "parameters": parameters}}])
    assert chats.read(plan, ended(name, written(name, call))) == ("", "", [call])
    with pytest.raises(InvalidRequest, match="Missing"):
        chats.matcher(
            chats.plan([QUESTION], tools=[{"function": {"name": "f", "parameters": parameters, "strict": True}}])
        )


@pytest.mark.parametrize(
    "parameters",
    [
        {"properties": {"default": STRING | {"format": None}}},
        {
            "$schema": "http://json-schema.org/draft-04/schema#",
            "properties": {"default": {"$ref": "#/definitions/Text"}},
            "definitions": {"Text": STRING},
        },
    ],
)
def test_a_strict_tool_may_be_in_draft_4_or_have_a_parameter_with_a_keywords_name(load, parameters):
    chats = load("hermes")
    plan = chats.plan([QUESTION], tools=[{"function": {"name": "f", "parameters": parameters, "strict": True}}])
    calls = [written("hermes", {"name": "f", "arguments": {"default": value}}) for value in ("a", 1)]
    assert [chats.allows(plan, ended("hermes", call)) for call in calls] == [True, False]


@every_format
def test_a_custom_tool_gets_its_text(load, name):
    chats = load(name)
    plan = chats.plan([QUESTION], tools=[{"type": "custom", "custom": {"name": "run"}}])
    output = ended(name, written(name, {"name": "run", "arguments": {"input": TRICKY}}))
    deltas = chats.deltas(plan, [[token] for token in chats.ids(output)])
    assert chats.allows(plan, output)
    assert (joined(deltas), deltas[-1].finish_reason) == (("", "", [("run", TRICKY)]), FINISH_REASON_TOOL_CALLS)
    assert all(call.custom for delta in deltas for call in delta.calls)


def test_a_custom_tools_escapes_may_be_cut_anywhere(load):
    chats = load("hermes")
    plan = chats.plan([QUESTION], tools=[{"type": "custom", "custom": {"name": "run"}}])
    ids = chats.ids("<tool_call>" + json.dumps({"name": "run", "arguments": {"input": "🙂é\n"}}))
    assert joined(chats.deltas(plan, [[token] for token in ids]))[2] == [("run", "🙂é\n")]


def test_a_call_that_a_stop_token_cuts_is_not_reported_as_made(load):
    chats = load("hermes")
    ids = chats.ids(f"<tool_call>{JSON[:-5]}<turn>")
    [delta] = chats.deltas(chats.plan([QUESTION], tools=TOOLS, stop_token_ids=ids[-1:]), [ids])
    assert (delta.text, delta.finish_reason) == ("", FINISH_REASON_STOP)


def test_harmonys_channels_are_reasoning_content_and_calls(load):
    chats, following = load("harmony"), "<|end|><|start|>assistant<|channel|>"
    thought = f"<|channel|>analysis<|message|>Hm.{following}"
    for fields in ({}, {"tools": TOOLS[:1]}):
        assert chats.read(chats.plan([QUESTION], **fields), f"{thought}final<|message|>No.<end>") == ("Hm.", "No.", [])
    output = (
        f"{thought}commentary<|message|>Wait.{following}commentary to=functions.f json<|message|>{ARGUMENTS}<|call|>"
    )
    assert chats.read(chats.plan([QUESTION], tools=TOOLS[:1]), output) == ("Hm.", "Wait.", [F])
    assert chats.read(chats.plan([QUESTION]), f"{thought}analysis<|message|>So.<end>") == ("Hm.So.", "", [])


def test_gemmas_thought_and_nested_arguments(load):
    rows = {"type": "array", "items": {"type": "object", "properties": {"z": STRING, "k": {"type": "null"}}}}
    chats, tool = load("gemma4"), {"function": {"name": "f", "parameters": {"properties": {"rows": rows}}}}
    output = (
        '<|channel>thought\nHm.\n<channel|>So.<|tool_call>call:f{rows:[{k:null,z:<|"|>"a:<|"|>},{}]}<tool_call|><end>'
    )
    call = {"name": "f", "arguments": {"rows": [{"k": None, "z": '"a:'}, {}]}}
    assert chats.read(chats.plan([QUESTION], tools=[tool]), output) == ("Hm.", "So.", [call])


KEYWORDS = ["type", "properties", "required", "items", "anyOf", "enum", "const", "$ref", "$defs", "minItems", "a"]
WORDS = st.sampled_from(["object", "array", "string", "null", "a", "#/$defs/a", "#", 1, True, False, None])
NONSENSE = st.recursive(
    WORDS, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYWORDS), inner)
)


@given(NONSENSE, NONSENSE)
def test_any_nonsense_in_a_schema_is_left_to_the_grammar_engine(parameter, definition):
    tool = Tool("f", {"properties": {"a": parameter}, "$defs": {"a": definition}})
    for name in ("qwen_xml", "gemma4", "pythonic"):
        assert TOOL_FORMATS[name].calls([tool], parallel=True).ByteSize()
        assert parse([written(name, F)], [tool], tool_format=name)[2][0][0] == "f"


def test_references_that_spell_out_to_a_huge_grammar_are_left_to_json(load):
    node = {"type": "object", "properties": {f"p{i}": {"$ref": "#/$defs/Node"} for i in range(40)}}
    tool = {"function": {"name": "f", "parameters": node | {"$defs": {"Node": node}}}}
    assert load("gemma4").plan([QUESTION], tools=[tool]).jobs[0].grammar.ByteSize() < 5000


@pytest.mark.parametrize(
    ("template", "calls", "thought"),
    [
        ("<tool_call> </think>", "hermes", "think"),
        ("<tool_call> <think>", "hermes", "think"),
        ("<tool_call><function=f><parameter=a>", "qwen_xml", None),
        ("<|start_header_id|>ipython", "llama3", None),
        ("<|start_header_id|>ipython [func_name1(", "pythonic", None),
        ("<|tool_call|>", "granite", None),
        ("[TOOL_CALLS]", "mistral", None),
        ("[TOOL_CALLS] [ARGS] [/THINK]", "mistral_args", "mistral"),
        ("<|channel|>final<|message|>", "harmony", "harmony"),
        ("<|tool_call> <channel|>", "gemma4", "gemma4"),
        (deepseek("<|tool_sep|> ```json </think>"), "deepseek_v3", "think"),
        (deepseek("<|tool_sep|> </think>"), "deepseek_v31", "think"),
        ("<|tool_calls_section_begin|>", "kimi_k2", None),
    ],
)
def test_the_formats_come_from_the_template_unless_the_config_names_them(template, calls, thought):
    formats = pick_formats("auto", "auto", template, shows_tools=True)
    assert (formats.calls.name, formats.thought, formats.reads_calls) == (calls, THOUGHT_FORMATS.get(thought), True)
    formats = pick_formats("granite", "none", template, shows_tools=True)
    assert (formats.calls.name, formats.thought) == ("granite", None)
    assert not pick_formats("none", "auto", template, shows_tools=True).reads_calls


def test_a_model_with_an_unknown_format_takes_only_forced_calls(tmp_path):
    chats = Chats(save_spelling_tokenizer(tmp_path, "{{ tools }}<tool_call><arg_key>"))
    plan = chats.plan([QUESTION], tools=TOOLS[:1], tool_choice="required")
    assert chats.read(plan, f"<tool_call>{JSON}</tool_call><end>") == ("", "", [F])
    with pytest.raises(InvalidRequest, match="configure tool_parser"):
        chats.plan([QUESTION], tools=TOOLS)


def test_the_config_can_name_every_format():
    assert set(get_args(ToolParser)) == {"auto", "none", *TOOL_FORMATS}
    assert set(get_args(ReasoningParser)) == {"auto", "none", *THOUGHT_FORMATS} - {"harmony"}


@every_format
def test_work_is_linear_in_the_text(name):
    def calls_made(text):
        events = count()
        sys.setprofile(lambda *_: next(events))
        try:
            parse(list(text), tool_format=name, thought_format="think")
        finally:
            sys.setprofile(None)
        return next(events)

    call = written(name, F)
    calls_made(f"<think></think>a{call}")  # fills the caches of patterns
    for start, unit in (("", " "), ("", "<"), ("<think>", "\n"), (call[: call.index("7")], "\\<"), ("", call[:40])):
        assert calls_made(start + unit * 40) < 2.2 * calls_made(start + unit * 20)
