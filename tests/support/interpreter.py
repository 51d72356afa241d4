"""Brings Triton's interpreter in line with the hardware, where the two differ.

It truncates when it narrows a float, mangles FP8's subnormals and NaN, and multiplies bf16 matrices as if their bits
were integers. Here conversions round to nearest even, and FP8 saturates. A product is a chain of instructions, as on
the tensor cores: each sums 16 inputs (32 in FP8) in fp64, and rounds once. So the order inside one instruction is not
modelled; the order in which a kernel chains its instructions and sums is.
"""

from dataclasses import replace

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

_TYPES = {tl.float32: torch.float32, tl.bfloat16: torch.bfloat16, tl.float8e4nv: torch.float8_e4m3fn}
_BITS = {4: torch.uint32, 2: torch.uint16, 1: torch.uint8}


def _convert(data, source, target, rounding_mode=None):
    values = torch.from_numpy(np.array(data)).view(_TYPES[source]).float()
    converted = (values.clamp(-448, 448) if target == tl.float8e4nv else values).to(_TYPES[target])
    return converted.view(_BITS[converted.element_size()]).numpy()


def _dot(builder, a, b, total, *precision):
    if a.dtype == b.dtype == tl.int8:
        return interpreter.TensorHandle(a.data.astype(np.int32) @ b.data.astype(np.int32) + total.data, tl.int32)
    assert a.dtype == b.dtype
    step, result = {tl.bfloat16: 16, tl.float8e4nv: 32}[a.dtype], total.data
    left, right = (_convert(x.data, x.dtype, tl.float32).view(np.float32).astype(np.float64) for x in (a, b))
    for part in left.reshape(len(left), -1, step).swapaxes(0, 1) @ right.reshape(-1, step, right.shape[1]):
        result = (result + part).astype(np.float32)
    return interpreter.TensorHandle(result, tl.float32)


def _splat(builder, shaped, scalar):
    """Keeps the scalar's own type: a comparison's result is labelled with that of its operands."""
    return interpreter.TensorHandle(np.full(shaped.shape, scalar.data.flat[0]), scalar.dtype.scalar)


def _quietly(call):
    def quiet(*arguments, **keywords):
        with np.errstate(all="ignore"):  # a GPU gives NaN and infinity without a word
            return call(*arguments, **keywords)

    return quiet


def _once(patch_language):
    """It patches all of `tl` anew for each launch and each inner call, which is most of its time."""
    done = set()

    def patch(function):
        if function.__module__ not in done:
            done.add(function.__module__)
            patch_language(function)
            tl.tensor.__index__ = lambda scalar: scalar.handle.data.item()  # Triton 3.6's fails under a recent NumPy
        return interpreter._LangPatchScope()

    return patch


def _remembered(init, key):
    """A constructor that works out an object's attributes only once for each `key` of its arguments."""
    made = {}

    def construct(self, *arguments):
        if (name := key(*arguments)) not in made:
            init(self, *arguments)
            made[name] = vars(self).copy()
        vars(self).update(made[name])

    return construct


def _with_own_handle(init):
    def construct(self, handle, type):
        init(self, handle, type)
        self.handle = handle

    return construct


interpreter._convert_float = _convert
interpreter.InterpreterBuilder.create_dot = _dot
interpreter.InterpreterBuilder.create_splat = _splat
interpreter.InterpreterBuilder.get_bf16 = lambda self, value: self.create_fp_trunc(self.get_fp32(value), tl.bfloat16)
interpreter.GridExecutor.__call__ = _quietly(interpreter.GridExecutor.__call__)

# These change only its speed. It works out a check for overflow at each integer op, but makes it only when debugging.
interpreter._patch_lang = _once(interpreter._patch_lang)
interpreter.interpreter_builder.options = replace(interpreter.interpreter_builder.options, sanitize_overflow=False)
tl.block_type.__init__ = _remembered(tl.block_type.__init__, lambda element, shape: (element.name, *shape))
tl.tensor.__init__ = _with_own_handle(_remembered(tl.tensor.__init__, lambda handle, type: type.name))
