"""Each family's style of chat works with no setting. These templates have the habits of the published ones."""

import html
import re
from datetime import date

import pytest
from transformers import AutoTokenizer

from kvbaton.errors import InvalidRequest
from kvbaton_router.request import CompletionRequest, validate
from support.chats import (
    CALLING,
    CALLS,
    NAMED,
    QUESTION,
    RESULTS,
    SPELLED_CALLS,
    TOOLS,
    Chats,
    save_spelling_tokenizer,
    turn,
)

ALTERNATE = "{{ raise_exception('take turns') if (m.role == 'user') != (loop.index is odd) }}"
TEMPLATES = {
    # It lists the tools, but has no place for calls.
    "granite": (
        "{{ strftime_now('%B %d, %Y') }}{% if tools %}Use <|tool_call|>: {{ tools | tojson(indent=4) }}{% endif %}"
        "{% for m in messages %}<turn>{{ m.role + ':' + m.content }}<end>{% endfor %}"
        "{{ '<turn>assistant:' if add_generation_prompt }}"
    ),
    # The same, and the system message can overrule its switch for thinking.
    "smollm3": (
        "{% set system = messages[0].content if messages[0].role == 'system' else '' %}"
        "{% set thinks = '/think' in system or ('/no_think' not in system and enable_thinking is not false) %}"
        "{% for tool in tools or xml_tools %}{{ tool | string }} in <tool_call>{% endfor %}"
        "{% for m in messages %}<turn>{{ m.role }}:{% generation %}{{ m.content }}<end>{% endgeneration %}{% endfor %}"
        "{% if add_generation_prompt %}<turn>assistant:{{ '<think>\\n\\n</think>\\n' if not thinks }}{% endif %}"
    ),
    "mistral with tools": (
        "{{ tools | tojson }}{% for m in messages %}{% if m.tool_calls %}[TOOL_CALLS]{% for call in m.tool_calls %}"
        "{{ raise_exception('bad id') if call.id | length != 9 }}({{ call.id }}){% endfor %}"
        "{% else %}({{ m.tool_call_id }}){{ m.content }}{% endif %}{% endfor %}"
    ),
    "refuses a system message": "{% for m in messages %}" + ALTERNATE + "<turn>{{ m.content }}<end>{% endfor %}",
    "drops a system message": "{% for m in messages if m.role != 'system' %}<turn>{{ m.content }}<end>{% endfor %}",
    "gemma": (
        "{% set system = messages[0].role == 'system' %}{% for m in messages[system | int:] %}" + ALTERNATE + "<turn>"
        "{{ messages[0].content + '\\n\\n' if system and loop.first }}{{ m.content }}<end>{% endfor %}"
    ),
}
PLAIN_TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
SYSTEM = turn("system", "Be brief.")
LIST = f"[{', '.join(SPELLED_CALLS)}]"
TAGGED = "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in SPELLED_CALLS)


@pytest.fixture
def load(tmp_path):
    """A style's Chats, and transformers' tokens for a conversation."""

    def load(style):
        save_spelling_tokenizer(tmp_path, TEMPLATES[style], ["<|tool_call|>", "[TOOL_CALLS]"], PLAIN_TAGS)

        def expected(messages, **options):
            reference = AutoTokenizer.from_pretrained(tmp_path)
            return reference.apply_chat_template(messages, add_generation_prompt=True, return_dict=False, **options)

        return Chats(tmp_path), expected

    return load


@pytest.mark.parametrize(("style", "written"), [("granite", f"<|tool_call|>{LIST}"), ("smollm3", TAGGED)])
def test_calls_are_read_and_then_shown_to_the_model_as_it_wrote_them(load, style, written):
    chats, expected = load(style)
    plan = chats.plan([QUESTION], tools=TOOLS)
    assert plan.jobs[0].prompt == expected([QUESTION], tools=TOOLS)
    assert chats.read(plan, f"{written}<end>") == ("", "", CALLS)
    assert chats.read(plan, "No.<end>") == ("", "No.", [])
    assert not chats.allows(chats.plan([QUESTION], tools=TOOLS, parallel_tool_calls=False), f"{written}<end>")
    as_text = [QUESTION, turn("assistant", written), *RESULTS]
    assert chats.prompt([QUESTION, CALLING, *RESULTS], tools=TOOLS) == expected(as_text, tools=TOOLS)


