"""A Responses request, read as a chat."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from kvbaton.errors import InvalidRequest
from kvbaton_router.api.exchange import Json, renaming_fields
from kvbaton_router.api.openai.responses_tools import ChoiceWord, Tool, Toolbox, ToolChoice, flat_name
from kvbaton_router.api.reading import NO_LOGPROBS, History, OneChoice, Parts, Text, by_type, refused, split_body
from kvbaton_router.request import ChatRequest, limits, validate
from kvbaton_router.request.parse import OR_A_STRING, Document, Int, List, Shape

FIELD_NAMES = {
    "max_completion_tokens": "max_output_tokens",
    "messages": "input",
    "response_format": "text.format",
    # These keep their names. Listing them drops the rest of an error's path, which is that of the converted chat
    # request.
    "tool_choice": "tool_choice",
    "tools": "tools",
}

_STATELESS = "this server stores nothing between requests: send the whole history in `input` instead"
_NOT_SHORTENED = "this server never shortens a history: drop items from `input` when it reports an overflow"


class Refusal(Text):
    text: str = Field(alias="refusal")


_TEXT_TYPES = ("input_text", "output_text", "reasoning_text", "summary_text", "text")
_Content = Parts[Annotated[Text, by_type(dict.fromkeys(_TEXT_TYPES, Text) | {"refusal": Refusal}, "text")]]


class Message(Shape):
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content

    def add_to(self, history: History) -> None:
        history.add_text(self.role, self.content)


class Reasoning(Shape):
    content: _Content = Field(default_factory=list)
    summary: _Content = Field(default_factory=list)  # an item from another server may have only this

    def add_to(self, history: History) -> None:
        for part in self.content or self.summary:
            history.add_thought(part.text)


class FunctionCall(Shape):
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str

    def add_to(self, history: History) -> None:
        history.add_call(self.call_id, "function", name=flat_name(self.namespace, self.name), arguments=self.arguments)


class CustomCall(Shape):
    call_id: str
    name: str
    namespace: str | None = None
    input: str

    def add_to(self, history: History) -> None:
        history.add_call(self.call_id, "custom", name=flat_name(self.namespace, self.name), input=self.input)


class CallOutput(Shape):
    call_id: str = ""
    output: _Content = Field(default_factory=list)

    def add_to(self, history: History) -> None:
        history.add_result(self.call_id, self.output)


class ItemReference(Shape):
    type: Annotated[str, refused(_STATELESS)]


_ITEMS: dict[str, type[Shape]] = {
    "message": Message,
    "reasoning": Reasoning,
    "function_call": FunctionCall,
    "function_call_output": CallOutput,
    "custom_tool_call": CustomCall,
    "custom_tool_call_output": CallOutput,
    "item_reference": ItemReference,
}
_Item = Annotated[Message | Reasoning | FunctionCall | CustomCall | CallOutput, by_type(_ITEMS, "message")]


class TextFormat(Shape):
    type: Literal["text", "json_object", "json_schema"]
    name: str = "response"
    description: str | None = None
    document: Document[dict[str, Any]] | None = Field(default=None, alias="schema")
    strict: bool = False  # a schema is always enforced

    @model_validator(mode="after")
    def _is_whole(self) -> "TextFormat":
        if self.type == "json_schema" and self.document is None:
            raise ValueError("type json_schema needs a schema")
        return self


class TextOptions(Shape):
    format: TextFormat = TextFormat(type="text")


def _as_items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


def _without_logprobs(include: list[str]) -> list[str]:
    """Refuses logprobs. Other values are for hosted tools and encrypted reasoning, so they have no effect."""
    if "message.output_text.logprobs" in include:
        raise ValueError(NO_LOGPROBS)
    return include


class ResponsesRequest(OneChoice):
    input: Annotated[List[_Item], BeforeValidator(_as_items), OR_A_STRING] = Field(default_factory=list)
    instructions: str | None = None
    tools: Annotated[List[Tool], Field(max_length=limits.TOOLS)] = Field(default_factory=list)
    tool_choice: ToolChoice = ChoiceWord(type="auto")
    text: TextOptions = TextOptions()
    max_output_tokens: Annotated[Int, Field(ge=0, lt=2**63)] | None = None
    # Refused, unless they ask for nothing.
    messages: Annotated[Any, refused("this API takes the conversation in `input`")] = None
    previous_response_id: Annotated[Any, refused(_STATELESS)] = None
    conversation: Annotated[Any, refused(_STATELESS)] = None
    prompt: Annotated[Any, refused("this server stores no prompts: send the text in `instructions`")] = None
    background: Annotated[Any, refused("this server stores no responses: stream instead", unless=False)] = None
    truncation: Annotated[Any, refused(_NOT_SHORTENED, unless="disabled")] = None
    context_management: Annotated[Any, refused(_NOT_SHORTENED, unless=[])] = None
    include: Annotated[List[str], AfterValidator(_without_logprobs)] = Field(default_factory=list)
    # They have no effect, though most are echoed.
    max_tool_calls: Annotated[Int, Field(ge=0, lt=2**63)] | None = None  # it counts only the calls of hosted tools
    metadata: Document[dict[str, Any]] = Field(default_factory=dict)
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None
    client_metadata: Any = None

    def history(self) -> list[Json]:
        history = History()
        if self.instructions:
            history.add_text("system", [Text(text=self.instructions)])
        for item in self.input:
            item.add_to(history)
        return history.messages


@dataclass(frozen=True)
class Reading:
    sent: ResponsesRequest
    toolbox: Toolbox
    chat: ChatRequest


def read_responses(body: Any) -> Reading:
    own, chat = split_body(ResponsesRequest, body)
    if not (messages := own.history()):
        raise InvalidRequest("input: give a string, or a list of items that is not empty", param="input")
    toolbox = Toolbox(own.tools)
    chat |= {
        "messages": messages,
        "tools": toolbox.for_chat,
        "tool_choice": own.tool_choice.for_chat(),
        "clamp_max_tokens": True,  # agents ask for as much as the largest models can write
    }
    if own.max_output_tokens is not None:
        chat["max_completion_tokens"] = own.max_output_tokens
    if (wanted := own.text.format).type != "text":
        chat["response_format"] = {"type": wanted.type, "schema": wanted.document}
    with renaming_fields(FIELD_NAMES):
        return Reading(own, toolbox, validate(ChatRequest, chat))
