"""The tools of a Responses request. Each `for_chat` gives what Chat Completions would have in its place."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from kvbaton_router.api.exchange import Json
from kvbaton_router.api.reading import by_type
from kvbaton_router.request import limits
from kvbaton_router.request.parse import Also, List, Shape
from kvbaton_router.request.tools import CHOICE_WORDS, Function, Name


def flat_name(namespace: str | None, name: str) -> str:
    """Joins a tool's namespace and name into the one name that the model is shown."""
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


class FunctionTool(Function):
    type: Literal["function"] = "function"

    def for_chat(self) -> Json:
        return {name: value for name, value in self if name != "type"}


class InputFormat(Shape):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None

    @model_validator(mode="after")
    def _is_whole(self) -> "InputFormat":
        if self.type == "grammar" and (self.syntax is None or self.definition is None):
            raise ValueError("a grammar needs a syntax and a definition")
        return self


class CustomTool(Shape):
    type: Literal["custom"]
    name: Name
    description: str | None = None
    format: InputFormat = InputFormat()

    def for_chat(self) -> Json:
        grammar = self.format.model_dump(exclude={"type"}) if self.format.type == "grammar" else None
        input_format = {"type": self.format.type, "grammar": grammar}
        return {"name": self.name, "description": self.description, "format": input_format}


_CALLABLE: dict[str, type[Shape]] = {"function": FunctionTool, "custom": CustomTool}


class Namespace(Shape):
    type: Literal["namespace"]
    name: Name
    description: str = ""
    tools: List[Annotated[Any, by_type(_CALLABLE, "function")]]


class HostedTool(Shape):
    """A tool that OpenAI hosts or defines, such as web_search. Agents offer these by default, so they are ignored."""

    type: str


Tool = Annotated[Any, by_type(_CALLABLE | {"namespace": Namespace}, "function", HostedTool)]


class Toolbox:
    """The tools that the model is shown."""

    def __init__(self, offered: list[Tool]) -> None:
        self.shown: list[FunctionTool | CustomTool | Namespace] = [t for t in offered if not isinstance(t, HostedTool)]
        self.for_chat: list[Json] = []
        self._namespaced: dict[str, Json] = {}  # by flat name
        for tool in self.shown:
            if isinstance(tool, Namespace):
                self._add_namespace(tool)
            else:
                self.for_chat.append({"type": tool.type, tool.type: tool.for_chat()})

    def client_name(self, name: str) -> Json:
        """The fields by which the client knows a tool that the model has called."""
        return self._namespaced.get(name, {"name": name})

    def _add_namespace(self, namespace: Namespace) -> None:
        for i, tool in enumerate(namespace.tools):
            name = flat_name(namespace.name, tool.name)
            self._namespaced[name] = {"name": tool.name, "namespace": namespace.name}
            fields = tool.for_chat() | {"name": name}
            if i == 0 and namespace.description:  # once, since it can be long
                fields["description"] = f"{namespace.description}\n\n{tool.description or ''}".strip()
            self.for_chat.append({"type": tool.type, tool.type: fields})


class NamedTool(Shape):
    type: Literal["function", "custom"]
    name: Name
    namespace: Name | None = None

    def for_chat(self) -> Json:
        return {"type": self.type, self.type: {"name": flat_name(self.namespace, self.name)}}


_NAMED: dict[str, type[Shape]] = {"function": NamedTool, "custom": NamedTool}


class AllowedTools(Shape):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required", "none"] = "auto"
    tools: Annotated[List[Annotated[Any, by_type(_NAMED, "function", HostedTool)]], Field(max_length=limits.TOOLS)]

    def for_chat(self) -> Json | str:
        tools = [tool.for_chat() for tool in self.tools if isinstance(tool, NamedTool)]
        return "none" if self.mode == "none" else {"type": self.type, self.type: {"mode": self.mode, "tools": tools}}


class ChoiceWord(Shape):
    type: Literal["none", "auto", "required"]

    def for_chat(self) -> str:
        return self.type


ToolChoice = Annotated[
    ChoiceWord | NamedTool | AllowedTools,
    by_type(dict.fromkeys(CHOICE_WORDS, ChoiceWord) | _NAMED | {"allowed_tools": AllowedTools}, "auto"),
    BeforeValidator(lambda choice: {"type": choice} if isinstance(choice, str) else choice),
    Also({"enum": [*CHOICE_WORDS]}),
]
