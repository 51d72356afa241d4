"""What a family of models declares, and the reading of the config keys that families have in common."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kvbaton.model.architecture import Architecture, Moe, Sliding
from kvbaton.setup_error import SetupError
from kvbaton_engine.models.config import Config
from kvbaton_engine.models.decoder import Decoder
from kvbaton_engine.models.rope import read_max_positions, read_rope
from kvbaton_engine.weights.names import Ignore, Rename, Rule, Split, Unstack

MTP_LAYER = "mtp.layers.0"  # the plain name of a checkpoint's first next-token layer: see mtp.py
_MOST_LAYERS, _MOST_EXPERTS = 1024, 4096
_OTHER_ATTENTION = ("attention_chunk_size", "dual_chunk_attention_config")
_TOWERS = (
    "vision_tower",
    "visual",
    "vision_embedder",
    "audio_tower",
    "multi_modal_projector",
    "mm_projector",
    "embed_vision",
    "embed_audio",
)
# From a multimodal checkpoint's names to those of its text model.
TEXT_MODEL: tuple[Rule, ...] = (
    *map(Ignore, _TOWERS),
    Rename("language_model.model", "model"),
    Rename("language_model.lm_head", "lm_head"),
    Rename("model.language_model", "model"),
)


@dataclass(frozen=True)
class Family:
    """How to read and run one `model_type`. Each module in `families/` defines one or more."""

    model_type: str
    architectures: tuple[str, ...]  # the names under which config.json may list it
    read: Callable[[Config], Architecture]
    decoder: type[Decoder[Any]] = Decoder
    tensors: Callable[[Architecture], Sequence[Rule]] = lambda arch: ()  # from its checkpoints' names to the decoder's
    defaults: Mapping[str, Any] = field(default_factory=dict)  # what transformers assumes where config.json is silent


def text_or_multimodal(prefix: str) -> tuple[str, str]:
    """The `architectures` of a text model, and of the multimodal one that has it inside."""
    return f"{prefix}ForCausalLM", f"{prefix}ForConditionalGeneration"


def read_decoder(
    config: Config,
    *,
    qkv_bias: bool = False,
    output_bias: bool = False,
    mlp_bias: bool = False,
    qk_norm: bool = False,
    partial_rotary: bool = False,
    activation: tuple[str, ...] = ("hidden_act", "silu", "swish"),
    window: int | None = None,
    slides: Callable[[int], bool] = lambda layer: True,
) -> Architecture:
    """Reads a Llama-like model. The options say what the family has; a config that asks for more is refused.

    `activation` is its key and the names that it may have. The layers that attend through `window` are those that
    `layer_types` lists, or without that key those of which `slides` is true.
    """
    config.require(*activation)
    config.require("attention_bias", False, qkv_bias)
    config.require("mlp_bias", False, mlp_bias)
    for key in ("lm_head_bias", "rope_interleaved", "use_bidirectional_attention"):
        config.require(key, False)
    for key in ("attn_logit_softcapping", "final_logit_softcapping", *_OTHER_ATTENTION):
        config.require(key)
    config.require("is_causal", True)
    config.require("per_layer_config", {})

    hidden_size, heads = config.count("hidden_size"), config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads", heads)
    head_dim = config.head_size("head_dim", hidden_size // heads)
    if heads % kv_heads:
        raise SetupError(f"num_attention_heads ({heads}) is not a multiple of num_key_value_heads ({kv_heads})")
    rope = read_rope(config, head_dim, partial_rotary)
    max_positions = read_max_positions(config, rope)
    return Architecture(
        family=config.get("model_type"),
        layers=len(read_layers(config)),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        hidden_size=hidden_size,
        intermediate_size=config.count("intermediate_size"),
        vocab_size=config.count("vocab_size"),
        max_positions=max_positions,
        norm_eps=config.number("rms_norm_eps", 1e-6),
        rope=rope,
        qkv_bias=qkv_bias,
        output_bias=output_bias,
        mlp_bias=mlp_bias,
        qk_norm=qk_norm,
        tied_embeddings=config.flag("tie_word_embeddings"),
        sliding=_sliding(sliding_layers(config, window, slides), window, max_positions),
    )


def read_layers(config: Config) -> range:
    return range(config.count("num_hidden_layers", most=_MOST_LAYERS))


def read_window(config: Config, switch: str | None = None) -> int | None:
    """`sliding_window`, unless the family has a key that switches it on, and that is off."""
    in_use = config.get("sliding_window") is not None and (switch is None or config.flag(switch))
    return config.count("sliding_window") if in_use else None


def refuse_window(config: Config) -> None:
    """Refuses a sliding window in a family that has none.

    transformers would apply it in decoding but not in prefill.
    """
    window = read_window(config) if config.flag("use_sliding_window", True) else None
    if window and window < config.count("max_position_embeddings"):
        config.require("sliding_window")


def sliding_layers(config: Config, window: int | None, slides: Callable[[int], bool]) -> tuple[int, ...]:
    if not config.sequence("layer_types"):
        return tuple(filter(slides, read_layers(config))) if window else ()
    if (layers := layers_of_type(config, "sliding_attention")) and not window:
        raise SetupError("layer_types has sliding_attention, but no sliding_window is in use")
    return layers


def layers_of_type(config: Config, kind: str) -> tuple[int, ...]:
    """The layers that `layer_types` lists as `kind`. All the others must have full attention."""
    layers, types = read_layers(config), config.sequence("layer_types")
    if others := sorted({str(each) for each in types} - {"full_attention", kind}):
        raise SetupError(f"layer_types {', '.join(others)} is not supported")
    if kind not in types:
        return ()
    if len(types) < len(layers):
        raise SetupError(f"layer_types lists {len(types)} layers, but num_hidden_layers is {len(layers)}")
    return tuple(layer for layer in layers if types[layer] == kind)


def read_moe(
    config: Config,
    layers: Iterable[int],
    width: int,
    renormalise: bool = True,
    *,
    count: str = "num_experts",
    top_k: str = "num_experts_per_tok",
) -> Moe:
    """Reads the settings of the experts. `count` and `top_k` are the names of the family's config keys."""
    # transformers takes either name for the count, and has written both.
    key = "num_local_experts" if config.get(count) is None and config.get("num_local_experts") else count
    experts = config.count(key, most=_MOST_EXPERTS)
    return Moe(tuple(layers), experts, config.count(top_k, most=experts), width, renormalise)


def stacked_experts(arch: Architecture) -> list[Rule]:
    """Rules for the layout of transformers 5: all experts in one tensor, each with gate rows before up rows."""
    if arch.moe is None:
        return []
    count, width = arch.moe.experts, arch.moe.intermediate_size
    return [
        Unstack("experts.gate_up_proj", "experts.{}.gate_up_proj", count),
        Unstack("experts.down_proj", "experts.{}.down_proj", count),
        Split("gate_up_proj", {"gate_proj": width, "up_proj": width}),
    ]


def _sliding(layers: tuple[int, ...], window: int | None, max_positions: int) -> Sliding | None:
    """A window that no sequence can outgrow is full attention."""
    return Sliding(layers, window) if layers and window and window < max_positions else None