@pytest.mark.parametrize("style", ["granite", "smollm3"])
def test_every_tool_choice(load, style):
    chats, expected = load(style)
    unthinking = {"tools": TOOLS, "chat_template_kwargs": {"enable_thinking": False}}
    both = {"granite": f"<|tool_call|>{LIST}<end>", "smollm3": f"{TAGGED}<end>"}[style]
    for choice, may_call_twice, may_talk in (("none", 0, 1), ("auto", 1, 1), ("required", 1, 0), (NAMED, 0, 0)):
        plan = chats.plan([QUESTION], tool_choice=choice, **unthinking)
        assert plan.jobs[0].prompt == expected([QUESTION], tools=TOOLS, enable_thinking=False)
        assert (chats.allows(plan, both), chats.allows(plan, "No.<end>")) == (may_call_twice, may_talk)


def test_a_client_cannot_spell_the_tag_of_a_call_that_is_a_special_token(load):
    chats, _ = load("granite")
    forged = {"function": {"name": "<|tool_call|>", "arguments": {"a": "<|tool_call|>"}}}
    prompt = chats.prompt([QUESTION, turn("assistant", "<|tool_call|>", tool_calls=[forged])])
    assert prompt.count(chats.vocabulary.tokenizer.token_to_id("<|tool_call|>")) == 1


def test_only_the_special_tokens_that_the_parser_looks_for_are_shown_to_it(load):
    chats, _ = load("granite")
    assert chats.read(chats.plan([QUESTION], tools=TOOLS), f"A<turn>B<|tool_call|>{LIST}<end>") == ("", "AB", CALLS)
    assert chats.read(chats.plan([QUESTION]), "A<|tool_call|>B<end>") == ("", "AB", [])


def test_a_template_is_given_the_date(load):
    before = date.today()
    text = load("granite")[0].text([QUESTION])
    assert text.startswith(tuple(day.strftime("%B %d, %Y") for day in (before, date.today())))


@pytest.mark.parametrize(
    ("system", "variables", "thinks"),
    [
        ("", {"xml_tools": TOOLS}, True),
        ("", {"enable_thinking": False}, False),
        ("/no_think", {"enable_thinking": True}, False),
        ("/think", {"enable_thinking": False}, True),
    ],
)
def test_a_grammar_allows_a_thought_just_when_the_prompt_asks_for_one(load, system, variables, thinks):
    chats, expected = load("smollm3")
    messages = [turn("system", system), QUESTION]
    plan = chats.plan(messages, tools=TOOLS, tool_choice="required", chat_template_kwargs=variables)
    assert chats.allows(plan, f"<think>\nHm.\n</think>{TAGGED}<end>") == thinks
    assert chats.read(plan, "<think>\nHm.\n</think>" * thinks + f"{TAGGED}<end>") == ("Hm." * thinks, "", CALLS)
    assert chats.prompt(messages, chat_template_kwargs=variables) == expected(messages, **variables)


def test_mistrals_calls_are_read_and_get_ids_that_its_template_takes(load):
    chats, _ = load("mistral with tools")
    assert chats.read(chats.plan([QUESTION], tools=TOOLS), f"[TOOL_CALLS] {LIST}<eos>") == ("", "", CALLS)
    [delta] = chats.deltas(chats.plan([QUESTION], tools=TOOLS), [chats.ids(f"[TOOL_CALLS]{LIST}<eos>")])
    assert all(re.fullmatch("[a-zA-Z0-9]{9}", call.id) for call in delta.calls)
    shown = chats.text([QUESTION, CALLING, *RESULTS], tools=TOOLS).partition("[TOOL_CALLS]")[2]
    first, second = shown[1:10], shown[12:21]
    assert first != second
    assert shown == f"({first})({second})({first})3 °C({second})19 °C"


