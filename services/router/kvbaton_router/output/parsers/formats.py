"""Which conventions an answer will follow, told from the configuration, the chat template and the prompt."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Literal

from kvbaton.v1.common_pb2 import Grammar

THINK_START = "<think>"
THINK_END = "</think>"


class ToolFormat(Enum):
    HERMES = "hermes"  # <tool_call>{"name": ..., "arguments": {...}}</tool_call>, as Qwen writes it too
    LLAMA3 = "llama3"  # {"name": ..., "parameters": {...}}, bare or after <|python_tag|>, joined by ";"
    FORCED = "forced"  # {"name": ..., "arguments": {...}} or an array of them: what `tool_grammar` allows


class Reasoning(Enum):
    POSSIBLE = "possible"  # there is a thought if the text begins with <think>
    OPEN = "open"  # all before </think> is thought
    OPEN_EXACT = "open_exact"  # the same, but whitespace after </think> is part of the answer


@dataclass(frozen=True)
class Formats:
    tools: ToolFormat | None
    reasons: bool  # the model may write a think block
    opens_thought: bool  # it is sure to begin with one, unless it is told not to


def pick_formats(
    tool_parser: Literal["auto", "none", "hermes", "llama3"],
    reasoning_parser: Literal["auto", "none", "think"],
    template: str,
) -> Formats:
    """`template` is the chat template's source; empty if the model has none."""
    if tool_parser == "auto":
        tools = _tool_format_of(template)
    else:
        tools = None if tool_parser == "none" else ToolFormat(tool_parser)
    if reasoning_parser != "auto":
        return Formats(tools, reasons=reasoning_parser == "think", opens_thought=reasoning_parser == "think")
    reasons = THINK_START in template or THINK_END in template
    # Models that never think have templates that name the tags too, to strip them from earlier turns. A grammar that
    # waited for such a model's </think> would wait for ever, so only a switch in the template counts as a promise.
    return Formats(tools, reasons, opens_thought=reasons and "enable_thinking" in template)


def _tool_format_of(template: str) -> ToolFormat | None:
    if "<tool_call>" in template:
        return ToolFormat.HERMES
    if "<|python_tag|>" in template or ("<|start_header_id|>" in template and "ipython" in template):
        return ToolFormat.LLAMA3
    return None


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
    return formats.opens_thought and template_arguments.get("enable_thinking") is not False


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
