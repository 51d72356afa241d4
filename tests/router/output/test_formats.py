from typing import get_args

import pytest

from kvbaton.config.schema import ToolParser
from kvbaton.v1.common_pb2 import Grammar
from kvbaton_router.output.parsers import (
    THINK_END,
    TOOL_FORMATS,
    Reasoning,
    pick_formats,
    pick_reasoning,
    thinking_is_on,
)

PLAIN = "{{ '<|im_start|>' + message.role }}"
SWITCHED = "<tool_call> {% if enable_thinking is false %}<think>\n\n</think>{% endif %}"
NAMES_THE_TAGS = "{{ message.content.split('</think>')[-1] }}"
LLAMA = "<|start_header_id|>ipython<|end_header_id|>"
ASKED = "<|im_start|>assistant\n"


@pytest.mark.parametrize(
    ("setting", "template", "expected"),
    [
        ("auto", PLAIN, None),
        ("auto", SWITCHED, "hermes"),
        ("auto", LLAMA, "llama3"),
        ("auto", "answer with <|tool_call|> and a list", "granite"),
        ("auto", "{{ '[TOOL_CALLS] [' }}", "mistral"),
        ("auto", "{{ '[TOOL_CALLS]' + call.name + '[ARGS]' }}", None),
        ("auto", "<tool_call><function={{ call.name }}></function></tool_call>", None),
        ("none", SWITCHED, None),
        ("hermes", LLAMA, "hermes"),
        ("llama3", PLAIN, "llama3"),
    ],
)
def test_the_tool_format_comes_from_the_setting_or_the_template(setting, template, expected):
    assert pick_formats(setting, "auto", template).tools is TOOL_FORMATS.get(expected)


def test_the_config_can_name_every_format():
    assert set(get_args(ToolParser)) == {"auto", "none", *TOOL_FORMATS}


@pytest.mark.parametrize(
    ("setting", "template", "prompt", "arguments", "thinking", "reasoning"),
    [
        ("auto", PLAIN, ASKED, {}, False, None),
        ("auto", SWITCHED, ASKED, {}, True, Reasoning.POSSIBLE),
        ("auto", SWITCHED, ASKED + "<think>\n\n</think>\n\n", {}, False, Reasoning.POSSIBLE),
        ("auto", SWITCHED, ASKED, {"enable_thinking": False}, True, Reasoning.POSSIBLE),  # the template overruled it
        ("auto", NAMES_THE_TAGS, ASKED, {}, False, Reasoning.POSSIBLE),
        ("auto", NAMES_THE_TAGS, ASKED + "<think>\n", {}, True, Reasoning.OPEN),
        ("auto", NAMES_THE_TAGS, "What is <think>?" + ASKED, {}, False, Reasoning.POSSIBLE),
        ("think", PLAIN, ASKED, {}, True, Reasoning.POSSIBLE),
        ("think", PLAIN, ASKED, {"enable_thinking": False}, False, Reasoning.POSSIBLE),
        ("none", SWITCHED, ASKED + "<think>\n", {}, False, None),
    ],
)
def test_thinking_is_told_from_the_prompt(setting, template, prompt, arguments, thinking, reasoning):
    formats = pick_formats("auto", setting, template)
    assert thinking_is_on(formats, prompt, arguments) is thinking
    assert pick_reasoning(formats, prompt, None) is reasoning


@pytest.mark.parametrize(
    ("grammar", "reasoning"),
    [
        (Grammar(regex="<think>a"), None),
        (Grammar(regex="a", start_after="Answer:"), None),
        (Grammar(json_schema="{}", start_after=THINK_END), Reasoning.OPEN),
        (Grammar(regex=" a", start_after=THINK_END), Reasoning.OPEN_EXACT),
    ],
)
def test_under_a_grammar_the_content_is_just_what_was_constrained(grammar, reasoning):
    assert pick_reasoning(pick_formats("auto", "auto", SWITCHED), ASKED, grammar) is reasoning


@pytest.mark.parametrize(
    ("continued", "thinking"), [("It is", False), ("<think>a</think>b", False), ("<think>a", True)]
)
def test_a_continued_answer_thinks_only_if_it_has_left_a_thought_open(continued, thinking):
    prompt = ASKED + "<think>\n\n</think>\n\n" * ("<think>" not in continued) + continued
    assert thinking_is_on(pick_formats("auto", "auto", SWITCHED), prompt, {}, continued) is thinking
