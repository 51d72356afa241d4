"""Mistral: Llama with an optional sliding window, in every layer or in those that `layer_types` lists."""

from kvbaton.model.architecture import Architecture
from kvbaton_engine.models.config import Config
from kvbaton_engine.models.family import Family, read_decoder, read_window

DEFAULTS = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}


def read(config: Config) -> Architecture:
    return read_decoder(config, window=read_window(config))


FAMILY = Family("mistral", ("MistralForCausalLM",), read, defaults=DEFAULTS)
