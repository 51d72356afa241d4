"""A DFlash or DSpark head as it is published, in the layout of DeepSpec, z-lab, SpecForge or `speculators`."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from kvbaton.model.architecture import Architecture
from kvbaton.model.files import read_json
from kvbaton.model.hub import MASK_EMBEDDING_FILE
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

MARKOV_IN, MARKOV_OUT, CONFIDENCE = "markov_head.markov_w1", "markov_head.markov_w2", "confidence_head.proj"
_MOST_BLOCK_SIZE = 64

# Each layout's marker, and what it assumes where its config is silent.
_SPECULATORS: dict[str, dict[str, object]] = {
    "dflash": {"block_size": 8, "sample_from_anchor": False},
    "dspark": {
        "block_size": 8,
        "sample_from_anchor": True,
        "markov_rank": 256,
        "enable_confidence_head": True,
        "confidence_head_with_markov": True,
    },
}
_ARCHITECTURES: dict[str, dict[str, object]] = {
    "Qwen3DSparkModel": {"sample_from_anchor": True},  # DeepSpec, for its DFlash heads too
    "DFlashDraftModel": {"block_size": 16, "sample_from_anchor": False},  # z-lab
    "DSparkDraftModel": {"sample_from_anchor": True},  # SpecForge, which nests its keys as z-lab does
}
# Other trainers' names for two keys: those of TensorRT-LLM's, vLLM's and JetSpec's heads.
_SYNONYMS = {"shift_label": "sample_from_anchor", "causal": "is_causal", "causal_head": "is_causal"}
# Tensors that no function need read by name: vocabulary maps, FP8 scales, training's leftovers and DSpark's two heads,
# which may be switched off.
_MAY_GO_UNREAD = re.compile(
    r"d2t|t2d|.*inv_freq|verifier_.*|(markov|confidence)_head\..*"
    r"|.*(_scale|_scale_inv|_zero_point|\.weight_shape|\.scales|\.qzeros|g_idx)"  # a quantised matrix's other tensors
)


@dataclass(frozen=True, eq=False)
class BlockHead(HeadFiles):
    """A block is the newest token, the anchor, at position p, and then `block_size - 1` mask tokens."""

    lm_head: str
    block_size: int
    mask_token_id: int
    sample_from_anchor: bool  # row k predicts position p + k + 1; otherwise p + k, and row 0 predicts nothing
    causal_layers: frozenset[int]  # in the others, each row of a block sees the whole block
    embedding_scale: float
    markov_rank: int  # 0 without a Markov head
    confidence: bool
    confidence_with_markov: bool  # the confidence head also reads the Markov embedding of the token before

    @property
    def drafts(self) -> int:
        """The most drafts that one block gives."""
        return self.block_size - (not self.sample_from_anchor)

    @property
    def constants(self) -> str:
        """Everything other than the weights that determines the head's context KV, for its fingerprint."""
        return f"block {self.architecture.digest} {self.architecture.rope} {self.captured}"

    def refuse_unread(self, read: Collection[str]) -> None:
        """Refuses a head with tensors that are not `read`.

        It would be an unsupported variant, and would draft badly.
        """
        unread = [name for name in self.checkpoint.sources if name not in read and not _MAY_GO_UNREAD.fullmatch(name)]
        if unread:
            more = f" and {len(unread) - 1} more" if unread[1:] else ""
            raise SetupError(f"it has tensors that its config.json or kvbaton has no use for: {min(unread)}{more}")

    @staticmethod
    def load(folder: Path, target_folder: Path, max_seq_len: int | None = None, **overrides: object) -> "BlockHead":
        """`overrides` are TensorRT-LLM's keys, such as `target_layer_ids`. One that is None leaves the head's own."""
        target = load_architecture(target_folder)
        with naming_the_head(folder):
            return _read(folder, target_folder, target, max_seq_len, _without_nulls(overrides))


