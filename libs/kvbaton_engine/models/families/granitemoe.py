"""Granite with a mixture of experts in every layer."""

from dataclasses import replace

from kvbaton.model.architecture import Architecture
from kvbaton_engine.models.config import Config
from kvbaton_engine.models.families import granite
from kvbaton_engine.models.family import Family, read_moe, stacked_experts
from kvbaton_engine.weights.names import Rename, Rule

DEFAULTS = granite.DEFAULTS | {"num_local_experts": 8, "num_experts_per_tok": 2}


def read(config: Config) -> Architecture:
    config.require("mlp_bias", False)
    dense = granite.read(config)
    # Its softmax is over the picked experts' logits alone, which equals a softmax over all that is then renormalised.
    return replace(dense, moe=read_moe(config, range(dense.layers), dense.intermediate_size))


def tensors(arch: Architecture) -> list[Rule]:
    return [
        Rename("block_sparse_moe", "mlp"),
        Rename("router.layer", "router"),
        Rename("input_linear", "experts.gate_up_proj"),
        Rename("output_linear", "experts.down_proj"),
        *stacked_experts(arch),
    ]


FAMILY = Family("granitemoe", ("GraniteMoeForCausalLM",), read, granite.GraniteDecoder, tensors, DEFAULTS)
