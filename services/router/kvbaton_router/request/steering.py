"""Builds the grammar for a chat's tools, constraint and thinking budget, and the Markup for parsing its answer."""

from dataclasses import dataclass

from kvbaton.errors import InvalidRequest
from kvbaton.text.markup.formats import THINK, Formats
from kvbaton.text.markup.grammars import free, sequence
from kvbaton.text.markup.thought_format import ThoughtFormat
from kvbaton.text.markup.tool_schema import Tool
from kvbaton.v1.common_pb2 import Grammar
from kvbaton.v1.job_pb2 import Markup
from kvbaton_router.request import limits
from kvbaton_router.request.continuation import Continuation
from kvbaton_router.request.models import ChatRequest


@dataclass(frozen=True)
class Steering:
    grammar: Grammar | None
    markup: Markup | None
    tools: list[Tool]  # those that may be called


def steer(chat: ChatRequest, prompt: str, constraint: Grammar | None, formats: Formats, budget: int | None) -> Steering:
    """`constraint` is what the client asks of the answer's text. `budget` is the most tokens for its thought."""
    forced = chat.tool_choice.forces_a_call
    constraint = None if forced else constraint
    continuation = Continuation.of(chat, formats.thought)
    written = _written(constraint, continuation)
    tools = [] if written else _callable_tools(chat, formats, constraint)

    markup = Markup(tools=[tool.name for tool in tools], constrained=bool(constraint))
    markup.exact = bool(constraint and not constraint.HasField("json_schema"))
    markup.tool_format = formats.calls.name if tools or formats.calls.wraps_text else ""
    if constraint and constraint.start_after:  # the client says where the thought ends
        thought = THINK if constraint.start_after == THINK.end else None
        markup.in_thought = bool(thought)
    else:
        thought = _coming_thought(prompt, formats, continuation, chat.continue_final_message, markup)
        if thought and (forced or constraint) and not markup.in_thought:
            thought = None if budget == 0 else thought
            markup.in_thought = bool(thought) and formats.always_thinks

    guards_calls = bool(chat.tools) and formats.reads_calls
    if not (forced or constraint or guards_calls or (thought and budget is not None)):
        grammar = None
        if not markup.continued:  # with no grammar to stop it, a model may think although it was told not to
            thought = formats.thought
    else:
        text = None if forced else _bare(constraint, thought) if constraint else _free_text(chat, formats, budget)
        grammar = formats.calls.grammar(markup, text, _calls(chat, formats, tools))
        if thought:
            grammar = sequence(thought.grammar(markup, budget, before_free_text=not (forced or constraint)), grammar)
        grammar.written = written
    markup.thought_format = thought.name if thought else ""
    return Steering(grammar, markup if markup.thought_format or markup.tool_format else None, tools)


def _written(constraint: Grammar | None, continuation: Continuation) -> str:
    """The part of the constrained text that is in the prompt. Only JSON shows where it began."""
    if constraint is None:
        return ""
    is_json = constraint.HasField("json_schema") and not constraint.start_after
    written = constraint.written or (continuation.json_so_far() if is_json else "")
    if (size := len(written.encode())) > limits.GRAMMAR_BYTES:
        message = f"the JSON to be continued is too large: {size} bytes, of {limits.GRAMMAR_BYTES} allowed"
        raise InvalidRequest(message, param="messages")
    return written


def _callable_tools(chat: ChatRequest, formats: Formats, constraint: Grammar | None) -> list[Tool]:
    choice = chat.tool_choice
    offered = {function.name: function for function in (tool.as_function() for tool in chat.tools)}
    names = list(offered if choice.names is None else dict.fromkeys(choice.names))
    if choice.forces_a_call and not (offered and names):
        raise InvalidRequest("tool_choice asks for a call, but the request has no tools", param="tool_choice")
    if unknown := [name for name in names if name not in offered]:
        raise InvalidRequest(f"tool_choice names {unknown[0]!r}, which is not among the tools", param="tool_choice")
    if not (choice.forces_a_call or formats.reads_calls):
        if names and formats.is_unknown and not constraint:
            message = "this model's format for tool calls is unknown: require a call, or configure tool_parser"
            raise InvalidRequest(message, param="tool_choice")
        return []
    return [Tool(name, offered[name].parameters, offered[name].strict) for name in names]


def _coming_thought(
    prompt: str, formats: Formats, continuation: Continuation, continues: bool, markup: Markup
) -> ThoughtFormat | None:
    """The format of the thought, if one may come. Notes in `markup` where the prompt leaves off."""
    thought, ending = formats.thought, prompt.rstrip()
    if open_thought := continuation.open_thought:
        markup.in_thought, markup.continued = True, bool(open_thought.text.strip())
        return thought
    markup.continued = bool(continuation.text) or (continues and formats.calls.wraps_text)
    if thought is None or markup.continued or ending.endswith(thought.end):
        return None
    markup.in_thought = ending.endswith(thought.start)
    return thought


def _bare(constraint: Grammar, thought: ThoughtFormat | None) -> Grammar:
    """A copy of the constraint, without the fields that the enclosing grammar handles."""
    bare = Grammar()
    bare.CopyFrom(constraint)
    bare.written, bare.start_after = "", "" if thought else constraint.start_after
    return bare


def _free_text(chat: ChatRequest, formats: Formats, budget: int | None) -> Grammar:
    """Text that has none of the format's tags. The opener of a call ends it, if a call may follow."""
    tags: list[str] = []
    openings: list[str] = []
    if formats.calls.wraps_text or (chat.tools and formats.reads_calls):
        tags += formats.calls.tags
        openings += formats.calls.reserved_openings([tool.as_function().name for tool in chat.tools])
    if thought := formats.thought:
        openings.append(thought.start)
        if budget is not None:  # a model whose thought was ended for it may try to end it again
            tags.append(thought.end)
    return free(tags, openings)


def _calls(chat: ChatRequest, formats: Formats, tools: list[Tool]) -> Grammar | None:
    if not tools:
        return None
    names_one = chat.tool_choice.type in ("function", "custom")
    calls = formats.calls.calls(tools, parallel=chat.parallel_tool_calls and not names_one)
    if (size := calls.ByteSize()) > limits.CALL_GRAMMAR_BYTES:
        message = f"the tools' parameters are too large: their grammar has {size} bytes, of {limits.CALL_GRAMMAR_BYTES}"
        raise InvalidRequest(f"{message} allowed", param="tools")
    return calls
