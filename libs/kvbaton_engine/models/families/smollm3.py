"""SmolLM3: Llama with no position embeddings in some layers, by default every fourth."""

from dataclasses import dataclass

from kvbaton.model.architecture import Architecture, Rope
from kvbaton.setup_error import SetupError
from kvbaton_engine.models.config import Config
from kvbaton_engine.models.decoder import Decoder
from kvbaton_engine.models.family import Family, read_decoder, read_layers, read_window
from kvbaton_engine.models.ops import Tensor

DEFAULTS = {"max_position_embeddings": 32768, "num_key_value_heads": 4, "rope_theta": 2e6, "tie_word_embeddings": True}


@dataclass(frozen=True, kw_only=True)
class SmolLM3(Architecture):
    layers_without_rope: tuple[int, ...]


def read(config: Config) -> SmolLM3:
    bias, without_rope = config.flag("attention_bias"), _layers_without_rope(config)
    common = read_decoder(
        config,
        qkv_bias=bias,
        output_bias=bias,
        mlp_bias=config.flag("mlp_bias"),
        window=read_window(config, switch="use_sliding_window"),
        slides=lambda layer: layer in without_rope,
    )
    return SmolLM3(**vars(common), layers_without_rope=without_rope)


def _layers_without_rope(config: Config) -> tuple[int, ...]:
    layers = read_layers(config)
    if config.get("no_rope_layers") is None:
        return tuple(layer for layer in layers if (layer + 1) % config.count("no_rope_layer_interval", 4) == 0)
    has_rope = config.sequence("no_rope_layers")  # despite its name, 1 marks a layer that has rope
    if len(has_rope) < len(layers) or any(mark not in (0, 1) for mark in has_rope):
        raise SetupError(f"no_rope_layers must have a 0 or a 1 for each of the {len(layers)} layers")
    return tuple(layer for layer in layers if not has_rope[layer])


class SmolLM3Decoder(Decoder[Tensor]):
    arch: SmolLM3

    def rope(self, layer: int) -> Rope | None:
        return None if layer in self.arch.layers_without_rope else self.arch.rope


FAMILY = Family("smollm3", ("SmolLM3ForCausalLM",), read, SmolLM3Decoder, defaults=DEFAULTS)
