"""Which conventions an answer will follow, told from the configuration, the chat template and the prompt."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Literal

from kvbaton.v1.common_pb2 import Grammar
from kvbaton_router.output.parsers.tool_formats import TOOL_FORMATS, ToolFormat

THINK_START = "<think>"
THINK_END = "</think>"
_EMPTY_THOUGHT = re.compile(rf"{THINK_START}(\s|\\n)*{THINK_END}")  # in a template's source


class Reasoning(Enum):
    POSSIBLE = "possible"  # there is a thought if the text begins with <think>
    OPEN = "open"  # all before </think> is thought
    OPEN_EXACT = "open_exact"  # the same, but whitespace after </think> is part of the answer


@dataclass(frozen=True)
class Formats:
    tools: ToolFormat | None
    reasons: bool  # the model may write a think block
    opens_thought: bool  # it is sure to begin with one, unless it is told not to
    told_by_prompt: bool  # the template tells it not to by ending the prompt with an empty thought


def pick_formats(
    tool_parser: str,
    reasoning_parser: Literal["auto", "none", "think"],
    template: str,
) -> Formats:
    """`tool_parser` is auto, none or a format's name. `template` is the chat template's source, or is empty."""
    if tool_parser == "auto":
        tools = next((each for each in TOOL_FORMATS.values() if each.is_used_by(template)), None)
    else:
        tools = None if tool_parser == "none" else TOOL_FORMATS[tool_parser]
    has_switch = "enable_thinking" in template
    if reasoning_parser == "auto":
        reasons = THINK_START in template or THINK_END in template
        # Models that never think have templates that name the tags too, to strip them from earlier turns. A grammar
        # would wait for ever for such a model's </think>, so only a switch in the template shows that one will come.
        opens_thought = reasons and has_switch
    else:
        reasons = opens_thought = reasoning_parser == "think"
    return Formats(tools, reasons, opens_thought, told_by_prompt=has_switch and bool(_EMPTY_THOUGHT.search(template)))


def thinking_is_on(
    formats: Formats, prompt: str, template_arguments: Mapping[str, object], continued: str = ""
) -> bool:
    """Whether the answer to this rendered prompt begins with a thought, which a grammar must then wait out.

    `continued` is the start of the answer, if the request gave one.
    """
    if continued:
        return formats.reasons and prompt.rfind(THINK_START) > prompt.rfind(THINK_END) and THINK_START in continued
    if _leaves_thought_open(prompt):
        return formats.reasons
    if prompt.rstrip().endswith(THINK_END):
        return False
    # The prompt is the better guide where there is one: SmolLM3's "/think" in a system message overrules the switch.
    return formats.opens_thought and (formats.told_by_prompt or template_arguments.get("enable_thinking") is not False)


def pick_reasoning(formats: Formats, prompt: str, grammar: Grammar | None) -> Reasoning | None:
    """How to find the answer's thought. `grammar` is the request's, with its `start_after` already set."""
    if grammar is not None:
        # The content must be just what the grammar constrained, whether or not the model wrote <think>.
        if grammar.start_after != THINK_END:
            return None
        return Reasoning.OPEN if grammar.HasField("json_schema") else Reasoning.OPEN_EXACT
    if not formats.reasons:
        return None
    return Reasoning.OPEN if _leaves_thought_open(prompt) else Reasoning.POSSIBLE


def _leaves_thought_open(prompt: str) -> bool:
    # Only the prompt's end is the template's own. A tag further back may be in a user's text.
    return prompt.rstrip().endswith(THINK_START)
