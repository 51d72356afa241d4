"""Narrows activations to int8 or FP8, for weights of that kind. Each block of each token's row has its own scale.

weights/integer.py defines the arithmetic for int8. For FP8, the block's largest becomes 448 instead of 127.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from kvbaton_engine.backends.cuda.kernels import STRICT
from kvbaton_engine.backends.cuda.kernels.matrix import Matrix
from kvbaton_engine.weights import fp8
from kvbaton_engine.weights.integer import RUN

_ROWS = tl.constexpr(16)  # for each program
_FP8_LARGEST = tl.constexpr(fp8.LARGEST)
_LEAST_PEAK = tl.constexpr(2.0**-100)
_ROUNDER = tl.constexpr(1.5 * 2**23)  # a float that this is added to keeps no fraction


class Activations(NamedTuple):
    """The rows that a matrix multiplies."""

    values: torch.Tensor  # [row, input]: bf16, or FP8 or int8 that is padded with zeros to whole runs
    steps: torch.Tensor | None = None  # unless it is bf16: [row, block], what a value of 1 stands for
    sums: torch.Tensor | None = None  # of int8: [row, block], which zero points multiply


def quantize(x: torch.Tensor, matrix: Matrix, experts: torch.Tensor | None = None) -> Activations:
    """The rows of `x`, which is bf16, as that matrix takes them.

    With `experts`, the matrix has an `order` for each expert, and the result has a row for each of those picks, in its
    expert's order. Each row of `x` serves equally many picks. A pick of an expert that is not held gives zeros.
    """
    block, order = matrix.product.block, matrix.order
    if not block:
        return Activations(x)
    rows, inputs = len(x if experts is None else experts), x.shape[1]
    blocks, padded = triton.cdiv(inputs, block), triton.cdiv(inputs, RUN) * RUN
    values = x.new_empty(rows, padded, dtype=torch.float8_e4m3fn if matrix.format == "fp8" else torch.int8)
    steps = x.new_empty(rows, blocks, dtype=torch.float32)
    sums = None if matrix.zeros is None else x.new_empty(rows, blocks, dtype=torch.int32)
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
    IS_FP8: tl.constexpr = values.dtype.element_ty == tl.float8e4nv
    LARGEST: tl.constexpr = _FP8_LARGEST if IS_FP8 else 127.0
    scaled = tl.where(peak < float("inf"), wide * tl.div_rn(LARGEST, peak), 0.0)
    narrow = scaled if IS_FP8 else (scaled + _ROUNDER - _ROUNDER).to(tl.int32)

    place = row * tl.num_programs(1) + block
    tl.store(values + row * PADDED + at, narrow.to(values.dtype.element_ty), live & (at < PADDED))
    tl.store(steps + place, tl.div_rn(peak, LARGEST), row < rows)
    if sums is not None:
        tl.store(sums + place, tl.sum(narrow, 1, keep_dims=True), row < rows)
