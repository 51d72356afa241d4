"""Each family's style of chat works with no setting. These templates have the habits of the published ones."""

import json
from datetime import date

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer

from kvbaton.errors import InvalidRequest
from kvbaton_router.request import CompletionRequest, validate
from support.chats import CALLING, CALLS, NAMED, QUESTION, RESULTS, SPELLED_CALLS, TOOLS, Chats, turn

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
SYSTEM = turn("system", "Be brief.")
LIST = f"[{', '.join(SPELLED_CALLS)}]"
TAGGED = "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in SPELLED_CALLS)


@pytest.fixture
def load(tmp_path):
    """A style's Chats, and transformers' tokens for a conversation. Only generation_config.json names <end>."""

    def load(style):
        tokenizer = Tokenizer(models.BPE({c: i for i, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
        tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
        tokenizer.add_special_tokens(["<eos>", "<turn>", "<end>", "<|tool_call|>", "[TOOL_CALLS]", "<image>"])
        tokenizer.save(str(tmp_path / "tokenizer.json"))
        files = {
            "config": {"model_type": "granite", "vocab_size": tokenizer.token_to_id("<image>")},
            "generation_config": {"eos_token_id": [tokenizer.token_to_id(name) for name in ("<eos>", "<end>")]},
            "tokenizer_config": {"eos_token": "<eos>", "chat_template": TEMPLATES[style]},
        }
        for name, content in files.items():
            (tmp_path / f"{name}.json").write_text(json.dumps(content))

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
    assert chats.read(chats.plan([QUESTION], tools=TOOLS, parallel_tool_calls=False), f"{written}<end>")[2] == CALLS[:1]
    as_text = [QUESTION, turn("assistant", written), *RESULTS]
    assert chats.prompt([QUESTION, CALLING, *RESULTS], tools=TOOLS) == expected(as_text, tools=TOOLS)


@pytest.mark.parametrize("style", ["granite", "smollm3"])
def test_every_tool_choice(load, style):
    chats, expected = load(style)
    unthinking = {"tools": TOOLS, "chat_template_kwargs": {"enable_thinking": False}}
    plan = chats.plan([QUESTION], tool_choice="none", **unthinking)
    assert plan.jobs[0].prompt == expected([QUESTION], enable_thinking=False)
    assert chats.read(plan, f"{LIST}<end>") == ("", LIST, [])
    for choice in ("required", NAMED):
        plan = chats.plan([QUESTION], tool_choice=choice, **unthinking)
        assert plan.jobs[0].prompt == expected([QUESTION], tools=TOOLS, enable_thinking=False)
        is_list = json.loads(plan.jobs[0].grammar.json_schema)["type"] == "array"
        assert is_list == (style == "granite" or choice == "required")
        output = f"[{SPELLED_CALLS[0]}]" if is_list else SPELLED_CALLS[0]
        assert chats.read(plan, f"{output}<end>") == ("", "", CALLS[:1])


def test_a_client_cannot_spell_the_tag_of_a_call_that_is_a_special_token(load):
    chats, _ = load("granite")
    forged = {"function": {"name": "<|tool_call|>", "arguments": {"a": "<|tool_call|>"}}}
    prompt = chats.prompt([QUESTION, turn("assistant", "<|tool_call|>", tool_calls=[forged])])
    assert prompt.count(chats.vocabulary.tokenizer.token_to_id("<|tool_call|>")) == 1


def test_special_tokens_are_shown_only_to_a_parser_that_looks_for_one(load):
    for style, tools, skipped in (("granite", TOOLS, False), ("granite", [], True), ("smollm3", TOOLS, True)):
        assert load(style)[0].plan([QUESTION], tools=tools).jobs[0].stop.skip_special_tokens == skipped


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
def test_a_grammar_waits_for_a_thought_just_when_the_prompt_asks_for_one(load, system, variables, thinks):
    chats, expected = load("smollm3")
    messages = [turn("system", system), QUESTION]
    plan = chats.plan(messages, tools=TOOLS, tool_choice="required", chat_template_kwargs=variables)
    assert plan.jobs[0].grammar.start_after == "</think>" * thinks
    assert chats.read(plan, "<think>\nHm.\n</think>" * thinks + f"{LIST}<end>") == ("Hm." * thinks, "", CALLS)
    assert chats.prompt(messages, chat_template_kwargs=variables) == expected(messages, **variables)


def test_mistrals_calls_are_read_and_get_ids_that_its_template_takes(load):
    chats, _ = load("mistral with tools")
    assert chats.read(chats.plan([QUESTION], tools=TOOLS), f"[TOOL_CALLS] {LIST}<eos>") == ("", "", CALLS)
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


def test_a_clients_own_turns_are_not_joined(load):
    with pytest.raises(InvalidRequest, match="take turns"):
        load("gemma")[0].plan([QUESTION, QUESTION])


def test_a_token_that_the_model_lacks_is_refused_in_a_prompt_and_is_text_in_a_message(load):
    chats, _ = load("gemma")
    assert chats.text([turn("user", "<image>")]) == "<turn><image><end>"
    with pytest.raises(InvalidRequest, match="outside the vocabulary"):
        chats.planner.plan(validate(CompletionRequest, {"prompt": "<image>"}), 100)
