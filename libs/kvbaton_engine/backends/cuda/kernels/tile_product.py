"""One tile of a matrix product, in each format of the weights. Dense, per-head and expert products all use these."""

import math

import triton
import triton.language as tl

_GELU_SLOPE = tl.constexpr(2 * math.sqrt(2 / math.pi))


@triton.jit
def multiply_tile(
    x: tl.tensor,
    steps: tl.tensor,
    sums: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    row: tl.tensor,
    live_row: tl.tensor,
    first_output: tl.tensor,
    split: tl.tensor,
    X_STRIDE: tl.constexpr,
    PRODUCT: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """[row, output] in fp32. A parallel tile sums only the segment `split`, and any other sums them all."""
    output = (first_output + tl.arange(0, TILE.outputs)).to(tl.int64)
    weight += output[:, None] * (PRODUCT.inputs // 2 if PRODUCT.bits == 4 else PRODUCT.inputs)
    x += row[None, :] * X_STRIDE
    if TILE.parallel or PRODUCT.splits == 1:
        total = _segment(x, steps, sums, weight, scales, zeros, row, live_row, output, split, PRODUCT, TILE)
    else:
        total = tl.full((TILE.outputs, TILE.rows), 0, tl.float32)
        for each in range(PRODUCT.splits):
            total += _segment(x, steps, sums, weight, scales, zeros, row, live_row, output, each, PRODUCT, TILE)
    return tl.trans(total)


@triton.jit
def store_tile(
    result: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    row: tl.tensor,
    live_row: tl.tensor,
    first_output: tl.tensor,
    OUT_STRIDE: tl.constexpr,
    PRODUCT: tl.constexpr,
) -> None:
    """Finishes what `multiply_tile` gave, and writes it to those rows of `out`."""
    ROWS: tl.constexpr = result.shape[0]
    OUTPUTS: tl.constexpr = result.shape[1]
    output = first_output + tl.arange(0, OUTPUTS)[None, :]
    if bias is not None:
        result += tl.load(bias + output, output < PRODUCT.outputs, 0.0).to(tl.float32)
    ACTIVATION: tl.constexpr = PRODUCT.activation
    if ACTIVATION is not None:
        gate, up = tl.split(tl.reshape(result, (ROWS, OUTPUTS // 2, 2)))
        pair = first_output // 2 + tl.arange(0, OUTPUTS // 2)[None, :]
        live = live_row[:, None] & (pair < PRODUCT.outputs // 2)
        tl.store(out + row[:, None] * OUT_STRIDE + pair, gated(gate, up, ACTIVATION).to(tl.bfloat16), live)
    else:
        at, live = row[:, None] * OUT_STRIDE + output, live_row[:, None] & (output < PRODUCT.outputs)
        if residual is not None:
            result += tl.load(residual + at, live, 0.0).to(tl.float32)
        tl.store(out + at, result.to(out.dtype.element_ty), live)


@triton.jit
def gated(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Each activation has a sigmoid in it, since (1 + tanh(u)) / 2 is sigmoid(2u)."""
    if ACTIVATION == "sigmoid":
        result = up / (1 + tl.exp(-gate))
    elif ACTIVATION == "silu":
        result = gate / (1 + tl.exp(-gate)) * up
    elif ACTIVATION == "gelu_tanh":
        result = gate / (1 + tl.exp(-(gate + 0.044715 * gate * gate * gate) * _GELU_SLOPE)) * up
    else:  # a `ClampedSwiglu`. A minimum or a maximum would drop NaN.
        gate = tl.where(gate > ACTIVATION.limit, ACTIVATION.limit, gate)
        up = tl.where(up > ACTIVATION.limit, ACTIVATION.limit, tl.where(up < -ACTIVATION.limit, -ACTIVATION.limit, up))
        result = gate / (1 + tl.exp(-ACTIVATION.alpha * gate)) * (up + 1)
    return result


@triton.jit
def _segment(
    x: tl.tensor,
    steps: tl.tensor,
    sums: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    row: tl.tensor,
    live_row: tl.tensor,
    output: tl.tensor,
    split: tl.tensor,
    PRODUCT: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """[output, row]. `x` points to the start of each row, and `weight` to that of each output."""
    STEP: tl.constexpr = PRODUCT.block if PRODUCT.block else TILE.depth
    DEPTH: tl.constexpr = 128 if STEP > 64 else STEP  # a power of two
    BLOCKS: tl.constexpr = (PRODUCT.inputs + STEP - 1) // STEP
    live = output < PRODUCT.outputs
    begin = split * (PRODUCT.segment // STEP)
    total = tl.full((TILE.outputs, TILE.rows), 0, tl.float32)
    for block in range(begin, tl.minimum(begin + PRODUCT.segment // STEP, BLOCKS)):
        at, inside = _run(block, STEP, DEPTH, PRODUCT.inputs)
        right = tl.load(x + at[:, None], inside[:, None] & live_row[None, :], 0.0)
        if PRODUCT.bits == 4:
            at, inside = _run(block, STEP // 2, DEPTH // 2, PRODUCT.inputs // 2)
        left = tl.load(weight + at[None, :], live[:, None] & inside[None, :], 0.0)

        if PRODUCT.format == "bf16":
            total = tl.dot(left, right, total)
        elif PRODUCT.format == "mxfp4":
            total = tl.dot(_widen_mxfp4(left, scales, output, live, block, PRODUCT), right, total)
        elif PRODUCT.format == "fp8":
            part = tl.dot(left, right)  # Hopper sums FP8 in less than fp32, so each block starts from zero
            if PRODUCT.scale_blocks > 1:
                part *= tl.load(scales + block * PRODUCT.outputs + output, live, 0.0)[:, None]
            step = tl.load(steps + row * BLOCKS + block, live_row, 0.0)
            total = tl.fma(part, tl.broadcast_to(step[None, :], total.shape), total)
        else:
            exact = tl.dot(_centred_codes(left, PRODUCT.bits), right, out_dtype=tl.int32)
            if zeros is not None:  # a code less its zero point may not fit int8, so the two are multiplied apart
                zero = tl.load(zeros + block * PRODUCT.outputs + output, live, 0).to(tl.int32)
                row_sum = tl.load(sums + row * BLOCKS + block, live_row, 0)
                exact -= (zero - (1 << (PRODUCT.bits - 1)))[:, None] * row_sum[None, :]
            step = tl.load(steps + row * BLOCKS + block, live_row, 0.0)
            scale = tl.load(scales + block * PRODUCT.outputs + output, live, 0.0).to(tl.float32)
            total += exact.to(tl.float32) * (step[None, :] * scale[:, None])
    if PRODUCT.format == "fp8" and PRODUCT.scale_blocks == 1:
        total *= tl.load(scales + output, live, 0.0)[:, None]
    return total


@triton.jit
def _run(block: tl.tensor, STEP: tl.constexpr, DEPTH: tl.constexpr, WIDTH: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The columns of one step, and whether each exists. Most shapes need no mask, and then the compiler drops it."""
    within = tl.arange(0, DEPTH)
    at = block * STEP + within
    WHOLE: tl.constexpr = STEP == DEPTH and WIDTH % STEP == 0
    inside = tl.full((DEPTH,), 1, tl.int1) if WHOLE else (within < STEP) & (at < WIDTH)
    return at, inside


@triton.jit
def _centred_codes(codes: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Each code less the middle one, as int8."""
    OUTPUTS: tl.constexpr = codes.shape[0]
    BYTES: tl.constexpr = codes.shape[1]
    if BITS == 4:
        fours = tl.reshape(codes, (OUTPUTS, BYTES // 4, 4))
        codes = tl.reshape(tl.permute(tl.join(fours & 15, fours >> 4), (0, 1, 3, 2)), (OUTPUTS, 2 * BYTES))
    return (codes - (1 << (BITS - 1))).to(tl.int8)


@triton.jit
def _widen_mxfp4(
    packed: tl.tensor, scales: tl.tensor, output: tl.tensor, live: tl.tensor, step: tl.tensor, PRODUCT: tl.constexpr
) -> tl.tensor:
    """To bf16, which holds a code's value times its scale exactly."""
    OUTPUTS: tl.constexpr = packed.shape[0]
    BLOCKS: tl.constexpr = packed.shape[1] // 16
    block = step * BLOCKS + tl.arange(0, BLOCKS)[None, :]
    present = live[:, None] & (block < PRODUCT.scale_blocks)
    exponent = tl.load(scales + block * PRODUCT.outputs + output[:, None], present, 0).to(tl.int32)
    codes = tl.reshape(tl.join(packed & 15, packed >> 4), (OUTPUTS, BLOCKS, 32)).to(tl.uint16)
    # With its sign, exponent and mantissa in their places in an fp16, a code reads as 2^-14 of its value.
    small = (((codes & 7) << 9) | ((codes & 8) << 12)).to(tl.float16, bitcast=True).to(tl.float32)
    scale = (exponent << 23).to(tl.float32, bitcast=True) * 2.0**14
    return tl.reshape((small * scale[:, :, None]).to(tl.bfloat16), (OUTPUTS, 32 * BLOCKS))
