"""The unit in which workers measure prefills and routers predict them: the work of a prompt's first token.

A later token costs more, since it attends to all before it. At the model's `doubling_position` it costs two units.
"""

import math

from kvbaton.model.architecture import Architecture, StateGroup


def doubling_position(architecture: Architecture) -> int:
    """The position at which a token's attention takes as long as its matrix multiplications.

    A token takes two operations for each weight, and two for each element of a key or a value that a head reads.
    Attention runs at about half the speed of the matrices. For Llama, the result is about three times the hidden size.

    Only the layers that attend to every token count, if there are any: the work of the others soon stops growing.
    """
    arch, moe = architecture, architecture.moe
    layers = [layer for group in arch.cache_groups for layer in group.layers]
    mlp_sizes = (
        moe.top_k * moe.intermediate_size if moe and n in moe.layers else arch.intermediate_size for n in layers
    )
    weights = sum(arch.hidden_size * (4 * arch.hidden_size + 3 * size) for size in mlp_sizes)
    attending = [group for group in arch.cache_groups if not isinstance(group, StateGroup)]
    growing = [group for group in attending if not group.window] or attending
    read = sum(len(group.layers) * arch.heads * 2 * group.head_dim for group in growing)
    return max(1, weights // (2 * read)) if read else arch.max_positions


def prefill_work(start: int, end: int, doubling: int) -> float:
    """The work of prefilling the tokens from `start` to `end`."""
    return (end - start) * (1 + (start + end) / (2 * doubling))


def tokens_within(work: float, start: int, doubling: int) -> float:
    """How many tokens from `start` on take that much work."""
    return math.sqrt((doubling + start) ** 2 + 2 * doubling * work) - (doubling + start)
