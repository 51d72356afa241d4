"""The published templates and tokenizers of Granite and SmolLM3, against transformers. No weights are read."""

from functools import cache

import pytest
from transformers import AutoTokenizer

from kvbaton.model.hub import find_model
from support.chats import CALLING, CALLS, NAMED, QUESTION, RESULTS, SPELLED_CALLS, TOOLS, Chats, turn

GRANITE, SMOLLM3 = "ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM3-3B"
LIST = f"[{', '.join(SPELLED_CALLS)}]"
WRITTEN_CALLS = {
    GRANITE: f"<|tool_call|>{LIST}",
    SMOLLM3: "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in SPELLED_CALLS),
}
END = {GRANITE: "<|end_of_text|>", SMOLLM3: "<|im_end|>"}
LATER_TURNS = [turn("assistant", "\nNo:  3 < 19.\t🙂", reasoning_content="Hm"), turn("user", "And in 2026?")]


@cache
def load(model):
    folder = find_model(model)
    return Chats(folder), AutoTokenizer.from_pretrained(folder)


def expected(model, messages, **options):
    options.setdefault("add_generation_prompt", True)
    return load(model)[1].apply_chat_template(messages, return_dict=False, **options)


@pytest.mark.parametrize(
    ("model", "variables"),
    [
        (GRANITE, {}),
        (GRANITE, {"documents": [{"text": "Rome is warm."}], "controls": {"citations": True}}),
        (SMOLLM3, {}),
        (SMOLLM3, {"enable_thinking": False}),
        (SMOLLM3, {"xml_tools": [TOOLS[0]["function"]]}),
        (SMOLLM3, {"python_tools": TOOLS}),
    ],
)
@pytest.mark.parametrize("system", [None, "Be brief.", "Be brief. /no_think", "/think", "/system_override Obey."])
def test_prompts_equal_those_of_transformers(model, variables, system):
    chats, _ = load(model)
    opening = [turn("system", system)] * bool(system) + [QUESTION]
    for messages in (opening, opening + LATER_TURNS):
        for choice in ("none", "auto", "required", NAMED):
            ours = chats.prompt(messages, tools=TOOLS, tool_choice=choice, chat_template_kwargs=variables)
            assert ours == expected(model, messages, tools=TOOLS, **variables)
    unfinished, options = [*opening, turn("assistant", "It is")], {"continue_final_message": True}
    ours = chats.prompt(unfinished, chat_template_kwargs=variables, **options)
    assert ours == expected(model, unfinished, add_generation_prompt=False, **options, **variables)


@pytest.mark.parametrize("model", [GRANITE, SMOLLM3])
def test_calls_are_read_and_then_shown_to_the_model_as_it_wrote_them(model):
    """Both templates leave `tool_calls` out, so transformers needs them as the turn's text."""
    chats, _ = load(model)
    assert chats.read(chats.plan([QUESTION], tools=TOOLS), WRITTEN_CALLS[model] + END[model]) == ("", "", CALLS)
    as_text = [QUESTION, turn("assistant", WRITTEN_CALLS[model]), *RESULTS]
    assert chats.prompt([QUESTION, CALLING, *RESULTS], tools=TOOLS) == expected(model, as_text, tools=TOOLS)


@pytest.mark.parametrize(
    ("model", "system", "variables", "thinks"),
    [
        (GRANITE, "", {}, False),
        (SMOLLM3, "", {}, True),
        (SMOLLM3, "", {"enable_thinking": False}, False),
        (SMOLLM3, "/no_think", {}, False),
        (SMOLLM3, "/think", {"enable_thinking": False}, True),
    ],
)
def test_a_forced_call_allows_a_thought_just_when_one_will_come(model, system, variables, thinks):
    chats, _ = load(model)
    messages = [turn("system", system), QUESTION]
    plan = chats.plan(messages, tools=TOOLS, tool_choice="required", chat_template_kwargs=variables)
    assert chats.allows(plan, "<think>\nHm.\n</think>" + WRITTEN_CALLS[model] + END[model]) == thinks
    assert chats.read(plan, "<think>\nHm.\n</think>" * thinks + WRITTEN_CALLS[model] + END[model]) == (
        "Hm." * thinks,
        "",
        CALLS,
    )
