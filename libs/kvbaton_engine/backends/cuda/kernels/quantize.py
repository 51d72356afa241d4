"""Turns activations into int8, for a product with integer weights. weights/integer.py defines the arithmetic."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from kvbaton_engine.backends.cuda.kernels import STRICT
from kvbaton_engine.weights.integer import RUN

_ROWS = tl.constexpr(16)  # for each program
_LEAST_PEAK = tl.constexpr(2.0**-100)
_ROUNDER = tl.constexpr(1.5 * 2**23)  # a float that this is added to keeps no fraction


class Activations(NamedTuple):
    """The rows that a matrix multiplies."""

    values: torch.Tensor  # [row, input]: bf16, or int8 that is padded with zeros to whole runs
    steps: torch.Tensor | None = None  # of int8: [row, block], what a value of 1 stands for
    sums: torch.Tensor | None = None  # of int8: [row, block], which zero points multiply


def quantize(
    x: torch.Tensor, block: int, order: torch.Tensor | None = None, experts: torch.Tensor | None = None
) -> Activations:
    """`x` is bf16, and `order` is the matrix's.

    With `experts`, `order` has a row for each expert, and the result has one for each of those picks, in its expert's
    order. Each row of `x` serves equally many picks. A pick of an expert that `order` lacks gives zeros.
    """
    rows, inputs = len(x if experts is None else experts), x.shape[1]
    blocks, padded = triton.cdiv(inputs, block), triton.cdiv(inputs, RUN) * RUN
    values = x.new_empty(rows, padded, dtype=torch.int8)
    steps, sums = (x.new_empty(rows, blocks, dtype=dtype) for dtype in (torch.float32, torch.int32))
    _quantize[triton.cdiv(rows, _ROWS.value), blocks](
        x,
        order,
        experts,
        values,
        steps,
        sums,
        rows,
        0 if order is None else len(order),
        rows // max(len(x), 1),
        INPUTS=inputs,
        PADDED=padded,
        BLOCK=block,
        DEPTH=triton.next_power_of_2(block),
        num_warps=4,
        **STRICT,
    )
    return Activations(values, steps, sums)


@triton.jit(do_not_specialize=["rows", "held", "picks_per_row"])
def _quantize(
    x: tl.tensor,
    order: tl.tensor,
    experts: tl.tensor,
    values: tl.tensor,
    steps: tl.tensor,
    sums: tl.tensor,
    rows: tl.tensor,
    held: tl.tensor,
    picks_per_row: tl.tensor,
    INPUTS: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * _ROWS + tl.arange(0, _ROWS)).to(tl.int64)[:, None]
    block, within = tl.program_id(1), tl.arange(0, DEPTH)[None, :]
    at, live = block * BLOCK + within, (row < rows) & (within < BLOCK)
    source, column, present = row, at, live & (at < INPUTS)
    if experts is not None:
        expert = tl.load(experts + row, row < rows, -1)
        source, present = row // picks_per_row, present & (expert >= 0) & (expert < held)
        column = tl.load(order + expert * INPUTS + at, present, 0)
    elif order is not None:
        column = tl.load(order + at, at < INPUTS, 0)
    wide = tl.load(x + source * INPUTS + column, present, 0.0).to(tl.float32)

    # A maximum would drop NaN. An infinite step carries it on to the outputs.
    magnitudes = tl.where(wide == wide, tl.abs(wide), float("inf"))
    peak = tl.maximum(tl.max(magnitudes, 1, keep_dims=True), _LEAST_PEAK)
    scaled = tl.where(peak < float("inf"), wide * tl.div_rn(127.0, peak), 0.0)
    narrow = (scaled + _ROUNDER - _ROUNDER).to(tl.int32)

    place = row * tl.num_programs(1) + block
    tl.store(values + row * PADDED + at, narrow.to(tl.int8), live & (at < PADDED))
    tl.store(steps + place, tl.div_rn(peak, 127.0), row < rows)
    tl.store(sums + place, tl.sum(narrow, 1, keep_dims=True), row < rows)
