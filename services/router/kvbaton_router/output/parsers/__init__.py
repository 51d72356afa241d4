"""Splits a chat answer into content, reasoning and tool calls. Pure text, with no I/O.

Once for each model:

    formats = pick_formats(config.tool_parser, config.reasoning_parser, chat_template_text)

For each request, once its prompt is rendered:

    if tool_choice is "required" or names a tool:
        grammar = formats.tools.grammar(tools, named=name_or_none, parallel=parallel_tool_calls)
        call_parser = parse_forced
    else:
        grammar = ...  # from response_format and its kin, or None
        call_parser = formats.tools.parse if tools and tool_choice != "none" and grammar is None else None
    if grammar is not None and thinking_is_on(formats, prompt, template_arguments):
        grammar.start_after = THINK_END
    reasoning = pick_reasoning(formats, prompt, grammar)

For each choice:

    parser = OutputParser(call_parser, reasoning)
    pieces = parser.feed(text)  # as text arrives
    pieces = parser.finish()    # at its end, whatever the reason

However the text is split, the pieces join up to the same answer. No piece is empty. Calls are numbered from 0, and a
call's `CallArguments` follow its `CallStart`. Only a grammar can hold a model to one call, so with `tool_choice` auto
it is for the caller to honour `parallel_tool_calls: false`, by leaving out the calls after the first.
"""

from kvbaton_router.output.parsers.formats import (
    THINK_END,
    THINK_START,
    Formats,
    Reasoning,
    pick_formats,
    pick_reasoning,
    thinking_is_on,
)
from kvbaton_router.output.parsers.output import OutputParser
from kvbaton_router.output.parsers.pieces import CallArguments, CallStart, Content, Piece, Thought
from kvbaton_router.output.parsers.reader import CallParser
from kvbaton_router.output.parsers.tool_formats import HERMES, TOOL_FORMATS, ToolFormat, parse_forced

__all__ = [
    "HERMES",
    "THINK_END",
    "THINK_START",
    "TOOL_FORMATS",
    "CallArguments",
    "CallParser",
    "CallStart",
    "Content",
    "Formats",
    "OutputParser",
    "Piece",
    "Reasoning",
    "Thought",
    "ToolFormat",
    "parse_forced",
    "pick_formats",
    "pick_reasoning",
    "thinking_is_on",
]
