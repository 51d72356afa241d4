"""An EAGLE-3 head as it is published, in the original (and AngelSlim) layout or that of `speculators`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kvbaton.model.architecture import Architecture
from kvbaton.model.files import read_json
from kvbaton.setup_error import SetupError
from kvbaton_engine.models.checkpoint import open_checkpoint
from kvbaton_engine.models.config import Config
from kvbaton_engine.models.decoder import EMBEDDING
from kvbaton_engine.models.head_files import (
    HeadCheckpoint,
    HeadFiles,
    naming_the_head,
    read_captured,
    read_token_ids,
    require_fit,
)
from kvbaton_engine.models.registry import load_architecture, read_architecture
from kvbaton_engine.weights.checkpoint import Checkpoint


@dataclass(frozen=True, eq=False)
class Head(HeadFiles):
    first_layer: str
    norm_before_residual: bool
    norm_before_fc: bool  # one norm over all the captured states
    fc_norm: bool  # a norm for each
    norm_output: bool  # the next draft step gets the state after the final norm

    @property
    def constants(self) -> str:
        """Everything other than the weights that determines the head's KV, for its fingerprint."""
        norms = (self.norm_before_residual, self.norm_before_fc, self.fc_norm)
        return f"{self.architecture.digest} {self.architecture.rope} {self.captured} {norms}"

    @staticmethod
    def load(
        folder: Path,
        target_folder: Path,
        layers_to_capture: Sequence[int] | None = None,
        max_seq_len: int | None = None,
    ) -> "Head":
        """`layers_to_capture` overrides the head's own. As in TensorRT-LLM, it names layers by their outputs."""
        target = load_architecture(target_folder)
        with naming_the_head(folder):
            return _read(folder, target_folder, target, layers_to_capture, max_seq_len)


def _read(
    folder: Path,
    target_folder: Path,
    target: Architecture,
    layers_to_capture: Sequence[int] | None,
    max_seq_len: int | None,
) -> Head:
    config = read_json(folder / "config.json")
    if (kind := config.get("speculators_model_type", "eagle3")) != "eagle3":
        raise SetupError(f"speculators_model_type is {kind}, not eagle3")
    checkpoint = HeadCheckpoint(folder)
    tensors = checkpoint.tensors
    first_layer = "midlayer" if "midlayer.hidden_norm.weight" in tensors else "layers.0"
    if f"{first_layer}.hidden_norm.weight" not in tensors:
        raise SetupError("it has no hidden_norm tensor, so it is not an EAGLE-3 head")

    layer = Config(config).section("transformer_layer_config") or config
    # Configs name their architecture in many ways, and the layer is always Llama's. Its tensors say what it adds.
    architecture = replace(
        read_architecture(
            {"vocab_size": target.vocab_size} | layer | {"architectures": ["LlamaForCausalLM"]}, max_seq_len
        ),
        qkv_bias=f"{first_layer}.self_attn.q_proj.bias" in tensors,
        output_bias=f"{first_layer}.self_attn.o_proj.bias" in tensors,
        qk_norm=f"{first_layer}.self_attn.q_norm.weight" in tensors,
    )
    borrows = "embed_tokens.weight" not in tensors
    reads = "target_hidden_size" if config.get("target_hidden_size") else "hidden_size"
    require_fit(reads, config.get("target_hidden_size") or architecture.hidden_size, target.hidden_size)
    if borrows:
        require_fit("hidden_size", architecture.hidden_size, target.hidden_size)
        checkpoint.borrow(open_checkpoint(target_folder, target), f"{EMBEDDING}.weight")
    require_fit("vocab_size", architecture.vocab_size, target.vocab_size)
    draft_vocab_size = config.get("draft_vocab_size") or target.vocab_size
    return Head(
        checkpoint=checkpoint,
        architecture=architecture,
        first_layer=first_layer,
        embedding=EMBEDDING if borrows else "embed_tokens",
        captured=_captured(config, checkpoint, target, layers_to_capture),
        captured_width=target.hidden_size,
        token_ids=read_token_ids(checkpoint, "lm_head", draft_vocab_size, target.vocab_size),
        norm_before_residual=bool(config.get("norm_before_residual")),
        norm_before_fc=bool(config.get("norm_before_fc")),
        fc_norm=bool(config.get("fc_norm")),
        norm_output=bool(config.get("norm_output")),
    )


def _captured(
    config: dict[str, Any], checkpoint: Checkpoint, target: Architecture, layers_to_capture: Sequence[int] | None
) -> tuple[int, ...]:
    key = "eagle_aux_hidden_state_layer_ids"
    # Each source, with the shift from its numbering to ours. Those with a shift of 1 number a state by the layer that
    # outputs it.
    sources = [
        ("eagle3_layers_to_capture", layers_to_capture, 1),
        (key, config.get(key), 0),
        (f"eagle_config.{key}", Config(config).section("eagle_config").get(key), 1),
        ("the default of eagle3_layers_to_capture", [1, target.layers // 2 - 1, target.layers - 4], 1),
    ]
    source, named, shift = next(entry for entry in sources if entry[1] is not None)
    # Servers join the states in the order in which the target makes them, however they are listed.
    return tuple(sorted(read_captured(checkpoint, target, source, named, shift)))