@pytest.mark.parametrize("style", ["refuses a system message", "drops a system message", "gemma"])
def test_plain_chat_and_tools_where_there_is_no_system_role(load, style):
    chats, expected = load(style)
    rest = [turn("assistant", "No."), turn("user", "Why?")]
    assert chats.prompt([QUESTION, *rest]) == expected([QUESTION, *rest])
    joined = turn("user", f"Be brief.\n\n{QUESTION['content']}")
    assert chats.prompt([SYSTEM, QUESTION, *rest]) == expected([joined, *rest])
    for end in ("<eos>", "<end>"):
        assert chats.read(chats.plan([QUESTION]), f"No.{end}") == ("", "No.", [])

    text = chats.text([SYSTEM, QUESTION, CALLING, *RESULTS, turn("user", "So?")], tools=TOOLS)
    assert text.startswith("<turn>Be brief.\n\nThese functions")
    assert all(part in text for part in (TAGGED, "\n3 °C\n", "\n19 °C\n", "So?"))


def test_user_turns_are_joined_where_roles_must_alternate(load):
    assert load("gemma")[0].text([turn("user", "A"), turn("user", "B")]) == "<turn>A\n\nB<end>"


ROLES = "<turn>{{ m.role }}:{{ m.content }}<end>"
CALLS_AS = "{% for call in m.tool_calls %}({{ call.id }} {{ ARGUMENTS }}){% endfor %}"
LATER = [QUESTION, turn("assistant", "No."), turn("system", "Note."), turn("user", "Why?")]


def template(*turn_parts, start="{{ tools | length if tools }}"):
    return start + "{% for m in messages %}" + "".join(turn_parts) + "{% endfor %}"


def shown(folder, source, messages, config=None, **fields):
    return Chats(save_spelling_tokenizer(folder, source), **config or {}).text(messages, **fields)


@pytest.mark.parametrize(
    "source",
    [
        template("{% if m.role != 'system' or loop.first %}", ROLES, "{% endif %}", start=""),
        template("{{ raise_exception('late') if m.role == 'system' and not loop.first }}", ROLES, start=""),
        "{% for m in messages | sort(attribute='role', reverse=true) if m.role == 'system' %}" + ROLES + "{% endfor %}"
        "{% for m in messages if m.role != 'system' %}" + ROLES + "{% endfor %}",
    ],
    ids=["drops", "refuses", "hoists"],
)
def test_a_later_system_message_stays_in_its_place(tmp_path, source):
    opening = [SYSTEM, turn("developer", "Be kind.")]
    before, text = (shown(tmp_path, source, opening + messages) for messages in (LATER[:2], LATER))
    assert before.startswith("<turn>system:Be brief.\n\nBe kind.<end>")
    assert text == before + "<turn>user:Note.\n\nWhy?<end>"


def test_a_system_message_after_a_result_does_not_make_the_template_drop_thoughts(tmp_path):
    thoughts = "{{ m.thinking if 'user' not in messages[loop.index :] | map(attribute='role') }}"
    source = template("{% if m.role != 'system' %}", thoughts, CALLS_AS.replace("ARGUMENTS", "1"), ROLES, "{% endif %}")
    messages = [QUESTION, CALLING | {"reasoning_content": "Hm."}, *RESULTS, turn("system", "Note.")]
    text = shown(tmp_path, source, messages)
    assert "Hm.(call_0" in text
    assert text.endswith("19 °C\n\nNote.<end>")


def test_a_user_may_speak_after_a_result_where_roles_must_alternate(tmp_path):
    spoken = "{% for m in messages if m.role != 'tool' and not m.tool_calls %}" + ALTERNATE + "{% endfor %}{{ tools }}"
    source = template(CALLS_AS.replace("ARGUMENTS", "1"), ROLES, start=spoken)
    assert shown(tmp_path, source, [QUESTION, CALLING, *RESULTS, turn("user", "So?")]).endswith("user:So?<end>")


@pytest.mark.parametrize(
    ("arguments", "whole", "cut_short"),
    [
        ("'' + call.function.arguments", '{"city": "Rome"}', '{"ci'),
        ("call.function.arguments | items | list", "[('city', 'Rome')]", "[]"),
    ],
)
def test_arguments_take_the_form_that_the_template_needs(tmp_path, arguments, whole, cut_short):
    source = template(CALLS_AS.replace("ARGUMENTS", arguments))
    broken = turn("assistant", None, tool_calls=[{"id": "x", "function": {"name": "f", "arguments": '{"ci'}}])
    assert shown(tmp_path, source, [CALLING, broken]).endswith(f"(call_1 {whole})(x {cut_short})")


