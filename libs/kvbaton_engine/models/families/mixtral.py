"""Mixtral: Mistral with a mixture of experts in every layer."""

from dataclasses import replace

from kvbaton.model.architecture import Architecture
from kvbaton_engine.models.config import Config
from kvbaton_engine.models.family import Family, read_decoder, read_moe, read_window, stacked_experts
from kvbaton_engine.weights.names import Rename, Rule

DEFAULTS = {
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
}


def read(config: Config) -> Architecture:
    dense = read_decoder(config, window=read_window(config))
    return replace(dense, moe=read_moe(config, range(dense.layers), dense.intermediate_size))


def tensors(arch: Architecture) -> list[Rule]:
    return [
        Rename("block_sparse_moe", "mlp"),
        Rename("mlp.gate", "mlp.router"),
        Rename("w1", "gate_proj"),
        Rename("w3", "up_proj"),
        Rename("w2", "down_proj"),
        *stacked_experts(arch),
    ]


FAMILY = Family("mixtral", ("MixtralForCausalLM",), read, tensors=tensors, defaults=DEFAULTS)
