"""Qwen2 and Qwen2.5: Llama with biases on the queries, keys and values, and an optional window in the upper layers."""

from kvbaton.model.architecture import Architecture
from kvbaton_engine.models.config import Config
from kvbaton_engine.models.family import Family, read_decoder, read_window

DEFAULTS = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096}


def read(config: Config) -> Architecture:
    return read_decoder(
        config,
        qkv_bias=True,
        window=read_window(config, switch="use_sliding_window"),
        slides=lambda layer: layer >= config.count("max_window_layers", 28, least=0),
    )


FAMILY = Family("qwen2", ("Qwen2ForCausalLM",), read, defaults=DEFAULTS)
