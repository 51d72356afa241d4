"""The tools that a request offers, and which of them the model may call."""

from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from kvbaton_router.request import limits
from kvbaton_router.request.parse import Document, List, Shape

# Models know only functions, so a custom tool is shown to them as a function with this one parameter.
CUSTOM_INPUT = "input"

CHOICE_WORDS = ("none", "auto", "required")

Name = Annotated[str, Field(pattern=r"^[\w.:/-]{1,128}$")]


class Function(Shape):
    name: Name
    description: str | None = None
    parameters: Document[dict[str, Any]] | None = None
    strict: bool = False  # refuse a schema that cannot be enforced


class InputGrammar(Shape):
    syntax: Literal["lark", "regex"]
    definition: str


class InputFormat(Shape):
    type: Literal["text", "grammar"] = "text"
    grammar: InputGrammar | None = None

    @model_validator(mode="after")
    def _is_whole(self) -> "InputFormat":
        if (self.type == "grammar") != (self.grammar is not None):
            raise ValueError('give {"type": "text"}, or {"type": "grammar", "grammar": {"syntax", "definition"}}')
        return self


class Custom(Shape):
    """A tool that takes free text."""

    name: Name
    description: str | None = None
    format: InputFormat = InputFormat()

    def as_function(self) -> Function:
        text = {"type": "string"}
        if (grammar := self.format.grammar) and grammar.syntax == "regex":
            text["pattern"] = f"^(?:{grammar.definition})$"
        elif grammar:
            text["description"] = f"Text that follows this Lark grammar:\n{grammar.definition}"
        parameters = {"type": "object", "properties": {CUSTOM_INPUT: text}, "required": [CUSTOM_INPUT]}
        return Function.model_construct(
            name=self.name,
            description=self.description,
            parameters=parameters | {"additionalProperties": False},
            strict="pattern" in text,
        )


class Tool(Shape):
    type: Literal["function", "custom"] = "function"
    function: Function | None = None
    custom: Custom | None = None

    @model_validator(mode="after")
    def _is_whole(self) -> "Tool":
        if getattr(self, self.type) is None:
            raise ValueError(f"a {self.type} tool needs `{self.type}`")
        return self

    def as_function(self) -> Function:
        function = self.custom.as_function() if self.custom and self.type == "custom" else self.function
        assert function is not None
        return function

    def for_template(self) -> dict[str, Any]:
        fields = {name: value for name, value in self.as_function() if value is not None and name != "strict"}
        return {"type": "function", "function": fields}


class AllowedTools(Shape):
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[List[Tool], Field(max_length=limits.TOOLS)]  # only their names count


class ToolChoice(Shape):
    """OpenAI's none, auto and required, and its objects that name tools, as one type."""

    type: Literal["none", "auto", "required", "function", "custom", "allowed_tools"]
    function: Function | None = None
    custom: Custom | None = None
    allowed_tools: AllowedTools | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_word(cls, value: Any) -> Any:
        if isinstance(value, str) and value not in CHOICE_WORDS:
            raise ValueError("give none, auto, required, or an object that names a function")
        return {"type": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _names_its_tools(self) -> "ToolChoice":
        for kind in ("function", "custom", "allowed_tools"):
            if (self.type == kind) != (getattr(self, kind) is not None):
                raise ValueError(f'a choice of type {kind} is {{"type": "{kind}", "{kind}": {{...}}}}')
        return self

    @property
    def forces_a_call(self) -> bool:
        return (self.allowed_tools.mode if self.allowed_tools else self.type) not in ("none", "auto")

    @property
    def names(self) -> list[str] | None:
        """The tools that may be called, or None for all."""
        if self.allowed_tools:
            return [tool.as_function().name for tool in self.allowed_tools.tools]
        if named := self.function or self.custom:
            return [named.name]
        return [] if self.type == "none" else None