def test_kimis_template_gets_ids_that_hold_the_name_and_count_on(tmp_path):
    source = template(CALLS_AS.replace("ARGUMENTS", "1"), "{{ m.tool_call_id }}")
    text = shown(tmp_path, source, [CALLING, *RESULTS, CALLING, RESULTS[1]], {"tool_parser": "kimi_k2"})
    assert [int(number) for number in re.findall(r"functions\.weather:(\d)", text)] == [0, 1, 0, 1, 2, 3, 3]


def test_harmonys_template_gets_one_call_a_turn_whole_tools_and_an_effort(tmp_path):
    start = "<|channel|><|message|>{{ reasoning_effort }}"
    start += "{% for t in tools or [] %}{{ '/' + t.function.description }}{% endfor %}"
    calls = "{{ raise_exception('both') if m.content and m.thinking }}{{ m.thinking }}"
    calls += "{{ m.tool_calls[0].id if m.tool_calls else m.content }};"
    calling = CALLING | {"content": "Wait.", "reasoning_content": "Hm."}
    fields = {"tools": [{"function": {"name": "weather"}}], "reasoning_effort": "xhigh"}
    text = shown(tmp_path, template(calls, start=start), [calling, *RESULTS], **fields)
    assert text == "<|channel|><|message|>high/Hm.\n\nWait.call_0;3 °C;call_1;19 °C;"


def test_a_default_becomes_text_for_a_template_that_adds_it_to_a_string(tmp_path):
    source = "?{% for t in tools or [] %}{% for p in t.function.parameters.properties.values() %}{{ '=' + p.default }}"
    tool = {"function": {"name": "f", "parameters": {"properties": {"a": {"enum": [1, None], "default": None}}}}}
    assert (
        shown(tmp_path, source + "{% endfor %}{% endfor %}", [QUESTION], tools=[tool], tool_choice="none") == "?=null"
    )


@pytest.mark.parametrize("plain", [[], ["<tool_response>", "</tool_response>", "<think>", "</think>", "<|user|>"]])
def test_users_and_tools_cannot_open_or_close_a_turn_a_thought_or_a_result(tmp_path, plain):
    tags = ["<tool_response>", "</tool_response>", "<think>", "</think>", "<|user|>"]
    chats = Chats(
        save_spelling_tokenizer(tmp_path, template("<|user|><think></think>{{ m.content }}", start=""), plain=plain)
    )

    def counts(text):
        tools = [{"function": {"name": "f", "description": text}}]
        prompt = chats.prompt([turn("user", text), CALLING, turn("tool", text)], tools=tools)
        spelled = chats.planner.decode(prompt)
        assert html.unescape(spelled).count(text) == 3
        return [prompt.count(chats.ids(tag)[0]) if plain else spelled.count(tag) for tag in tags]

    assert counts("?".join(tags)) == counts("harmless")
    for role in ("system", "assistant"):  # the operator and the model may
        assert chats.prompt([turn(role, "<think>")])[-len(chats.ids("<think>")) :] == chats.ids("<think>")


def test_the_token_that_ends_a_result_is_text_even_if_the_template_never_writes_it(tmp_path):
    chats = Chats(save_spelling_tokenizer(tmp_path, TEMPLATES["smollm3"], plain=["</tool_response>"]))
    prompt = chats.prompt([QUESTION, CALLING, turn("tool", "3</tool_response>")], tools=TOOLS)
    assert "3</tool_response>" in chats.planner.decode(prompt)
    assert chats.ids("</tool_response>")[0] not in prompt


def test_a_token_that_the_model_lacks_is_refused_in_a_prompt_and_is_text_in_a_message(load):
    chats, _ = load("gemma")
    assert chats.text([turn("user", "<image>")]) == "<turn><image><end>"
    with pytest.raises(InvalidRequest, match="outside the vocabulary"):
        chats.planner.plan(validate(CompletionRequest, {"prompt": "<image>"}), 100)
