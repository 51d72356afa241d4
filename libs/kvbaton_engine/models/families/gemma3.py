"""Gemma 3's text model, alone or inside the multimodal one.

Most layers are local: they attend through a window, with a rope of their own. Each residual branch has a norm after it
as well as before it.
"""

import math
from dataclasses import dataclass
from typing import Any

from kvbaton.model.architecture import Architecture, Rope
from kvbaton.setup_error import SetupError
from kvbaton_engine.models.config import Config
from kvbaton_engine.models.decoder import Decoder
from kvbaton_engine.models.family import TEXT_MODEL, Family, read_decoder, sliding_layers, text_or_multimodal
from kvbaton_engine.models.ops import Tensor
from kvbaton_engine.models.rope import read_rope

# The multimodal models' configs leave out every value that equals its default.
DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}


@dataclass(frozen=True, kw_only=True)
class Gemma3(Architecture):
    local_layers: tuple[int, ...]
    local_rope: Rope
    query_pre_attn_scalar: float  # in place of head_dim, in the scale of attention scores


def read(config: Config) -> Gemma3:
    def is_local(layer: int) -> bool:
        return (layer + 1) % config.count("sliding_window_pattern", 6) != 0

    ropes, window = rope_sections(config), config.count("sliding_window")
    full = {"rope_theta": config.number("rope_theta", 1e6)} | ropes.get("full_attention", {})
    local = {"rope_theta": config.number("rope_local_base_freq", 1e4)} | ropes.get("sliding_attention", {})
    bias = config.flag("attention_bias")
    common = read_decoder(
        with_rope(config, full | config.section("rope_scaling")),
        qkv_bias=bias,
        output_bias=bias,
        qk_norm=True,
        activation=("hidden_activation", "gelu_pytorch_tanh"),
        window=window,
        slides=is_local,
    )
    return Gemma3(
        **vars(common),
        local_layers=sliding_layers(config, window, is_local),
        local_rope=read_rope(with_rope(config, local), common.head_dim),
        query_pre_attn_scalar=config.number("query_pre_attn_scalar", 256),
    )


def rope_sections(config: Config) -> dict[str, dict[str, Any]]:
    """The rope settings for each type of layer."""
    ropes = config.section("rope_parameters")
    if others := sorted(ropes.keys() - {"full_attention", "sliding_attention"}):
        raise SetupError(f"rope_parameters has {', '.join(others)}, but must have a section for each type of layer")
    return {kind: Config(ropes).section(kind) for kind in ropes}


def with_rope(config: Config, rope: dict[str, Any]) -> Config:
    return config.updated({"rope_parameters": rope, "rope_scaling": None})


class Gemma3Decoder(Decoder[Tensor]):
    arch: Gemma3
    activation, norm_offset = "gelu_tanh", 1.0

    def embed(self) -> Tensor:
        return self.ops.scale(super().embed(), math.sqrt(self.arch.hidden_size))

    def rope(self, layer: int) -> Rope:
        return self.arch.local_rope if layer in self.arch.local_layers else self.arch.rope

    def attention_scale(self) -> float:
        return 1 / math.sqrt(self.arch.query_pre_attn_scalar)

    def o_proj_and_mlp(self, name: str, layer: int, attended: Tensor, x: Tensor) -> Tensor:
        x = self.add_normed(x, self.o_proj(name, layer, attended), f"{name}.post_attention_layernorm")
        branch = self.mlp(name, layer, self.norm(x, f"{name}.pre_feedforward_layernorm"))
        return self.add_normed(x, branch, f"{name}.post_feedforward_layernorm")


FAMILY = Family("gemma3_text", text_or_multimodal("Gemma3"), read, Gemma3Decoder, lambda arch: TEXT_MODEL, DEFAULTS)
