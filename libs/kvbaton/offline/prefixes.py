"""An order of requests in which those that begin alike are neighbours, so that a shared prefix is still cached."""

import json
import zlib
from collections.abc import Mapping
from typing import Any

# The fields that make up a prompt, in the order in which they usually appear in it.
_PROMPT_FIELDS = ("cache_salt", "tools", "instructions", "messages", "input", "prompt", "tokens")
_PIECE_BYTES = 64  # about half of a KV block's text


def prefix_key(request: Mapping[str, Any]) -> bytes:
    """A sort key that puts prompts with a common prefix together: a checksum for each piece of the prompt."""
    text = json.dumps([request.get(field) for field in _PROMPT_FIELDS], default=str).encode()
    pieces = (text[start : start + _PIECE_BYTES] for start in range(0, len(text), _PIECE_BYTES))
    return b"".join(zlib.crc32(piece).to_bytes(4) for piece in pieces)
