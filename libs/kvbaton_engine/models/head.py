"""An EAGLE-3 head as it is published, in the original (and AngelSlim) layout or that of `speculators`.

Captured states are numbered as inputs: state N goes into layer N, so the one past the last layer is its output.
"""

import pickle
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvbaton.model.architecture import Architecture
from kvbaton.model.files import read_json
from kvbaton.setup_error import SetupError
from kvbaton_engine.models.checkpoint import open_checkpoint
from kvbaton_engine.models.decoder import EMBEDDING
from kvbaton_engine.models.registry import load_architecture, read_architecture
from kvbaton_engine.weights.checkpoint import Checkpoint, StoredTensor
from kvbaton_engine.weights.stamps import Stamp

# The logit of a token that the head lacks. It is finite because the sampler takes any other row for a fault.
ABSENT = -1e30
_OFFSETS = {"I64": "<i8", "I32": "<i4"}


@dataclass(frozen=True, eq=False)
class Head:
    checkpoint: Checkpoint  # with what it borrows from the target
    architecture: Architecture  # its `vocab_size` is the target's
    first_layer: str
    embedding: str
    captured: tuple[int, ...]
    captured_width: int  # of each state
    token_ids: NDArray[np.int64]  # the target's id for each of the head's logits
    norm_before_residual: bool
    norm_before_fc: bool  # one norm over all the captured states
    fc_norm: bool  # a norm for each
    norm_output: bool  # the next draft step gets the state after the final norm

    @property
    def constants(self) -> str:
        """With the weights, all that decides its KV."""
        norms = (self.norm_before_residual, self.norm_before_fc, self.fc_norm)
        return f"{self.architecture.digest} {self.architecture.rope} {self.captured} {norms}"

    @staticmethod
    def load(folder: Path, target_folder: Path, layers_to_capture: Sequence[int] | None = None) -> "Head":
        """`layers_to_capture` overrides the head's own. As in TensorRT-LLM, it names layers by their outputs."""
        target = load_architecture(target_folder)
        try:
            return _read(folder, target_folder, target, layers_to_capture)
        except SetupError as error:
            error.args = (f"speculative_model {folder}: {error}",)
            raise


def _read(folder: Path, target_folder: Path, target: Architecture, layers_to_capture: Sequence[int] | None) -> Head:
    config = read_json(folder / "config.json")
    if (kind := config.get("speculators_model_type", "eagle3")) != "eagle3":
        raise SetupError(f"speculators_model_type is {kind}, not eagle3")
    checkpoint = _HeadCheckpoint(folder)
    tensors = checkpoint.tensors
    first_layer = "midlayer" if "midlayer.hidden_norm.weight" in tensors else "layers.0"
    if f"{first_layer}.hidden_norm.weight" not in tensors:
        raise SetupError("it has no hidden_norm tensor, so it is not an EAGLE-3 head")

    layer = _section(config, "transformer_layer_config") or config
    # Configs name their architecture in many ways, and the layer is always Llama's. Its tensors say what it adds.
    architecture = replace(
        read_architecture({"vocab_size": target.vocab_size} | layer | {"architectures": ["LlamaForCausalLM"]}),
        qkv_bias=f"{first_layer}.self_attn.q_proj.bias" in tensors,
        output_bias=f"{first_layer}.self_attn.o_proj.bias" in tensors,
        qk_norm=f"{first_layer}.self_attn.q_norm.weight" in tensors,
    )
    borrows = "embed_tokens.weight" not in tensors
    reads = "target_hidden_size" if config.get("target_hidden_size") else "hidden_size"
    for name, ours, theirs in [
        (reads, config.get("target_hidden_size") or architecture.hidden_size, target.hidden_size),
        ("hidden_size", architecture.hidden_size, target.hidden_size if borrows else architecture.hidden_size),
        ("vocab_size", architecture.vocab_size, target.vocab_size),
    ]:
        if ours != theirs:
            raise SetupError(f"{name} is {ours}, but the target's is {theirs}")
    if borrows:
        checkpoint.borrow(open_checkpoint(target_folder, target), f"{EMBEDDING}.weight")

    source, captured = _captured(config, target, layers_to_capture)
    if (fc := tensors.get("fc.weight")) and fc.shape[-1] != len(captured) * target.hidden_size:
        raise SetupError(
            f"fc.weight takes {fc.shape[-1]} inputs, but {source} gives {len(captured)} states of {target.hidden_size}"
        )
    return Head(
        checkpoint=checkpoint,
        architecture=architecture,
        first_layer=first_layer,
        embedding=EMBEDDING if borrows else "embed_tokens",
        captured=captured,
        captured_width=target.hidden_size,
        token_ids=_token_ids(checkpoint, config.get("draft_vocab_size") or target.vocab_size, target.vocab_size),
        norm_before_residual=bool(config.get("norm_before_residual")),
        norm_before_fc=bool(config.get("norm_before_fc")),
        fc_norm=bool(config.get("fc_norm")),
        norm_output=bool(config.get("norm_output")),
    )


