"""Which prompts a head is trained on, and which it is measured with."""

import hashlib
from collections.abc import Sequence

from kvbaton.setup_error import SetupError
from kvbaton.text.prompt_file import Prompt

_MOST_HELD_OUT = 16


def hold_out(prompts: Sequence[Prompt]) -> tuple[list[Prompt], list[Prompt]]:
    """The training prompts and the held-out ones, each in a fixed pseudo-random order."""
    openings = sorted({prompt.messages for prompt in prompts}, key=digest)
    if len(openings) < 2:
        raise SetupError(f"training needs at least 2 different prompts, as some are held out, and has {len(openings)}")
    held_out = openings[: min(_MOST_HELD_OUT, max(1, len(openings) // 20))]
    training = sorted((prompt for prompt in prompts if prompt.messages not in held_out), key=digest)
    return training, [Prompt(messages) for messages in held_out]


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
