"""Only a chat template may write special tokens: in a message, "<|im_end|>" is ten characters of text.

Each special token has an alias that no client can guess. Spellings and aliases are swapped in the template's input, and
again in its output. That leaves clients' spellings as they were and the template's as aliases, for a tokenizer that
reads only the aliases as special.
"""

import re
import secrets
from collections.abc import Iterator
from typing import Any

from tokenizers import AddedToken, Tokenizer

from kvbaton.errors import InvalidRequest
from kvbaton.text.vocabulary import Vocabulary
from kvbaton_router.request import limits

_SEARCH_CHARS = 4096  # a search holds the GIL, and may try every special token at every character


class Aliases:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._nonce = secrets.token_hex(12)
        original = vocabulary.tokenizer
        added = dict(sorted(original.get_added_tokens_decoder().items()))
        aliased = {f"{self._nonce}{i}x": added[i] for i in vocabulary.special_ids}
        self._swaps = {alias: token.content for alias, token in aliased.items()}
        self._swaps |= {spelling: alias for alias, spelling in self._swaps.items()}
        self._longest = max(map(len, self._swaps), default=0)
        self._swappable = re.compile("|".join(map(re.escape, sorted(self._swaps, key=len, reverse=True))) or "(?!)")

        self.tokenizer = Tokenizer(original.model)  # shared, not copied
        for stage in ("normalizer", "pre_tokenizer", "post_processor"):
            setattr(self.tokenizer, stage, getattr(original, stage))
        self.tokenizer.add_tokens(list(added.values()))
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

    def disguise(self, document: Any) -> Any:
        """A copy of a template's input, with every string swapped."""
        room = limits.PROMPT_CHARS

        def copy(value: Any) -> Any:
            nonlocal room
            if isinstance(value, list):
                return [copy(item) for item in value]
            if isinstance(value, dict):
                return {copy(key): copy(item) for key, item in value.items()}
            if not isinstance(value, str):
                return value
            pieces = []
            for piece in self.swapped(value):
                room -= len(repr(piece)) - len("''")  # with escapes, as a template may write it
                if room < 0:
                    message = f"the messages and tools have more than the {limits.PROMPT_CHARS} characters allowed"
                    raise InvalidRequest(message, param="messages", code="context_length_exceeded")
                pieces.append(piece)
            return "".join(pieces)

        return copy(document)

    def swapped(self, text: str) -> Iterator[str]:
        """Pieces that join up to the text, with spellings for its aliases and aliases for its spellings."""
        at = 0
        while at < len(text):
            end = at + _SEARCH_CHARS
            if (match := self._swappable.search(text, at, end + self._longest)) and match.start() < end:
                yield text[at : match.start()] + self._swaps[match[0]]
                at = match.end()
            else:
                yield text[at:end]
                at = end

    def occur_in(self, text: str) -> bool:
        return self._nonce in text

    def reveal(self, text: str) -> str:
        """For a client to read. The text may have been cut inside an alias."""
        return re.sub(rf"{self._nonce}\d*x?", lambda match: self._swaps.get(match[0], ""), text)
