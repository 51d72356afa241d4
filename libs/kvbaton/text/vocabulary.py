"""A model's tokens, as the router and the workers both need them."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from kvbaton.model.files import read_config, read_json
from kvbaton.text import byte_level
from kvbaton.text.tokenizer import SPACE, is_byte_level, load_tokenizer, named_tokens


@dataclass(frozen=True, eq=False)
class Vocabulary:
    tokenizer: Tokenizer
    # The bytes of each token id, for every row of the model's embedding. Rows that are only padding have none.
    # A token may hold part of a character, so text is made from bytes and not from each token's own decoding.
    token_bytes: tuple[bytes, ...]
    special_ids: frozenset[int]
    eos_ids: tuple[int, ...]
    digest: str

    def __len__(self) -> int:
        return len(self.token_bytes)

    @staticmethod
    def load(folder: Path) -> "Vocabulary":
        tokenizer, config = load_tokenizer(folder), read_config(folder)
        added = tokenizer.get_added_tokens_decoder()
        spell = byte_level.to_bytes if is_byte_level(tokenizer) else _sentencepiece_bytes

        def bytes_of(i: int) -> bytes:
            if i not in added:
                return spell(tokenizer.id_to_token(i) or "")
            # An added token is matched as plain text, so in a byte-level vocabulary its "é" is no stand-in for a byte.
            return added[i].content.encode() if spell is byte_level.to_bytes else spell(added[i].content)

        token_bytes = tuple(map(bytes_of, range(config.get("vocab_size") or tokenizer.get_vocab_size())))
        eos_ids = _eos_ids(folder, config, tokenizer)
        return Vocabulary(
            tokenizer=tokenizer,
            token_bytes=token_bytes,
            special_ids=frozenset(i for i, token in added.items() if token.special),
            eos_ids=eos_ids,
            digest=hashlib.sha256(f"{tokenizer.to_str()}{eos_ids}".encode()).hexdigest()[:16],
        )


def _eos_ids(folder: Path, config: dict[str, Any], tokenizer: Tokenizer) -> tuple[int, ...]:
    """Models name their end tokens in three files, and often name different ones in each."""
    ids: list[int | None] = []
    for settings in (read_json(folder / "generation_config.json"), config):
        named = settings.get("eos_token_id")
        ids += named if isinstance(named, list) else [named]
    if token := named_tokens(folder).get("eos_token"):
        ids.append(tokenizer.token_to_id(token))
    return tuple(dict.fromkeys(i for i in ids if i is not None))


def _sentencepiece_bytes(piece: str) -> bytes:
    if fallback := re.fullmatch(r"<0x([0-9A-F]{2})>", piece):
        return bytes.fromhex(fallback[1])
    return piece.replace(SPACE, " ").encode()
