"""The formats in which models write tool calls. To add one, subclass ToolFormat and list it in TOOL_FORMATS."""

import hashlib
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence

from kvbaton.v1.common_pb2 import Grammar
from kvbaton_router.output.parsers.call_schema import Tools, call_schema
from kvbaton_router.output.parsers.cursor import Scan
from kvbaton_router.output.parsers.reader import Reader


class ToolFormat(ABC):
    name: str  # as `tool_parser` gives it
    tags: tuple[str, ...]  # the markup that the parser must see, even where it is a special token
    arguments_key = "arguments"
    always_a_list = False  # even a single call is written in a JSON array
    one_call_a_turn = False  # its chat templates refuse a turn with several calls

    def __repr__(self) -> str:
        return self.name

    @abstractmethod
    def is_used_by(self, template: str) -> bool:
        """Whether the source of a chat template shows that its model writes this format."""

    @abstractmethod
    def parse(self, reader: Reader) -> Scan[None]:
        """The CallParser for an answer in which the model is free to call or not."""

    @abstractmethod
    def write(self, calls: Sequence[str]) -> str:
        """The text of a turn that makes these calls, each of which is a JSON object."""

    def grammar(self, tools: Tools, *, named: str | None, parallel: bool) -> Grammar:
        """Forces one call of the `named` tool, or else a call of any tool, or several if `parallel`.

        A grammar cannot hold a special token, so this is the format's JSON without its tags. `parse_forced` reads it.
        """
        schema, several = call_schema(tools, named, self.arguments_key), parallel and named is None
        if several or self.always_a_list:
            schema = {"type": "array", "items": schema, "minItems": 1} | ({} if several else {"maxItems": 1})
        return Grammar(json_schema=json.dumps(schema))

    def call_id(self, given: str) -> str:
        """The id of an earlier call, in a form that the format's chat templates accept."""
        return given


def parse_forced(reader: Reader) -> Scan[None]:
    """The CallParser for an answer that follows `ToolFormat.grammar`, in any format."""
    return reader.call_list("", stream=True)


class Hermes(ToolFormat):
    """`<tool_call>{"name": ..., "arguments": {...}}</tool_call>` for each call. Qwen and SmolLM3 write it too."""

    name = "hermes"
    _START, _END = tags = ("<tool_call>", "</tool_call>")

    def is_used_by(self, template: str) -> bool:
        return self._START in template and "<function=" not in template  # Qwen3-Coder puts XML in the same tags

    def parse(self, reader: Reader) -> Scan[None]:
        cursor = reader.cursor
        while (lead := (yield from cursor.until([self._START], reader.content))) is not None:
            while (yield from reader.call_or_content(lead, stream=True)):
                yield from cursor.space()
                if (yield from cursor.peek()) != "{":  # else a second call shares the tags
                    end = yield from cursor.accept(self._END)
                    if end != self._END and (yield from cursor.peek()):
                        cursor.unread(end)
                    yield from reader.after_call()
                    break
                lead = ""

    def write(self, calls: Sequence[str]) -> str:
        return "\n".join(f"{self._START}\n{call}\n{self._END}" for call in calls)


class Llama3(ToolFormat):
    """`{"name": ..., "parameters": {...}}`, at the answer's start or after `<|python_tag|>`. `;` joins calls."""

    name = "llama3"
    tags = ("<|python_tag|>",)
    arguments_key = "parameters"
    one_call_a_turn = True

    def is_used_by(self, template: str) -> bool:
        return self.tags[0] in template or ("<|start_header_id|>" in template and "ipython" in template)

    def parse(self, reader: Reader) -> Scan[None]:
        cursor = reader.cursor
        lead: str | None = ""
        while lead is not None:
            while (yield from reader.call_or_content(lead, stream=False)):
                lead = (yield from cursor.space()) + (yield from cursor.accept(";")) + (yield from cursor.space())
                if (yield from cursor.peek()) != "{":
                    cursor.unread(lead.rpartition(";")[2])
                    yield from reader.after_call()
                    break
            lead = yield from cursor.until(self.tags, reader.content)

    def write(self, calls: Sequence[str]) -> str:
        return "; ".join(calls)


class _TaggedList(ToolFormat):
    """One of `tags`, and then `[{"name": ..., "arguments": {...}}, ...]`. The first tag is the proper one."""

    always_a_list = True

    def is_used_by(self, template: str) -> bool:
        return self.tags[0] in template

    def parse(self, reader: Reader) -> Scan[None]:
        cursor = reader.cursor
        # Models sometimes leave the tag out. Ordinary JSON looks much the same then, so each call must be whole.
        opening = (yield from cursor.space()) + (yield from cursor.accept("[")) + (yield from cursor.space())
        untagged = (yield from cursor.peek()) == "{"
        cursor.unread(opening)
        if untagged:
            yield from reader.call_list("", stream=False)
        while (lead := (yield from cursor.until(self.tags, reader.content))) is not None:
            yield from reader.call_list(lead, stream=True)

    def write(self, calls: Sequence[str]) -> str:
        return f"{self.tags[0]}[{', '.join(calls)}]"


class Granite(_TaggedList):
    name = "granite"
    tags = ("<|tool_call|>", "<tool_call>")  # Granite 3.1 is asked for the first, and may write the second


class Mistral(_TaggedList):
    name = "mistral"
    tags = ("[TOOL_CALLS]",)

    def is_used_by(self, template: str) -> bool:
        return super().is_used_by(template) and "[ARGS]" not in template  # which marks a later format, with no list

    def call_id(self, given: str) -> str:
        """Nine letters and digits."""
        return given if re.fullmatch(r"[a-zA-Z0-9]{9}", given) else hashlib.sha256(given.encode()).hexdigest()[:9]


HERMES = Hermes()
# A template's format is the first of these that it uses.
TOOL_FORMATS: dict[str, ToolFormat] = {each.name: each for each in (HERMES, Llama3(), Granite(), Mistral())}
