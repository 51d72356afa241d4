"""Qwen3 with a mixture of experts in some or all of its layers."""

from dataclasses import replace

from kvbaton.model.architecture import Architecture
from kvbaton.setup_error import SetupError
from kvbaton_engine.models.config import Config
from kvbaton_engine.models.family import Family, read_decoder, read_layers, read_moe, read_window, stacked_experts
from kvbaton_engine.weights.names import Rename, Rule

DEFAULTS = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 4,
    "sliding_window": 4096,
    "num_local_experts": 128,
    "num_experts_per_tok": 8,
}


def read(config: Config) -> Architecture:
    bias, window = config.flag("attention_bias"), read_window(config, switch="use_sliding_window")
    dense = read_decoder(config, qkv_bias=bias, output_bias=bias, qk_norm=True, window=window)
    layers = sparse_layers(config)
    moe = read_moe(config, layers, config.count("moe_intermediate_size", 768), config.flag("norm_topk_prob"))
    return replace(dense, moe=moe if layers else None)


def sparse_layers(config: Config) -> list[int]:
    """The layers that have experts."""
    step, mlp_only = config.count("decoder_sparse_step", 1), config.sequence("mlp_only_layers")
    if any(type(layer) is not int for layer in mlp_only):
        raise SetupError(f"mlp_only_layers must list layers by their numbers, not {mlp_only!r}")
    return [layer for layer in read_layers(config) if (layer + 1) % step == 0 and layer not in mlp_only]


def tensors(arch: Architecture) -> list[Rule]:
    return [Rename("mlp.gate", "mlp.router"), *stacked_experts(arch)]


FAMILY = Family("qwen3_moe", ("Qwen3MoeForCausalLM",), read, tensors=tensors, defaults=DEFAULTS)
