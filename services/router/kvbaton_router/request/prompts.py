"""Text and conversations into token ids. This can take seconds, so it runs off the event loop."""

import secrets
from collections import deque
from collections.abc import Mapping
from itertools import chain, islice
from typing import Any

from tokenizers import Tokenizer

from kvbaton.errors import InvalidRequest
from kvbaton.text.chat_template import ChatTemplate
from kvbaton.text.vocabulary import Vocabulary
from kvbaton_router.output.parsers import HERMES, ToolFormat
from kvbaton_router.request import Conversation, limits
from kvbaton_router.request.adapter import MessageAdapter
from kvbaton_router.request.aliases import Aliases
from kvbaton_router.request.windows import encode_in_windows

_OWN_VARIABLES = ("messages", "tools", "add_generation_prompt")


class Prompter:
    def __init__(
        self,
        vocabulary: Vocabulary,
        template: ChatTemplate,
        variables: Mapping[str, Any],
        tool_format: ToolFormat = HERMES,
    ) -> None:
        self.variables = variables  # the config's, which a request's own override
        self._tokenizer = vocabulary.tokenizer
        self._template = template
        self._adapter = MessageAdapter(template, variables, tool_format)
        self._aliases = Aliases(vocabulary)

    def encode(self, text: str, add_special_tokens: bool, last: int | None = None) -> list[int]:
        """A raw prompt, in which a special token's spelling is that token. With `last`, only so many from its end."""
        if len(text) > limits.PROMPT_CHARS:
            message = f"the prompt has {len(text)} characters, of {limits.PROMPT_CHARS} allowed"
            raise InvalidRequest(message, param="prompt")
        return _encode(self._tokenizer, text, add_special_tokens, last, "prompt")

    def render(self, chat: Conversation) -> str:
        """The conversation as `encode_chat` takes it."""
        if taken := [name for name in _OWN_VARIABLES if name in chat.chat_template_kwargs]:
            raise InvalidRequest(f"{taken[0]} is a field of the request, not a variable", param="chat_template_kwargs")
        messages = [message.for_template() for message in chat.messages]
        tools = [tool.for_template() for tool in chat.tools if chat.tool_choice.type != "none"]
        messages, tools, own_variables = self._aliases.disguise([messages, tools, chat.chat_template_kwargs])
        variables = {**self.variables, **own_variables}
        variables["add_generation_prompt"] = chat.add_generation_prompt is not False and not chat.continue_final_message
        messages = self._adapter.adapt(messages, tools)  # after the disguise, since its tags may be special tokens
        try:
            if not chat.continue_final_message:
                return self._template.render(messages, tools or None, variables, limits.PROMPT_CHARS)
            if chat.add_generation_prompt:
                raise InvalidRequest("a continued message has no generation prompt", param="add_generation_prompt")
            return self._render_unfinished(messages, tools, variables)
        except InvalidRequest as error:  # a template may quote its input
            raise InvalidRequest(self._aliases.reveal(error.message), param=error.param, code=error.code) from None

    def encode_chat(self, rendered: str, add_special_tokens: bool, last: int | None = None) -> list[int]:
        aliases = self._aliases
        if not aliases.occur_in(rendered):
            return _encode(self._tokenizer, rendered, add_special_tokens, last, "messages")
        ids = _encode(aliases.tokenizer, "".join(aliases.swapped(rendered)), add_special_tokens, last, "messages")
        return [aliases.real_ids.get(i, i) for i in ids]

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
