"""Llama 2 and 3, and the many models that are published in their shape."""

from kvbaton.model.architecture import Architecture
from kvbaton_engine.models.config import Config
from kvbaton_engine.models.family import Family, read_decoder, refuse_window


def read(config: Config) -> Architecture:
    refuse_window(config)
    bias = config.flag("attention_bias")
    return read_decoder(config, qkv_bias=bias, output_bias=bias, mlp_bias=config.flag("mlp_bias"))


FAMILY = Family("llama", ("LlamaForCausalLM",), read, defaults={"max_position_embeddings": 2048})
