"""Turns text and conversations into token ids. This can take seconds, so it runs off the event loop."""

import secrets
from collections import deque
from collections.abc import Mapping
from itertools import chain, islice
from typing import Any

from tokenizers import Tokenizer

from kvbaton.errors import InvalidRequest
from kvbaton.text.chat_template import ChatTemplate
from kvbaton.text.markup.formats import Formats
from kvbaton.text.vocabulary import Vocabulary
from kvbaton_router.request import Conversation, limits
from kvbaton_router.request.adapter import MessageAdapter
from kvbaton_router.request.aliases import Aliases
from kvbaton_router.request.continuation import Continuation, OpenThought
from kvbaton_router.request.habits import probe
from kvbaton_router.request.thinking import Thinking
from kvbaton_router.request.windows import encode_in_windows

_OWN_VARIABLES = ("messages", "tools", "add_generation_prompt")


class Prompter:
    def __init__(
        self, vocabulary: Vocabulary, template: ChatTemplate, variables: Mapping[str, Any], formats: Formats
    ) -> None:
        self._variables = variables  # the config's, which a request's own override
        self._tokenizer = vocabulary.tokenizer
        self._template = template
        self._thought_format = formats.thought
        habits = probe(template, variables)
        self._template_closes_thought = bool(formats.thought and habits.unthinking_prompt.endswith(formats.thought.end))
        self._adapter = MessageAdapter(habits, formats.calls)
        tags = [*self._adapter.tags, *(formats.thought.tags if formats.thought else ())]
        self._aliases = Aliases(vocabulary, " ".join([template.source, *tags]))

    def encode(self, text: str, add_special_tokens: bool, last: int | None = None) -> list[int]:
        """Tokenises a raw prompt, and recognises special tokens in it. With `last`, keeps that many from its end."""
        if len(text) > limits.PROMPT_CHARS:
            message = f"the prompt has {len(text)} characters, of {limits.PROMPT_CHARS} allowed"
            raise InvalidRequest(message, param="prompt")
        return _encode(self._tokenizer, text, add_special_tokens, last, "prompt")

    def render(self, chat: Conversation) -> str:
        """Applies the chat template. Special tokens in the messages stay aliased, for `encode_chat` to read as text."""
        if taken := [name for name in _OWN_VARIABLES if name in chat.chat_template_kwargs]:
            message = f"give {taken[0]} as a field of the request, not in chat_template_kwargs"
            raise InvalidRequest(message, param="chat_template_kwargs")
        if chat.continue_final_message and chat.add_generation_prompt:
            message = "add_generation_prompt must be false when continue_final_message is true"
            raise InvalidRequest(message, param="add_generation_prompt")
        thought = Continuation.of(chat, self._thought_format).open_thought
        messages = [message.for_template() for message in (chat.messages[:-1] if thought else chat.messages)]
        # The model sees the tools even if it may not call them, so that tool_choice does not change the prompt.
        tools = [tool.for_template() for tool in chat.tools]
        trusted = {id(message) for message in messages if message["role"] in ("system", "assistant")}
        messages, tools, own_variables = self._aliases.disguise(
            [messages, tools, chat.chat_template_kwargs], lambda value: id(value) in trusted
        )
        variables = {**self._variables, **self._thinking(chat).for_template(), **own_variables}
        opens_turn = chat.add_generation_prompt is not False and not chat.continue_final_message
        variables["add_generation_prompt"] = opens_turn or bool(thought)
        messages, tools = self._adapter.adapt(messages, tools)  # after the disguise, since it may write special tokens
        try:
            if chat.continue_final_message and not thought:
                return self._render_unfinished(messages, tools, variables)
            text = self._template.render(messages, tools or None, variables, limits.PROMPT_CHARS)
            return self._with_open_thought(text, thought) if thought else text
        except InvalidRequest as error:  # a template may quote its input
            raise InvalidRequest(self._aliases.reveal(error.message), param=error.param, code=error.code) from None

    def encode_chat(self, rendered: str, add_special_tokens: bool, last: int | None = None) -> list[int]:
        aliases = self._aliases
        if not aliases.occur_in(rendered):
            return _encode(self._tokenizer, rendered, add_special_tokens, last, "messages")
        ids = _encode(aliases.tokenizer, "".join(aliases.swapped(rendered)), add_special_tokens, last, "messages")
        return [aliases.real_ids.get(i, i) for i in ids]

    def thinking_budget(self, chat: Conversation) -> int | None:
        """The most tokens for the thought. Thinking turned off means 0, unless the template turns it off itself."""
        thinking = self._thinking(chat)
        return 0 if thinking.enabled is False and not self._template_closes_thought else thinking.budget

    def _thinking(self, chat: Conversation) -> Thinking:
        return chat.wanted_thinking(chat.chat_template_kwargs, self._variables)

    def _with_open_thought(self, prompt: str, thought: OpenThought) -> str:
        """Ends the prompt with an unfinished thought, which templates cannot do. It replaces any that they began."""
        start, end = thought.format.tags
        head = prompt.rstrip().removesuffix(end).rstrip()
        if head.endswith(start) or prompt.rstrip().endswith(end):
            prompt = head.removesuffix(start)
        before, text = self._aliases.disguise([thought.before, thought.text], lambda value: end not in thought.text)
        return f"{prompt}{before}{start}{text}"

    def _render_unfinished(self, messages: list[Any], tools: list[Any], variables: dict[str, Any]) -> str:
        # The space after the mark shows whether the template trims a message's end.
        mark = secrets.token_hex(12)
        messages[-1]["content"] += f"{mark} "
        text, found, rest = self._template.render(messages, tools or None, variables, limits.PROMPT_CHARS).rpartition(
            mark
        )
        if not found:
            raise InvalidRequest("the chat template leaves out the final message", param="continue_final_message")
        return text if rest.startswith(" ") else text.rstrip()


def _encode(tokenizer: Tokenizer, text: str, add_special_tokens: bool, last: int | None, param: str) -> list[int]:
    ids = chain.from_iterable(encode_in_windows(tokenizer, text, add_special_tokens, param))
    if last is not None:
        return list(deque(ids, last))
    if len(tokens := list(islice(ids, limits.PROMPT_TOKENS + 1))) > limits.PROMPT_TOKENS:
        message = f"the prompt has more than the {limits.PROMPT_TOKENS} tokens allowed"
        raise InvalidRequest(message, param=param, code="context_length_exceeded")
    return tokens
