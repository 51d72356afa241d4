"""A Messages request, read as a chat."""

import re
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from kvbaton_router.api.exchange import Json, renaming_fields
from kvbaton_router.api.reading import History, OneChoice, Parts, Text, by_type, refused, split_body
from kvbaton_router.request import ChatRequest, limits, validate
from kvbaton_router.request.parse import Document, List, Shape
from kvbaton_router.request.thinking import Effort
from kvbaton_router.request.tools import Name

FIELD_NAMES = {
    "reasoning_effort": "output_config.effort",
    "response_format": "output_config.format",
    "stop": "stop_sequences",
    "tools": "tools",  # drops the rest of an error's path, which is that of the converted chat request
}

# Clients send a thought back only if it has a signature. Ours is a fixed prefix, followed by the thought's text if that
# is hidden.
SIGNATURE = "kvbaton:"

# Claude Code opens its system prompt with this line, which may differ in every request and so would defeat the cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header.*\n?")
_NO_SERVER_TOOLS = "this server runs no tools: run them in the client, and offer them in `tools`"


class Thinking(Shape):
    """A `thinking` block, or a `redacted_thinking` block, whose encrypted content is ignored."""

    thinking: str = ""
    signature: str = ""

    @property
    def text(self) -> str:
        return self.thinking or (self.signature.removeprefix(SIGNATURE) if self.signature.startswith(SIGNATURE) else "")


class ToolUse(Shape):
    id: str
    name: str
    input: Document[dict[str, Any]] = Field(default_factory=dict)


class ToolReference(Text):
    """What a client's search for tools found. The model has been shown every tool, so the name is enough."""

    text: str = Field(alias="tool_name")


_ResultBlock = Annotated[Text, by_type({"text": Text, "tool_reference": ToolReference}, "text")]


class ToolResult(Shape):
    tool_use_id: str
    content: Parts[_ResultBlock] = Field(default_factory=list)
    is_error: bool = False


_BLOCKS: dict[str, type[Shape]] = {
    "text": Text,
    "thinking": Thinking,
    "redacted_thinking": Thinking,
    "tool_use": ToolUse,
    "tool_result": ToolResult,
}
_WRITERS = {Thinking: "assistant", ToolUse: "assistant", ToolResult: "user"}


class Message(Shape):
    role: Literal["user", "assistant", "system"]
    content: Parts[Annotated[Shape, by_type(_BLOCKS, "text")]]

    @model_validator(mode="after")
    def _has_its_own_blocks(self) -> "Message":
        if any(_WRITERS.get(type(block), self.role) != self.role for block in self.content):
            raise ValueError("thinking and tool_use blocks are the assistant's, and tool_result blocks are the user's")
        return self

    def add_to(self, history: History) -> None:
        """A system message stays where it is, since moving it to the top would change the prefix at every turn."""
        for kind, run in groupby(self.content, type):
            blocks: list[Any] = list(run)
            if kind is Text:
                history.add_text(self.role, blocks)
            for block in blocks:
                match block:
                    case Thinking():
                        history.add_thought(block.text)
                    case ToolUse():
                        history.add_call(block.id, "function", name=block.name, arguments=block.input)
                    case ToolResult():
                        history.add_result(block.tool_use_id, block.content, block.is_error)


class Tool(Shape):
    name: Name
    description: str | None = None
    input_schema: Document[dict[str, Any]]
    strict: bool = False

    def for_chat(self) -> Json:
        fields = {"name": self.name, "description": self.description, "parameters": self.input_schema}
        return {"type": "function", "function": fields | {"strict": self.strict}}


class ToolChoice(Shape):
    type: Literal["auto", "any", "tool", "none"]
    name: Name | None = None
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _names_its_tool(self) -> "ToolChoice":
        if self.type == "tool" and self.name is None:
            raise ValueError("a choice of type tool needs a name")
        return self

    def for_chat(self) -> str | Json:
        if self.type == "tool":
            return {"type": "function", "function": {"name": self.name}}
        return "required" if self.type == "any" else self.type


class OutputFormat(Shape):
    type: Literal["json_schema"]
    document: Document[dict[str, Any]] = Field(alias="schema")


class OutputConfig(Shape):
    effort: Effort | None = None
    format: OutputFormat | None = None


class MessagesRequest(OneChoice):
    messages: Annotated[List[Message], Field(min_length=1, max_length=limits.MESSAGES)]
    system: Parts[Annotated[Text, by_type({"text": Text}, "text")]] = Field(default_factory=list)
    stop_sequences: List[str] | None = None
    tools: List[Annotated[Tool, by_type({"custom": Tool}, "custom")]] = Field(default_factory=list)
    tool_choice: ToolChoice = ToolChoice(type="auto")
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # the earlier place of output_config.format
    # They ask for what only Anthropic's servers have.
    container: Annotated[Any, refused(_NO_SERVER_TOOLS)] = None
    mcp_servers: Annotated[Any, refused(_NO_SERVER_TOOLS, unless=[])] = None
    compaction: Annotated[Any, refused("this server does not compact: shorten `messages` instead")] = None
    thread: Annotated[Any, refused("this server stores nothing between requests: send the whole history")] = None
    # They have no effect: every prefix is cached, and the history is used as it is sent.
    cache_control: Any = None
    context_management: Any = None

    def history(self) -> list[Json]:
        history = History()
        system = [Text(text=text) for block in self.system if (text := _BILLING_LINE.sub("", block.text))]
        if system:
            history.add_text("system", system)
        for message in self.messages:
            message.add_to(history)
        return history.messages


def read_messages(body: Any) -> ChatRequest:
    own, chat = split_body(MessagesRequest, body)
    messages = own.history()
    chat |= {
        "messages": messages,
        "tools": [tool.for_chat() for tool in own.tools],
        "tool_choice": own.tool_choice.for_chat(),
        "clamp_max_tokens": True,  # agents ask for as much as the largest models can write
    }
    if messages and messages[-1]["role"] == "assistant" and not messages[-1]["tool_calls"]:
        chat["continue_final_message"] = True
    if own.tool_choice.disable_parallel_tool_use:
        chat["parallel_tool_calls"] = False
    if own.stop_sequences:
        chat["stop"] = own.stop_sequences
    if own.output_config.effort:
        chat["reasoning_effort"] = own.output_config.effort
    if wanted := own.output_config.format or own.output_format:
        chat["response_format"] = {"type": "json_schema", "json_schema": {"schema": wanted.document}}
    with renaming_fields(FIELD_NAMES):
        return validate(ChatRequest, chat)
