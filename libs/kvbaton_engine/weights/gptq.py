"""GPTQ's layouts: 4 or 8 bits, with eight or four values in each int32.

    qweight [input / values, output]    qzeros [group, output / values]    scales [group, output]    g_idx [input]

With `desc_act`, a group's inputs are scattered, and `g_idx` names each one's group.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kvbaton.model.quantization import Scheme
from kvbaton_engine.weights.integer import Quantized
from kvbaton_engine.weights.packed import WORDS
from kvbaton_engine.weights.published import Module, Published, unpack_inputs, unpack_outputs, words_for

_ONES = {4: 0x11111111, 8: 0x01010101}


@dataclass(frozen=True)
class GptqV2(Published):
    layout = "gptq_v2"
    group_index = "g_idx"

    @classmethod
    def check_tensors(cls, module: Module, scheme: Scheme) -> None:
        groups = module.groups(scheme)
        module.expect("qweight", (words_for(module.inputs, scheme.bits), module.outputs), WORDS)
        module.expect("qzeros", (groups, words_for(module.outputs, scheme.bits)), WORDS)
        module.expect("scales", (groups, module.outputs))

    def unpack(self, module: Module, outputs: slice) -> Quantized:
        codes = unpack_inputs(module.read("qweight").T[outputs], self.bits)
        zeros = unpack_outputs(self._packed_zeros(module).T, self.bits, outputs)
        return Quantized(codes, module.read("scales").T[outputs], zeros)

    def _packed_zeros(self, module: Module) -> NDArray[np.int32]:
        return module.read("qzeros")


@dataclass(frozen=True)
class Gptq(GptqV2):
    """The original, and still the usual one. It stores each zero point less 1."""

    layout = "gptq"

    def _packed_zeros(self, module: Module) -> NDArray[np.int32]:
        # GPTQModel subtracts from whole words, so a zero point of 0 borrows from the next. The carry pays that back.
        return super()._packed_zeros(module) + np.int32(_ONES[self.bits])
