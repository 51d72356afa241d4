"""Rotary frequencies. They are worked out in decimal arithmetic, as a float power may differ between platforms."""

import math
from decimal import ROUND_HALF_EVEN, Context, Decimal
from functools import cache

from kvbaton.model.architecture import Llama3Scaling, Rope


@cache  # a backend may ask in every pass
def frequencies(rope: Rope, head_dim: int) -> list[float]:
    """Turns per position, for each of a head's pairs of dimensions."""
    context = Context(prec=30, rounding=ROUND_HALF_EVEN)
    powers = (context.power(Decimal(rope.theta), context.divide(-i, head_dim)) for i in range(0, head_dim, 2))
    plain = [float(power) / math.tau for power in powers]
    return [_scaled(frequency, rope.scaling) for frequency in plain] if rope.scaling else plain


def _scaled(frequency: float, scaling: Llama3Scaling) -> float:
    turns = frequency * scaling.original_max_positions
    if turns >= scaling.high_freq_factor:
        return frequency
    if turns <= scaling.low_freq_factor:
        return frequency / scaling.factor
    kept = (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)
    return kept * frequency + (1 - kept) * frequency / scaling.factor
