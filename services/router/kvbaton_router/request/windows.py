"""Tokenises a long text a window at a time.

A tokenizer takes over 150 bytes of memory for each byte that it is given at once. Near a cut, tokens can differ from
those of the whole text. So windows overlap, and two are joined in the middle of a stretch on which they agree.
"""

from collections.abc import Iterator

from tokenizers import Tokenizer

from kvbaton.errors import InvalidRequest

WINDOW_CHARS = 1 << 16
OVERLAP_CHARS = 1 << 11
# A run such as "aaaa..." is cut into tokens from its start, so an overlap that begins inside it may be out of step.
_SHIFTS = 256


def encode_in_windows(tokenizer: Tokenizer, text: str, add_special_tokens: bool, param: str) -> Iterator[list[int]]:
    """Lists of token ids that join up to those of the whole text. `param` is the field that it came from."""
    if len(text) <= WINDOW_CHARS:
        yield _encode(tokenizer, text, add_special_tokens)
        return
    before, after = _wrapping(tokenizer) if add_special_tokens else ([], [])
    yield before
    end, done = _window_end(text, 0), 0  # `done` of the window's tokens have been yielded
    window = _encode(tokenizer, text[:end])
    while end < len(text):
        next_end = _window_end(text, end)
        for start in range(end - OVERLAP_CHARS, end - OVERLAP_CHARS + _SHIFTS):
            # The overlap alone is cut where this window is, and where the next one is. Each cut may disturb a quarter.
            overlap = _encode(tokenizer, text[start:end])
            size, sure = len(overlap), 3 * len(overlap) // 4
            if window[len(window) - sure :] == overlap[size - sure :]:
                break
        else:
            raise _no_seam(end, param)
        following = _encode(tokenizer, text[start:next_end])
        if following[:sure] != overlap[:sure]:
            raise _no_seam(end, param)
        yield window[done : len(window) - size + size // 2]
        window, end, done = following, next_end, size // 2
    yield window[done:] + after


def _encode(tokenizer: Tokenizer, text: str, add_special_tokens: bool = False) -> list[int]:
    # Unlike `encode`, the batch call releases the GIL.
    ids: list[int] = tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
    return ids


def _window_end(text: str, start: int) -> int:
    """Where a window ends: outside whitespace if possible, since a run's first tokens can depend on its length."""
    if start + WINDOW_CHARS >= len(text):
        return len(text)
    length = len(text[start : start + WINDOW_CHARS].rstrip())
    return start + (length if length > 2 * OVERLAP_CHARS else WINDOW_CHARS)


def _wrapping(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """The special tokens that the tokenizer puts before a text, and after it."""
    sample = tokenizer.encode("a")
    own = [i for i, sequence in enumerate(sample.sequence_ids) if sequence is not None]
    return sample.ids[: own[0]], sample.ids[own[-1] + 1 :]


def _no_seam(at: int, param: str) -> InvalidRequest:
    message = f"the text is too long to tokenise at once, and cannot be cut near character {at}: send token ids"
    return InvalidRequest(message, param=param)
