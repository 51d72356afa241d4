"""Where an answer resumes when the request continues its final message: inside a thought, or inside the text."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from kvbaton.text.markup.thought_format import ThoughtFormat
from kvbaton_router.request.models import Conversation

_OPENING = re.compile(r"[{\[]")
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[{}\[\]]', re.DOTALL)


class OpenThought(NamedTuple):
    format: ThoughtFormat
    before: str  # the message's text before the opening tag
    text: str


@dataclass(frozen=True)
class Continuation:
    open_thought: OpenThought | None = None
    text: str = ""  # after the thought, if that has ended

    @staticmethod
    def of(chat: Conversation, thought: ThoughtFormat | None) -> "Continuation":
        last = chat.messages[-1]
        if not chat.continue_final_message:
            return Continuation()
        if thought is None or last.role != "assistant" or last.tool_calls:
            return Continuation(text=last.content)
        if last.reasoning_content and not last.content:
            return Continuation(OpenThought(thought, "", thought.padding + last.reasoning_content))
        before, start, rest = last.content.rpartition(thought.start)
        if start and thought.end not in rest:
            return Continuation(OpenThought(thought, before, rest))
        return Continuation(text=rest.partition(thought.end)[2] if start else rest)

    def json_so_far(self) -> str:
        """The JSON that the answer continues: an open object or array, or a closed one that is the whole text."""
        text, at = self.text.lstrip(), 0
        while opening := _OPENING.search(text, at):
            depth = 0
            for token in _STRING_OR_BRACKET.finditer(text, opening.start()):
                depth += (token[0] in "{[") - (token[0] in "}]")
                if depth == 0:
                    at = token.end()
                    break
            else:
                return text[opening.start() :]
            if opening.start() == 0 and not text[at:].strip():
                return text[:at]
        return ""
