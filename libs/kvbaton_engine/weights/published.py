"""What the published integer formats share: groups of inputs with a scale and a zero point, packed into int32."""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from kvbaton.model.quantization import Scheme
from kvbaton.setup_error import SetupError
from kvbaton_engine.weights.checkpoint import Checkpoint, spanning
from kvbaton_engine.weights.integer import LARGEST_BLOCK, Integer, Quantized
from kvbaton_engine.weights.packed import INDICES, WORDS
from kvbaton_engine.weights.stored import FLOATS, StoredTensor, to_fp32

BYTES: dict[str, np.dtype[Any]] = {"I8": np.dtype(np.int8)}


class Module:
    """The tensors that hold one quantised matrix. They cover the whole stored one, which may be fused or stacked."""

    def __init__(self, checkpoint: Checkpoint, name: str) -> None:
        self._checkpoint, self.source = checkpoint, checkpoint.source(name)
        *self._stack, self.outputs, self.inputs = checkpoint.shapes[self.source.stored]
        self._prefix = f"{self.source.stored.rpartition('.')[0]}."

    def __contains__(self, kind: str) -> bool:
        return self._prefix + kind in self._checkpoint.tensors

    def __getitem__(self, kind: str) -> StoredTensor:
        if kind not in self:
            raise SetupError(f"{self.source.stored} in {self._checkpoint.folder} has no {self._prefix}{kind}")
        return self._checkpoint.tensors[self._prefix + kind]

    def fault(self, kind: str, problem: str) -> SetupError:
        return SetupError(f"{self._prefix}{kind} in {self[kind].path} {problem}")

    def expect(self, kind: str, shape: tuple[int, ...], dtypes: Mapping[str, np.dtype[Any]] = FLOATS) -> None:
        """Checks one tensor's shape and type. In a stack of experts, `shape` is that of one expert's part."""
        if (found := self[kind].shape) != (wanted := (*self._stack, *shape)):
            matrix = f"{self.outputs}x{self.inputs} matrix"
            raise self.fault(kind, f"has shape {found}, but config.json implies {wanted} for a {matrix}")
        self.expect_type(kind, dtypes)

    def expect_type(self, kind: str, dtypes: Mapping[str, np.dtype[Any]]) -> None:
        self[kind].check(self._prefix + kind, dtypes)

    def read(self, kind: str, rows: slice = slice(None)) -> NDArray[Any]:
        """Some rows of a tensor that passed `expect`, or of this expert's part of it. Floats come as fp32."""
        tensor = self[kind]
        count, *row = tensor.shape[len(self._stack) :]
        start, stop, _ = rows.indices(count)
        first, row_bytes = (self.source.expert or 0) * count, tensor.size // math.prod((*self._stack, count))
        data = tensor.read((first + start) * row_bytes, (first + stop) * row_bytes)
        values = to_fp32(data, tensor.dtype) if tensor.dtype in FLOATS else data.view((INDICES | BYTES)[tensor.dtype])
        return values.reshape(stop - start, *row)

    def groups(self, scheme: Scheme) -> int:
        return -(-self.inputs // scheme.group) if scheme.group else 1


@dataclass(frozen=True)
class Published(Integer):
    """A subclass says where one layout keeps things. A group's scale and zero point are repeated for each block."""

    layout: ClassVar[str]  # as config.json declares it
    group_index: ClassVar[str] = ""  # the tensor that names each input's group, if the layout can have one
    group: int = 0  # inputs that share a scale; 0 for all of them

    @classmethod
    @abstractmethod
    def check_tensors(cls, module: Module, scheme: Scheme) -> None:
        """Refuses a module whose headers do not fit the scheme."""

    @abstractmethod
    def unpack(self, module: Module, outputs: slice) -> Quantized:
        """Unpacks these outputs, with a scale and a zero point for each group.

        Inputs keep their order, and may be padded.
        """

    @classmethod
    def of(cls, checkpoint: Checkpoint, name: str) -> Self | None:
        if checkpoint.stored(name).dtype not in WORDS | BYTES or len(checkpoint.source(name).shape) != 2:
            return None
        # A GPU looks embeddings up only in floats, so integer ones are left for `Bf16` to refuse.
        if checkpoint.integers.layout != cls.layout or name.endswith("embed_tokens.weight"):
            return None
        module = Module(checkpoint, name)
        symmetric, bits, group = scheme = cls._first_that_fits(module, checkpoint.integers.schemes)
        group = group if module.groups(scheme) > 1 else 0
        return cls(math.gcd(group, LARGEST_BLOCK), bits, symmetric, order=cls._order(module, group), group=group)

    def check(self, checkpoint: Checkpoint, name: str, shape: tuple[int, ...]) -> None:
        checkpoint.check_shape(name, shape)

    def quantized(self, checkpoint: Checkpoint, name: str, outputs: range) -> Quantized:
        module = Module(checkpoint, name)
        inputs, (span, picked) = module.inputs, spanning(module.source.stored_rows(outputs))
        spanned = self.unpack(module, span)
        codes, scales, zeros = spanned.codes[picked], spanned.scales[picked], spanned.zeros[picked]
        if self.symmetric and (zeros != (middle := 1 << self.bits - 1)).any():
            raise SetupError(
                f"{module.source.stored} in {checkpoint.folder} has zero points other than {middle}, but config.json "
                f"declares it as symmetric {self.layout}"
            )
        groups = np.arange(0, inputs, self.block) // (self.group or inputs)
        codes = codes.take(self.order, axis=1) if self.order else codes[:, :inputs]
        return Quantized(codes, scales.take(groups, axis=1), zeros.take(groups, axis=1))

    @classmethod
    def _first_that_fits(cls, module: Module, schemes: Sequence[Scheme]) -> Scheme:
        faults = []
        for scheme in schemes:
            try:
                cls.check_tensors(module, scheme)
            except SetupError as fault:
                faults.append(f"{fault} (as {cls.layout} {scheme})")
            else:
                return scheme
        raise SetupError("; ".join(faults))

    @classmethod
    def _order(cls, module: Module, group: int) -> tuple[int, ...]:
        """The inputs, sorted by their groups. Empty if they already are."""
        if not cls.group_index or cls.group_index not in module:
            return ()
        module.expect(cls.group_index, (module.inputs,), INDICES)
        named, consecutive = module.read(cls.group_index), np.arange(module.inputs) // (group or module.inputs)
        if (named == consecutive).all() or (named == -1).all():  # the second is compressed-tensors' mark for unset
            return ()
        order = named.argsort(kind="stable")
        if (named[order] != consecutive).any():
            raise module.fault(cls.group_index, f"does not put {group or module.inputs} inputs in each group")
        return tuple(order.tolist())


def words_for(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def unpack_inputs(words: NDArray[np.int32], bits: int) -> NDArray[np.uint8]:
    """From [output, word] to [output, input]. A word's first input is in its lowest bits."""
    packed = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return packed
    pairs = packed.astype("<u2")
    pairs |= pairs << 4
    pairs &= 0x0F0F
    return pairs.view(np.uint8)


def unpack_outputs(
    words: NDArray[np.int32], bits: int, outputs: slice, places: Sequence[int] = range(8)
) -> NDArray[np.uint8]:
    """From [word, column] to some of [output, column]. A word's output n is at `places[n]`, from the lowest bits."""
    each = 32 // bits
    first, skipped = divmod(outputs.start, each)
    wanted = np.ascontiguousarray(words[first : words_for(outputs.stop, bits)])
    values = np.empty((len(wanted), each, words.shape[1]), np.uint8)
    for output in range(each):
        values[:, output] = wanted >> bits * places[output] & (1 << bits) - 1
    return values.reshape(-1, words.shape[1])[skipped : skipped + outputs.stop - outputs.start]
