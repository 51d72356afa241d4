"""Text and conversations into token ids. This can take seconds, so it runs off the event loop."""

import json
import re
import secrets
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

from tokenizers import AddedToken, Tokenizer

from kvbaton.chat_template import ChatTemplate
from kvbaton.errors import InvalidRequest
from kvbaton.vocabulary import Vocabulary
from kvbaton_router import limits
from kvbaton_router.request import Conversation

_OWN_VARIABLES = ("messages", "tools", "add_generation_prompt")


class Prompter:
    """Only a chat template may write special tokens: in a message, "<|im_end|>" is ten characters of text.

    Each special token has an alias that no client can guess, and `_swap` exchanges the two. The template's input is
    swapped, and so is its output. That leaves clients' spellings as they were and the template's as aliases, for a
    tokenizer that reads only the aliases as special.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        template: ChatTemplate,
        variables: Mapping[str, Any],
        one_call_a_turn: bool = False,
    ) -> None:
        self.variables = variables  # the config's, which a request's own override
        self._tokenizer = vocabulary.tokenizer
        self._template = template
        self._one_call_a_turn = one_call_a_turn
        self._nonce = secrets.token_hex(12)
        added = self._tokenizer.get_added_tokens_decoder()
        self._aliased = {f"{self._nonce}{i}x": added[i] for i in vocabulary.special_ids}
        self._swaps = {alias: token.content for alias, token in self._aliased.items()}
        self._swaps |= {spelling: alias for alias, spelling in self._swaps.items()}
        self._swappable = re.compile("|".join(map(re.escape, sorted(self._swaps, key=len, reverse=True))) or "(?!)")

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        """A raw prompt, in which a special token's spelling is that token."""
        return _encode(self._tokenizer, text, add_special_tokens, "prompt")

    def render(self, chat: Conversation) -> str:
        """The conversation as `encode_chat` takes it."""
        if taken := [name for name in _OWN_VARIABLES if name in chat.chat_template_kwargs]:
            raise InvalidRequest(f"{taken[0]} is a field of the request, not a variable", param="chat_template_kwargs")
        messages = self._swap([message.for_template() for message in chat.messages])
        tools = self._swap([tool.for_template() for tool in chat.tools if chat.tool_choice.type != "none"])
        variables = {**self.variables, **self._swap(chat.chat_template_kwargs)}
        variables["add_generation_prompt"] = chat.add_generation_prompt is not False and not chat.continue_final_message
        if not self._template.shows_tools:
            messages = _spell_out_tools(messages, tools)
        elif self._one_call_a_turn:
            messages = list(_split_parallel_calls(messages))
        try:
            if not chat.continue_final_message:
                return self._template.render(messages, tools or None, variables)
            if chat.add_generation_prompt:
                raise InvalidRequest("a continued message has no generation prompt", param="add_generation_prompt")
            return self._render_unfinished(messages, tools, variables)
        except InvalidRequest as error:  # a template may quote its input
            raise InvalidRequest(self._unalias(error.message), param=error.param) from None

    def encode_chat(self, rendered: str, add_special_tokens: bool) -> list[int]:
        if self._nonce not in rendered:
            return _encode(self._tokenizer, rendered, add_special_tokens, "messages")
        tokenizer, real_ids = self._alias_tokenizer
        return [real_ids.get(i, i) for i in _encode(tokenizer, self._swap(rendered), add_special_tokens, "messages")]

    def _render_unfinished(self, messages: list[Any], tools: list[Any], variables: dict[str, Any]) -> str:
        # The space after the mark shows whether the template trims a message's end.
        mark = secrets.token_hex(12)
        messages[-1]["content"] += f"{mark} "
        text, found, rest = self._template.render(messages, tools or None, variables).rpartition(mark)
        if not found:
            raise InvalidRequest("the chat template leaves out the final message", param="continue_final_message")
        return text if rest.startswith(" ") else text.rstrip()

    def _swap(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._swappable.sub(lambda match: self._swaps[match[0]], value)
        if isinstance(value, list):
            return [self._swap(item) for item in value]
        if isinstance(value, dict):
            return {self._swap(key): self._swap(item) for key, item in value.items()}
        return value

    def _unalias(self, text: str) -> str:
        return re.sub(rf"{self._nonce}\d*x?", lambda match: self._swaps.get(match[0], ""), text)

    @cached_property
    def _alias_tokenizer(self) -> tuple[Tokenizer, dict[int, int]]:
        """Made on first need, as most servers never see such a message. The dict maps its aliases' ids to the real."""
        tokenizer = Tokenizer.from_str(self._tokenizer.to_str())
        tokenizer.encode_special_tokens = True  # as text
        tokenizer.add_tokens(
            [
                AddedToken(alias, lstrip=token.lstrip, rstrip=token.rstrip, normalized=token.normalized)
                for alias, token in self._aliased.items()
            ]
        )
        ids: dict[Any, Any] = {
            tokenizer.token_to_id(alias): tokenizer.token_to_id(token.content) for alias, token in self._aliased.items()
        }
        return tokenizer, ids


def _encode(tokenizer: Tokenizer, text: str, add_special_tokens: bool, param: str) -> list[int]:
    if len(text) > limits.PROMPT_CHARS:
        raise InvalidRequest(f"the prompt has {len(text)} characters, of {limits.PROMPT_CHARS} allowed", param=param)
    # Unlike `encode`, the batch call releases the GIL.
    ids: list[int] = tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
    return ids


def _spell_out_tools(messages: list[dict[str, Any]], tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Writes tools, calls and results into the messages, in the Hermes format, for a template that would drop them."""
    for message in messages:
        calls = [f"<tool_call>\n{_json(call['function'])}\n</tool_call>" for call in message.pop("tool_calls", [])]
        message["content"] = "\n".join(filter(None, [message["content"], *calls]))
        if message["role"] == "tool":
            message.update(role="user", content=f"<tool_response>\n{message['content']}\n</tool_response>")
    if not tools:
        return messages
    listed = "\n".join(_json(tool["function"]) for tool in tools)
    guide = (
        f"These functions are available:\n<tools>\n{listed}\n</tools>\n"
        'To call one, write:\n<tool_call>\n{"name": <its name>, "arguments": <a JSON object>}\n</tool_call>'
    )
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": guide}, *messages]
    messages[0]["content"] += f"\n\n{guide}"
    return messages


def _split_parallel_calls(messages: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Llama 3's templates refuse a turn with several calls. Each becomes a turn of its own, before its result."""
    later: list[dict[str, Any]] = []
    for message in messages:
        if message["role"] != "tool":
            yield from later
            calls = message.get("tool_calls", [])
            later = [message | {"tool_calls": [call]} for call in calls] if len(calls) > 1 else []
            if later:
                continue
        elif later:
            ids = [turn["tool_calls"][0]["id"] for turn in later]
            yield later.pop(ids.index(message["tool_call_id"]) if message.get("tool_call_id") in ids else 0)
        yield message
    yield from later


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