def _read(
    folder: Path, target_folder: Path, target: Architecture, max_seq_len: int | None, overrides: Mapping[str, object]
) -> BlockHead:
    config, layer = _flattened(Config(read_json(folder / "config.json")))
    own_rank = config.count("markov_rank", 0, least=0)
    config = config.updated(overrides)
    checkpoint = HeadCheckpoint(folder)
    _refuse_variants(config, folder)

    architecture = _architecture(layer, config, target, max_seq_len)
    require_fit("hidden_size", architecture.hidden_size, target.hidden_size)
    require_fit("target_hidden_size", config.get("target_hidden_size", target.hidden_size), target.hidden_size)
    require_fit("vocab_size", architecture.vocab_size, target.vocab_size)
    require_fit("num_target_layers", config.get("num_target_layers", target.layers), target.layers)
    embedding = _own_or_borrowed(checkpoint, "embed_tokens", EMBEDDING, target_folder, target)
    targets_lm_head = EMBEDDING if target.tied_embeddings else "lm_head"
    lm_head = _own_or_borrowed(checkpoint, "lm_head", targets_lm_head, target_folder, target)

    sample_from_anchor = config.flag("sample_from_anchor")
    block_size = config.count("block_size", least=1 if sample_from_anchor else 2, most=_MOST_BLOCK_SIZE)
    if architecture.sliding and (window := architecture.sliding.window or 0) < block_size:
        raise SetupError(f"sliding_window ({window}) is less than block_size ({block_size})")
    rank = config.count("markov_rank", 0, least=0)
    if rank not in (0, own_rank):
        raise SetupError(f"markov_rank is {rank}, but the head's is {own_rank}")
    if config.get("markov_rank") is None and f"{MARKOV_IN}.weight" in checkpoint.tensors:
        raise SetupError(f"it has {MARKOV_IN}.weight, but its config.json gives no markov_rank")
    confidence = config.flag("enable_confidence_head", f"{CONFIDENCE}.weight" in checkpoint.tensors)
    with_markov = confidence and config.flag("confidence_head_with_markov")
    if with_markov and not own_rank:
        raise SetupError("confidence_head_with_markov needs a markov_rank above 0")
    if with_markov and not rank:  # the user has left the Markov head out, and this one cannot do without it
        confidence = with_markov = False
    draft_vocab_size = config.get("draft_vocab_size", target.vocab_size)
    return BlockHead(
        checkpoint=checkpoint,
        architecture=architecture,
        embedding=embedding,
        captured=_captured(config, checkpoint, architecture, target),
        captured_width=target.hidden_size,
        token_ids=read_token_ids(checkpoint, lm_head, draft_vocab_size, target.vocab_size),
        lm_head=lm_head,
        block_size=block_size,
        mask_token_id=config.count("mask_token_id", least=0, most=target.vocab_size - 1),
        sample_from_anchor=sample_from_anchor,
        causal_layers=_causal_layers(config, layer, architecture),
        embedding_scale=config.number("input_embedding_scale", 1),
        markov_rank=rank,
        confidence=confidence,
        confidence_with_markov=with_markov,
    )


def _flattened(config: Config) -> tuple[Config, Config]:
    """The head's keys at one level with its layout's defaults, and the config of its layers."""
    given = _given(config)
    if (kind := config.get("speculators_model_type")) is not None:
        if (defaults := _SPECULATORS.get(str(kind))) is None:
            raise SetupError(f"speculators_model_type is {kind}, not {' or '.join(_SPECULATORS)}")
        layer = Config(config.section("transformer_layer_config"))
    else:
        name = next(iter(config.sequence("architectures")), None)
        if (defaults := _ARCHITECTURES.get(str(name))) is None:
            raise SetupError(f"architecture {name} is not supported; kvbaton runs {', '.join(_ARCHITECTURES)}")
        if given.get("markov_rank"):  # it is a DSpark head, even under z-lab's name
            defaults = defaults | {"sample_from_anchor": True}
        layer = config
    return Config(defaults | given), layer


