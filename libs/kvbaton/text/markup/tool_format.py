"""What every format of tool calls has. After its thought, an answer is text, or calls, or text and then calls."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from kvbaton.text.markup.cursor import Scan
from kvbaton.text.markup.grammars import GAP, one_of, optional, sequence
from kvbaton.text.markup.reader import Reader
from kvbaton.text.markup.thought_format import ThoughtFormat
from kvbaton.text.markup.tool_schema import Tool
from kvbaton.v1.common_pb2 import Grammar
from kvbaton.v1.job_pb2 import Markup


class EarlierCall(NamedTuple):
    name: str
    arguments: dict[str, Any]
    id: str = ""


class ToolFormat(ABC):
    name: str  # as `tool_parser` gives it
    openers: tuple[str, ...]  # the tags that end the text and begin the calls
    inner_tags: tuple[str, ...] = ()  # the others that a tokenizer may have as special tokens
    around_name: tuple[str, str]  # the markup just before a call's name, and just after it

    thought: ThoughtFormat | None = None  # if the format has its own
    wraps_text = False  # even an answer with no calls has markup
    one_call_a_turn = False  # its chat templates cannot show a turn with several calls
    text_beside_calls = True  # its chat templates can show a turn with both text and calls

    def __repr__(self) -> str:
        return self.name

    @property
    def tags(self) -> tuple[str, ...]:
        return self.openers + self.inner_tags

    def is_used_by(self, template: str) -> bool:
        """Whether the source of a chat template shows that its model writes this format."""
        return self.openers[0] in template

    @abstractmethod
    def write(self, calls: Sequence[EarlierCall]) -> str:
        """The calls as the model writes them, for a chat template that cannot."""

    @abstractmethod
    def calls(self, tools: Sequence[Tool], parallel: bool) -> Grammar:
        """One valid call, from its opener on; or one or more, if `parallel`."""

    def untagged_openings(self, name: str) -> list[str]:
        """How a call of this tool may open an answer without a tag."""
        return []

    def reserved_openings(self, names: Sequence[str]) -> list[str]:
        """An answer that begins with one of these has begun a call, and cannot be text."""
        return [opening for name in names for opening in self.untagged_openings(name)]

    def grammar(self, markup: Markup, text: Grammar | None, calls: Grammar | None) -> Grammar:
        """All that follows the thought. Free text may lead up to the calls; constrained text takes their place."""
        if text is None or calls is None or markup.constrained:
            return one_of(*(part for part in (text, calls) if part is not None))
        return sequence(one_of(text, GAP), optional(calls))

    def read(self, reader: Reader) -> Scan[None]:
        """Reads what `grammar` allows, or any start of that. Nothing after an opener is content."""
        cursor = reader.cursor
        untagged = [opening for name in reader.markup.tools for opening in self.untagged_openings(name)]
        space = yield from cursor.space()
        if not (opening := (yield from cursor.accept(*self.openers, *untagged))):
            if cursor.cut_short and not (yield from cursor.peek()):
                return
            cursor.unread(space)
            if reader.markup.constrained:  # a tag in a JSON string is only text
                yield from cursor.rest(reader.content)
                return
            if not (opening := (yield from cursor.until(self.openers, reader.content, trim=True))):
                return
        cursor.unread(opening)
        while (name := (yield from self.read_name(reader))) is not None:
            yield from reader.call(name, self.read_arguments(reader, name))

    def read_name(self, reader: Reader) -> Scan[str | None]:
        """Reads the name of the next call. None if there are no more calls."""
        before, after = self.around_name
        yield from reader.cursor.before(before)
        return (yield from reader.cursor.before(after))

    def read_arguments(self, reader: Reader, name: str) -> Scan[bool]:
        return reader.json_object()

    def new_call_id(self) -> str:
        return f"call_{secrets.token_hex(12)}"

    def template_call_id(self, given: str, name: str, number: int) -> str:
        """The id of a conversation's call `number`, as the format's chat templates need it."""
        return given
