"""The unit in which workers measure prefills and routers predict them: the work of a prompt's first token.

A later token costs more, since it attends to all before it. At the model's `doubling_position` it costs two.
"""

import math

from kvbaton.model.architecture import Architecture


def doubling_position(architecture: Architecture) -> int:
    """With a width of d, a token takes about 24 d² operations in a layer's matrices, and 4 d for each token that it
    attends to. Attention runs at about half the speed of the matrices."""
    return 3 * architecture.hidden_size


def prefill_work(start: int, end: int, doubling: int) -> float:
    """Of the tokens from `start` to `end`."""
    return (end - start) * (1 + (start + end) / (2 * doubling))


def tokens_within(work: float, start: int, doubling: int) -> float:
    """How many tokens from `start` on take that much work."""
    return math.sqrt((doubling + start) ** 2 + 2 * doubling * work) - (doubling + start)
