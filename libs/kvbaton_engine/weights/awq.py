"""AWQ's `gemm` layout: 4 bits, with eight outputs in each int32.

    qweight [input, output / 8]    qzeros [group, output / 8]    scales [group, output]

The scales by which AWQ protects the inputs that matter are already folded into the norms and the matrices before.
"""

from dataclasses import dataclass

from kvbaton.model.quantization import Scheme
from kvbaton_engine.weights.integer import Quantized
from kvbaton_engine.weights.packed import WORDS
from kvbaton_engine.weights.published import Module, Published, unpack_outputs, words_for

_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)  # the even outputs fill a word's lower half, and the odd ones its upper half


@dataclass(frozen=True)
class Awq(Published):
    layout = "awq"

    @classmethod
    def check_tensors(cls, module: Module, scheme: Scheme) -> None:
        groups, words = module.groups(scheme), words_for(module.outputs, scheme.bits)
        module.expect("qweight", (module.inputs, words), WORDS)
        module.expect("qzeros", (groups, words), WORDS)
        module.expect("scales", (groups, module.outputs))

    def unpack(self, module: Module, outputs: slice) -> Quantized:
        codes = unpack_outputs(module.read("qweight").T, self.bits, outputs, _PLACES)
        zeros = unpack_outputs(module.read("qzeros").T, self.bits, outputs, _PLACES)
        return Quantized(codes, module.read("scales").T[outputs], zeros)
