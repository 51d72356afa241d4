"""IBM's Granite: Llama with a constant multiplier on the embeddings, attention scores, residual branches and logits."""

from dataclasses import dataclass, replace

from kvbaton.model.architecture import Architecture
from kvbaton_engine.models.config import Config
from kvbaton_engine.models.decoder import Decoder
from kvbaton_engine.models.family import Family, read_decoder, refuse_window
from kvbaton_engine.models.ops import Tensor

DEFAULTS = {"max_position_embeddings": 2048}


@dataclass(frozen=True, kw_only=True)
class Granite(Architecture):
    embedding_multiplier: float
    attention_multiplier: float  # in place of 1 / sqrt(head_dim)
    residual_multiplier: float


def read(config: Config) -> Granite:
    refuse_window(config)
    bias = config.flag("attention_bias")
    common = read_decoder(config, qkv_bias=bias, output_bias=bias, mlp_bias=config.flag("mlp_bias"))
    return Granite(
        **vars(replace(common, logits_scale=1 / config.number("logits_scaling", 1))),
        embedding_multiplier=config.number("embedding_multiplier", 1),
        attention_multiplier=config.number("attention_multiplier", 1),
        residual_multiplier=config.number("residual_multiplier", 1),
    )


class GraniteDecoder(Decoder[Tensor]):
    arch: Granite

    def embed(self) -> Tensor:
        return self.ops.scale(super().embed(), self.arch.embedding_multiplier)

    def attention_scale(self) -> float:
        return self.arch.attention_multiplier

    def o_proj_and_mlp(self, name: str, layer: int, attended: Tensor, x: Tensor) -> Tensor:
        ops, multiplier = self.ops, self.arch.residual_multiplier
        x = ops.add(x, ops.scale(self.o_proj(name, layer, attended), multiplier))
        normed = self.norm(x, f"{name}.post_attention_layernorm")
        return ops.add(x, ops.scale(self.mlp(name, layer, normed), multiplier))


FAMILY = Family("granite", ("GraniteForCausalLM",), read, GraniteDecoder, defaults=DEFAULTS)
