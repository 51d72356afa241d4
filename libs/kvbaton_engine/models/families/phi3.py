"""Phi-3, Phi-3.5 and Phi-4: Llama with fused projections, and optionally a window, LongRoPE and a partial rotary."""

from kvbaton.model.architecture import Architecture
from kvbaton_engine.models.config import Config
from kvbaton_engine.models.family import Family, read_decoder, read_window
from kvbaton_engine.models.rope import rope_section
from kvbaton_engine.weights.names import Rule, Split

DEFAULTS = {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5}


def read(config: Config) -> Architecture:
    rope = config.section(key := rope_section(config))
    if (rope.get("rope_type") or rope.get("type")) in ("su", "yarn"):  # the first releases' names for LongRoPE
        config = config.updated({key: rope | {"rope_type": "longrope"}})
    return read_decoder(config, partial_rotary=True, window=read_window(config))


def tensors(arch: Architecture) -> list[Rule]:
    queries, keys = arch.heads * arch.head_dim, arch.kv_heads * arch.head_dim
    return [
        Split("qkv_proj", {"q_proj": queries, "k_proj": keys, "v_proj": keys}),
        Split("gate_up_proj", {"gate_proj": arch.intermediate_size, "up_proj": arch.intermediate_size}),
    ]


FAMILY = Family("phi3", ("Phi3ForCausalLM",), read, tensors=tensors, defaults=DEFAULTS)
