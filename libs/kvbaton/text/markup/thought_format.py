"""How a model marks the thought that its answer may begin with."""

from dataclasses import dataclass

from kvbaton.text.markup.cursor import Scan
from kvbaton.text.markup.grammars import GAP, free, optional, sequence
from kvbaton.text.markup.reader import Reader
from kvbaton.v1.common_pb2 import Grammar
from kvbaton.v1.job_pb2 import Markup


@dataclass(frozen=True)
class ThoughtFormat:
    name: str  # as `reasoning_parser` gives it
    start: str
    end: str
    padding: str = ""  # what the model writes inside each tag
    then: str = ""  # markup that always follows the end

    @property
    def tags(self) -> tuple[str, ...]:
        return self.start, self.end

    def is_used_by(self, template: str) -> bool:
        return self.start in template or self.end in template

    def grammar(self, markup: Markup, budget: int | None, before_free_text: bool) -> Grammar:
        """The grammar of a thought.

        It is optional unless the prompt has opened it, since models that never think may have the tags in their
        templates.
        """
        gap = self.then or ("" if markup.exact else GAP)
        rest = sequence(free([self.end], max_tokens=budget), optional(self.padding), self.end, gap)
        if markup.in_thought:
            return rest
        # Where only a thought could follow a space, a model that began with one would be made to think.
        return optional(GAP if before_free_text and not self.then else "", self.start, rest)

    def read(self, reader: Reader) -> Scan[None]:
        cursor, markup = reader.cursor, reader.markup
        if not (markup.in_thought and markup.continued):
            space = yield from cursor.space()
            if not (yield from cursor.accept(self.start)) and not markup.in_thought:
                cursor.unread(space)
                return
            reader.in_thought = True
            yield from cursor.space()
        yield from reader.thought(self.end)
        if not markup.exact:
            yield from cursor.space()