def _section(config: dict[str, Any], key: str) -> dict[str, Any]:
    section = config.get(key) or {}
    if not isinstance(section, dict):
        raise SetupError(f"{key} must be an object, not {section!r}")
    return section


def _captured(
    config: dict[str, Any], target: Architecture, layers_to_capture: Sequence[int] | None
) -> tuple[str, tuple[int, ...]]:
    """The field that decides which states the head reads, and those states."""
    key = "eagle_aux_hidden_state_layer_ids"
    # Each source with what turns its numbers into ours: two of them name a layer's output.
    sources = [
        ("eagle3_layers_to_capture", layers_to_capture, 1),
        (key, config.get(key), 0),
        (f"eagle_config.{key}", _section(config, "eagle_config").get(key), 1),
        ("the default of eagle3_layers_to_capture", [1, target.layers // 2 - 1, target.layers - 4], 1),
    ]
    source, named, shift = next(entry for entry in sources if entry[1] is not None)
    valid = range(target.layers + 1 - shift)
    listed = isinstance(named, list | tuple) and all(type(layer) is int and layer in valid for layer in named)
    if not (named and listed and len(set(named)) == len(named)):
        raise SetupError(f"{source} is {named}, but must list different layers of the target, from 0 to {valid[-1]}")
    # Servers join the states in the order in which the target makes them, however they are listed.
    return source, tuple(sorted(layer + shift for layer in named))


def _token_ids(checkpoint: Checkpoint, draft_vocab_size: object, vocab_size: int) -> NDArray[np.int64]:
    lm_head, offsets = checkpoint.tensors.get("lm_head.weight"), checkpoint.tensors.get("d2t")
    if lm_head is None:
        raise SetupError("it has no tensor lm_head.weight")
    if (size := lm_head.shape[0]) != draft_vocab_size:
        raise SetupError(f"draft_vocab_size is {draft_vocab_size}, but lm_head.weight has {size} rows")
    if offsets is None and size == vocab_size:
        return np.arange(size)
    if offsets is None or offsets.shape != (size,) or offsets.dtype not in _OFFSETS:
        raise SetupError(f"draft_vocab_size {size} needs a tensor d2t of that many integers")
    ids: NDArray[np.int64] = np.arange(size) + offsets.read().view(_OFFSETS[offsets.dtype])
    if ids.min() < 0 or ids.max() >= vocab_size or len(np.unique(ids)) < size:
        raise SetupError(f"d2t must map each draft token to a different one of the target's {vocab_size}")
    return ids


class _HeadCheckpoint(Checkpoint):
    """Also reads `pytorch_model.bin`, which is all that the original authors' heads have."""

    def __init__(self, folder: Path) -> None:
        pickled = folder / "pytorch_model.bin"
        if any(folder.glob("model*.safetensors")) or not pickled.is_file():
            super().__init__(folder)
        else:
            self.folder, self.tensors = folder, _unpickle(pickled)

    def borrow(self, target: Checkpoint, name: str) -> None:
        if name in target:
            self.tensors[name] = target.stored(name)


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