def _given(config: Config) -> dict[str, object]:
    """The keys that the config sets, gathered from its nested sections and with synonyms resolved."""
    given: dict[str, object] = {}
    for level in (config.values, config.section("dflash_config"), config.section("dspark_config")):
        given |= _without_nulls(level)
    flags = Config(given)
    respelled = {ours: flags.flag(theirs) for theirs, ours in _SYNONYMS.items() if theirs in given}
    if "dspark_bonus_anchor" in given:  # vLLM's name for the opposite
        respelled["sample_from_anchor"] = not flags.flag("dspark_bonus_anchor")
    return respelled | given


def _without_nulls(values: Mapping[str, object]) -> dict[str, object]:
    return {key: value for key, value in values.items() if value is not None}


def _refuse_variants(config: Config, folder: Path) -> None:
    if config.get("markov_rank"):
        config.require("markov_head_type", "vanilla")
    config.require("projector_type", "dspark")
    config.require("final_logit_softcapping", 0)
    config.require("logit_scale", 1)
    config.require("attention_value_scale", 1)
    config.require("use_swa", False)  # servers disagree on whether its windows are causal
    if (folder / MASK_EMBEDDING_FILE).exists():
        raise SetupError(f"a mask with an embedding of its own ({MASK_EMBEDDING_FILE}) is not supported")


def _architecture(layer: Config, config: Config, target: Architecture, max_seq_len: int | None) -> Architecture:
    """The layers are always Qwen3's, though their config is often a copy of another target's."""
    values = {"vocab_size": target.vocab_size, **layer.values, "architectures": ["Qwen3ForCausalLM"]}
    if layer.get("model_type", "qwen3") != "qwen3":
        values = {"head_dim": None, "num_key_value_heads": None} | values
    if "sliding_attention" in layer.sequence("layer_types"):
        values["use_sliding_window"] = True
    values |= {"is_causal": None, "quantization_config": None, "final_logit_softcapping": None}
    return replace(read_architecture(values, max_seq_len), logits_scale=config.number("output_multiplier", 1))


def _own_or_borrowed(checkpoint: HeadCheckpoint, own: str, targets: str, folder: Path, target: Architecture) -> str:
    """Borrows the target's matrix if the head lacks its own. Returns the name under which the checkpoint now has it."""
    if f"{own}.weight" in checkpoint.tensors:
        return own
    checkpoint.borrow(open_checkpoint(folder, target), f"{targets}.weight")
    return targets


def _captured(config: Config, checkpoint: HeadCheckpoint, head: Architecture, target: Architecture) -> tuple[int, ...]:
    key, named = "target_layer_ids", config.get("target_layer_ids")
    if named is None and config.get("speculators_model_type"):
        # These name a layer's input, and are joined in the order in which the target makes them.
        key = "aux_hidden_state_layer_ids"
        return tuple(sorted(read_captured(checkpoint, target, key, config.get(key), shift=0)))
    if named is None:
        # z-lab's default: one for each of the head's layers, spread evenly.
        key, gaps = f"the default of {key}", head.layers - 1
        named = [round(1 + n * (target.layers - 4) / gaps) for n in range(gaps + 1)] if gaps else [target.layers // 2]
    return read_captured(checkpoint, target, key, named, shift=1, least=-1)


def _causal_layers(config: Config, layer: Config, architecture: Architecture) -> frozenset[int]:
    """The layers whose attention within a block is causal: the sliding ones, unless the config says otherwise."""
    if config.get("is_causal") is not None:
        return frozenset(range(architecture.layers) if config.flag("is_causal") else ())
    if config.flag("sliding_window_non_causal"):
        return frozenset()
    # A window that no sequence can outgrow is not in the architecture, but its layers are still causal.
    listed = [n for n, kind in enumerate(layer.sequence("layer_types")) if kind == "sliding_attention"]
    return frozenset(architecture.sliding.layers if architecture.sliding else listed)
