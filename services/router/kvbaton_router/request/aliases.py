"""Only a chat template may write special tokens: in a message, "<|im_end|>" is ten characters of text.

Each special token has an alias that no client can guess. Spellings and aliases are swapped in the template's input, and
again in its output. That leaves clients' spellings as they were and the template's as aliases, for a tokenizer that
reads only the aliases as special.

Text from users and tools gets the same treatment for tags that are tokens but not special ones, such as Qwen's
`</tool_response>`. A tag that is no token at all cannot be told from text, so there its first character is escaped.
"""

import re
import secrets
from collections.abc import Callable, Iterator
from typing import Any

from tokenizers import AddedToken, Tokenizer

from kvbaton.errors import InvalidRequest
from kvbaton.text.markup.grammars import TAG
from kvbaton.text.vocabulary import Vocabulary
from kvbaton_router.request import limits

_SEARCH_CHARS = 4096  # a search holds the GIL, and may try every special token at every character
_BARRED = re.compile(r"<[|\uff5c]\S+[|\uff5c]>")  # a template may build a tag such as <|user|> from a role's name
# The tags of turns, thoughts and results. Others, such as `<tools>`, are too common in real text to be escaped.
_STRUCTURAL = re.compile(r"</?(?:think|tool_response)>|<\|\w+\|>|\[/?[A-Z_]{4,}\]|<</?SYS>>")
_ESCAPES = {"<": "&lt;", "[": "&#91;"}


class Aliases:
    def __init__(self, vocabulary: Vocabulary, markup: str = "") -> None:
        """`markup` is text in which all the model's tags occur, such as its template's source."""
        self._nonce = secrets.token_hex(12)
        original = vocabulary.tokenizer
        added = dict(sorted(original.get_added_tokens_decoder().items()))
        aliased = {
            f"{self._nonce}{i}x": token
            for i, token in added.items()
            if token.special
            or _BARRED.fullmatch(token.content)
            or _STRUCTURAL.fullmatch(token.content)  # the model may know it, although its template never writes it
            or (TAG.fullmatch(token.content) and token.content in markup)
        }
        aliases = {token.content: alias for alias, token in aliased.items()}
        escapes = {tag: _ESCAPES[tag[0]] + tag[1:] for tag in _STRUCTURAL.findall(markup)}
        self._spellings = {alias: spelling for spelling, alias in aliases.items()}
        self._in_output = _Swaps(aliases | self._spellings)
        self._in_trusted = _Swaps({token.content: alias for alias, token in aliased.items() if token.special})
        self._in_untrusted = _Swaps(escapes | aliases)

        self.tokenizer = Tokenizer(original.model)  # shared, not copied
        for stage in ("normalizer", "pre_tokenizer", "post_processor"):
            setattr(self.tokenizer, stage, getattr(original, stage))
        self.tokenizer.add_tokens(
            [AddedToken(token.content, special=True) if token.content in aliases else token for token in added.values()]
        )
        self.tokenizer.encode_special_tokens = True  # as text
        self.tokenizer.add_tokens(
            [
                AddedToken(alias, lstrip=token.lstrip, rstrip=token.rstrip, normalized=token.normalized)
                for alias, token in aliased.items()
            ]
        )
        self.real_ids: dict[Any, Any] = {  # for the aliases' ids
            self.tokenizer.token_to_id(alias): original.token_to_id(token.content) for alias, token in aliased.items()
        }

    def disguise(self, document: Any, trusted: Callable[[Any], bool] = lambda value: False) -> Any:
        """A copy of a template's input, with every string swapped. `trusted` values keep tags that are not special."""
        room = limits.PROMPT_CHARS

        def copy(value: Any, swaps: _Swaps) -> Any:
            nonlocal room
            if trusted(value):
                swaps = self._in_trusted
            if isinstance(value, list):
                return [copy(item, swaps) for item in value]
            if isinstance(value, dict):
                return {copy(key, swaps): copy(item, swaps) for key, item in value.items()}
            if not isinstance(value, str):
                return value
            pieces = []
            for piece in swaps.applied(value):
                room -= len(repr(piece)) - len("''")  # with escapes, as a template may write it
                if room < 0:
                    message = f"the messages and tools have more than the {limits.PROMPT_CHARS} characters allowed"
                    raise InvalidRequest(message, param="messages", code="context_length_exceeded")
                pieces.append(piece)
            return "".join(pieces)

        return copy(document, self._in_untrusted)

    def swapped(self, text: str) -> Iterator[str]:
        """Pieces that join up to the text, with spellings for its aliases and aliases for its spellings."""
        return self._in_output.applied(text)

    def occur_in(self, text: str) -> bool:
        return self._nonce in text

    def reveal(self, text: str) -> str:
        """Replaces aliases with their spellings, for text that a client will read. A truncated alias is dropped."""
        return re.sub(rf"{self._nonce}\d*x?", lambda match: self._spellings.get(match[0], ""), text)


class _Swaps:
    def __init__(self, replacements: dict[str, str]) -> None:
        self._replacements = replacements
        self._longest = max(map(len, replacements), default=0)
        self._pattern = re.compile("|".join(map(re.escape, sorted(replacements, key=len, reverse=True))) or "(?!)")

    def applied(self, text: str) -> Iterator[str]:
        at = 0
        while at < len(text):
            end = at + _SEARCH_CHARS
            if (match := self._pattern.search(text, at, end + self._longest)) and match.start() < end:
                yield text[at : match.start()] + self._replacements[match[0]]
                at = match.end()
            else:
                yield text[at:end]
                at = end
