"""compressed-tensors' integers, which are signed: packed into int32 (W4A16, W8A16), or one to a byte (W8A8).

    weight_packed [output, input / values] or weight [output, input]    weight_scale [output, group]
    weight_zero_point [output / values, group] or [output, group]       weight_g_idx [input]

Packing adds 2^(bits - 1) to each value, which gives our codes. One scale and zero point may serve a whole tensor.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvbaton.model.quantization import Scheme
from kvbaton_engine.weights.integer import Quantized
from kvbaton_engine.weights.packed import WORDS
from kvbaton_engine.weights.published import BYTES, Module, Published, unpack_inputs, unpack_outputs, words_for
from kvbaton_engine.weights.stored import FLOATS

_SCALE, _ZERO_POINT = "weight_scale", "weight_zero_point"


@dataclass(frozen=True)
class CompressedTensors(Published):
    layout = "compressed-tensors"
    group_index = "weight_g_idx"

    @classmethod
    def check_tensors(cls, module: Module, scheme: Scheme) -> None:
        outputs, groups = module.outputs, module.groups(scheme)
        if "weight_packed" in module:
            module.expect("weight_packed", (outputs, words_for(module.inputs, scheme.bits)), WORDS)
        else:
            module.expect("weight", (outputs, module.inputs), BYTES)
        _expect_by_group(module, _SCALE, groups, FLOATS)
        if scheme.symmetric:
            return
        if module[_ZERO_POINT].dtype in WORDS:
            module.expect(_ZERO_POINT, (words_for(outputs, scheme.bits), groups), WORDS)
        else:
            _expect_by_group(module, _ZERO_POINT, groups, BYTES)

    def unpack(self, module: Module, outputs: slice) -> Quantized:
        if "weight_packed" in module:
            codes = unpack_inputs(module.read("weight_packed", outputs), self.bits)
        else:
            codes = self._unsigned(module, "weight", module.read("weight", outputs))
        if _is_single(module, _SCALE):
            scales = np.full((len(codes), 1), module[_SCALE].fp32().item(), np.float32)
        else:
            scales = module.read(_SCALE, outputs)
        return Quantized(codes, scales, np.broadcast_to(self._zeros(module, outputs), scales.shape))

    def _zeros(self, module: Module, outputs: slice) -> NDArray[np.uint8]:
        if self.symmetric:
            return np.array(1 << self.bits - 1, np.uint8)
        if module[_ZERO_POINT].dtype in WORDS:
            return unpack_outputs(module.read(_ZERO_POINT), self.bits, outputs)
        if _is_single(module, _ZERO_POINT):
            return self._unsigned(module, _ZERO_POINT, module[_ZERO_POINT].read().view(np.int8))
        return self._unsigned(module, _ZERO_POINT, module.read(_ZERO_POINT, outputs))

    def _unsigned(self, module: Module, kind: str, values: NDArray[np.int8]) -> NDArray[np.uint8]:
        codes = values.view(np.uint8) + np.uint8(1 << self.bits - 1)
        if int(codes.max(initial=0)) >> self.bits:
            raise module.fault(kind, f"has values beyond the {self.bits} bits that config.json declares")
        return codes


def _expect_by_group(module: Module, kind: str, groups: int, dtypes: Mapping[str, np.dtype[Any]]) -> None:
    if groups == 1 and _is_single(module, kind):
        module.expect_type(kind, dtypes)
    else:
        module.expect(kind, (module.outputs, groups), dtypes)


def _is_single(module: Module, kind: str) -> bool:
    return math.prod(module[kind].shape) == 1
