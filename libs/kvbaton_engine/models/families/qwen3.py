"""Qwen3: Llama with a norm over each head's query and key, and an optional window in the upper layers."""

from kvbaton.model.architecture import Architecture
from kvbaton_engine.models.config import Config
from kvbaton_engine.models.family import Family, read_decoder, read_window

DEFAULTS = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "head_dim": 128, "sliding_window": 4096}


def read(config: Config) -> Architecture:
    bias = config.flag("attention_bias")
    return read_decoder(
        config,
        qkv_bias=bias,
        output_bias=bias,
        qk_norm=True,
        window=read_window(config, switch="use_sliding_window"),
        slides=lambda layer: layer >= config.count("max_window_layers", 28, least=0),
    )


FAMILY = Family("qwen3", ("Qwen3ForCausalLM",), read, defaults=DEFAULTS)
