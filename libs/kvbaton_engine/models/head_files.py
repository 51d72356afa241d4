"""What all heads have in common. A head is a drafter that reads the target's hidden states.

Captured states are numbered as inputs: state N goes into layer N, so the one past the last layer is its output.
"""

import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from kvbaton.model.architecture import Architecture
from kvbaton.setup_error import SetupError
from kvbaton_engine.weights.checkpoint import Checkpoint
from kvbaton_engine.weights.stamps import Stamp
from kvbaton_engine.weights.stored import StoredTensor

# The logit of a token that the head lacks. It is finite because the sampler treats a row that is not finite as an
# error.
ABSENT = -1e30
_OFFSETS = {"I64": "<i8", "I32": "<i4"}

Result = TypeVar("Result")


@dataclass(frozen=True, eq=False)
class HeadFiles:
    checkpoint: Checkpoint  # with what it borrows from the target
    architecture: Architecture  # its `vocab_size` is the target's
    embedding: str
    captured: tuple[int, ...]  # in the order in which `fc` takes them
    captured_width: int  # of each state
    token_ids: NDArray[np.int64]  # the target's id for each of the head's logits

    def bind(self, function: Callable[[Any, Self], Result]) -> Callable[[Any], Result]:
        """One of its functions, as a model function that takes only the ops."""
        return lambda ops: function(ops, self)


@contextmanager
def naming_the_head(folder: Path) -> Iterator[None]:
    """Prefixes any SetupError with the head's folder."""
    try:
        yield
    except SetupError as error:
        error.args = (f"speculative_model {folder}: {error}",)
        raise


def require_fit(name: str, ours: object, targets: int) -> None:
    if ours != targets:
        raise SetupError(f"{name} is {ours}, but the target's is {targets}")


def read_captured(
    checkpoint: Checkpoint, target: Architecture, key: str, named: object, shift: int, least: int = 0
) -> tuple[int, ...]:
    """The states that `key` names, in its order. Its numbers start at `least`, and adding `shift` makes them ours."""
    valid = range(least, target.layers + 1 - shift)
    layers = named if isinstance(named, list | tuple) else ()
    if not layers or not all(type(n) is int and n in valid for n in layers) or len(set(layers)) < len(layers):
        raise SetupError(f"{key} is {named}, but must list different layers of the target, from {least} to {valid[-1]}")
    if (fc := checkpoint.tensors.get("fc.weight")) and fc.shape and fc.shape[-1] != len(layers) * target.hidden_size:
        raise SetupError(
            f"fc.weight takes {fc.shape[-1]} inputs, but {key} gives {len(layers)} states of {target.hidden_size}"
        )
    return tuple(layer + shift for layer in layers)


def read_token_ids(
    checkpoint: Checkpoint, lm_head: str, draft_vocab_size: object, vocab_size: int
) -> NDArray[np.int64]:
    """The target's id for each output of the matrix `lm_head`."""
    matrix, offsets = checkpoint.sources.get(f"{lm_head}.weight"), checkpoint.tensors.get("d2t")
    if matrix is None or not matrix.shape:
        raise SetupError(f"it has no tensor {lm_head}.weight")
    if (size := matrix.shape[0]) != draft_vocab_size:
        raise SetupError(f"draft_vocab_size is {draft_vocab_size}, but {lm_head}.weight has {size} rows")
    if offsets is None and size == vocab_size:
        return np.arange(size)
    if offsets is None or offsets.shape != (size,) or offsets.dtype not in _OFFSETS:
        raise SetupError(f"draft_vocab_size {size} needs a tensor d2t of that many integers")
    ids: NDArray[np.int64] = np.arange(size) + offsets.read().view(_OFFSETS[offsets.dtype])
    if ids.min() < 0 or ids.max() >= vocab_size or len(np.unique(ids)) < size:
        raise SetupError(f"d2t must map each draft token to a different one of the target's {vocab_size}")
    return ids


class HeadCheckpoint(Checkpoint):
    """Also reads `pytorch_model.bin`, which is all that the original authors' heads have."""

    def __init__(self, folder: Path) -> None:
        pickled = folder / "pytorch_model.bin"
        if any(folder.glob("model*.safetensors")) or not pickled.is_file():
            super().__init__(folder)
        else:
            self.folder, self.tensors = folder, _unpickle(pickled)

    def borrow(self, target: Checkpoint, name: str) -> None:
        """Takes in one of the target's matrices, with all the tensors that hold it if it is quantised."""
        if name not in target:
            return
        own, theirs = (each.rpartition(".")[0] for each in (name, target.source(name).stored))
        for stored, tensor in target.tensors.items():
            module, _, kind = stored.rpartition(".")
            if module == theirs and kind != "bias":
                self.tensors[f"{own}.{kind}"] = tensor
        if target.stored(name).dtype.startswith("I"):
            self.integers = target.integers


@dataclass(frozen=True)
class _MappedTensor(StoredTensor):
    data: NDArray[np.uint8] = field(compare=False, kw_only=True)

    def _bytes(self, start: int, stop: int) -> NDArray[np.uint8]:
        with self.file.open():
            return self.data[start:stop].copy()


def _unpickle(path: Path) -> dict[str, StoredTensor]:
    import torch  # takes seconds, and nothing else on a CPU worker needs it

    stamp = Stamp.of(path)
    try:
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        flat = {name: tensor.detach().reshape(-1).view(torch.uint8).numpy() for name, tensor in state.items()}
    except (OSError, RuntimeError, AttributeError, pickle.UnpicklingError):
        raise SetupError(f"{path.name} is damaged, or holds more than tensors by name") from None
    names = {torch.bfloat16: "BF16", torch.half: "F16", torch.float: "F32", torch.long: "I64", torch.int: "I32"}
    return {
        name: _MappedTensor(stamp, names.get(t.dtype, str(t.dtype)), tuple(t.shape), 0, t.nbytes, data=flat[name])
        for name, t in state.items()
    }
