"""Qwen3.5, dense and with experts, and Qwen3-Next.

Most layers are gated DeltaNet, which keeps one state for each sequence. The others attend, with a gate on the result.
"""

from dataclasses import dataclass, replace
from typing import Self

from kvbaton.model.architecture import Architecture, CacheGroup, StateGroup
from kvbaton.setup_error import SetupError
from kvbaton_engine.models.config import Config
from kvbaton_engine.models.decoder import Decoder
from kvbaton_engine.models.families.qwen3_moe import sparse_layers
from kvbaton_engine.models.family import (
    MTP_LAYER,
    TEXT_MODEL,
    Family,
    layers_of_type,
    read_decoder,
    read_layers,
    read_moe,
    refuse_window,
    stacked_experts,
    text_or_multimodal,
)
from kvbaton_engine.models.ops import DeltaWeights, Experts, Tensor
from kvbaton_engine.models.rope import rope_section
from kvbaton_engine.weights.names import HoldInBf16, Rename, Rule, Split, Vector

DEFAULTS = {"max_position_embeddings": 32768, "num_key_value_heads": 4, "head_dim": 256, "partial_rotary_factor": 0.25}
MOE_DEFAULTS = DEFAULTS | {"num_key_value_heads": 2, "num_experts": 256, "num_experts_per_tok": 8}
# Qwen3-Next's checkpoints have a next-token layer, though their configs do not say so.
NEXT_DEFAULTS = MOE_DEFAULTS | {"num_experts": 512, "num_experts_per_tok": 10, "mtp_num_hidden_layers": 1}
_MTP_NAMES = {
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "fc": "eh_proj",
    "norm": "shared_head.norm",
}


@dataclass(frozen=True, kw_only=True)
class Qwen35(Architecture):
    delta: StateGroup  # the gated DeltaNet layers
    shared_size: int = 0  # the shared expert's intermediate size

    @property
    def cache_groups(self) -> tuple[CacheGroup, ...]:
        full = tuple(layer for layer in range(self.layers) if layer not in self.delta.layers)
        groups = (CacheGroup(full, None, self.kv_heads, self.head_dim), self.delta)
        return tuple(group for group in groups if group.layers)

    @property
    def split_widths(self) -> tuple[int, ...]:
        return *super().split_widths, self.shared_size or self.hidden_size

    def mtp_architecture(self) -> Self:
        return replace(super().mtp_architecture(), delta=replace(self.delta, layers=()))


def read(config: Config) -> Qwen35:
    refuse_window(config)
    config.require("attn_output_gate", True)
    config.require("output_gate_type", "silu", "swish")
    # These keys divide the frequencies among M-RoPE's axes. Text has the same position on every axis, so they have no
    # effect.
    rope = config.section(key := rope_section(config)) | {"mrope_section": None, "mrope_interleaved": None}
    bias, plain = config.flag("attention_bias"), config.updated({key: rope, "layer_types": None})
    common = read_decoder(plain, qkv_bias=bias, output_bias=bias, qk_norm=True, partial_rotary=True)
    mtp_layers = config.count("mtp_num_hidden_layers", 0, least=0, most=common.layers)
    return Qwen35(**vars(replace(common, mtp_layers=mtp_layers)), delta=_read_delta(config))


def read_with_experts(config: Config) -> Qwen35:
    """Reads Qwen3.5 MoE. Every layer has experts, so the config has no `intermediate_size`."""
    config.require("norm_topk_prob", True)
    config.require("decoder_sparse_step", 1)
    config.require("mlp_only_layers", [])
    return read_next(config.updated({"intermediate_size": config.count("shared_expert_intermediate_size", 512)}))


def read_next(config: Config) -> Qwen35:
    dense, layers = read(config), sparse_layers(config)
    moe = read_moe(config, layers, config.count("moe_intermediate_size", 512), config.flag("norm_topk_prob", True))
    shared_size = config.count("shared_expert_intermediate_size", 512)
    return replace(dense, moe=moe, shared_size=shared_size) if layers else dense


def _read_delta(config: Config) -> StateGroup:
    keys, values = config.count("linear_num_key_heads", 16), config.count("linear_num_value_heads", 32)
    if values % keys:
        raise SetupError(f"linear_num_value_heads ({values}) is not a multiple of linear_num_key_heads ({keys})")
    if config.sequence("layer_types"):
        layers = layers_of_type(config, "linear_attention")
    else:
        layers = tuple(n for n in read_layers(config) if (n + 1) % config.count("full_attention_interval", 4))
    return StateGroup(
        layers,
        kv_heads=keys,
        key_dim=config.head_size("linear_key_head_dim", 128),
        value_dim=config.head_size("linear_value_head_dim", 128),
        values_per_key=values // keys,
        taps=config.count("linear_conv_kernel_dim", 4, most=16),
    )


def tensors(arch: Architecture) -> list[Rule]:
    assert isinstance(arch, Qwen35)
    heads, each = arch.delta.kv_heads, arch.delta.values_per_key
    qkv = {"q_proj": arch.delta.key_dim, "k_proj": arch.delta.key_dim, "v_proj": each * arch.delta.value_dim}
    return [
        *TEXT_MODEL,
        *(Rename(f"mtp.{theirs}", f"{MTP_LAYER}.{ours}") for theirs, ours in _MTP_NAMES.items()),
        Split("q_proj", {"q_proj": arch.head_dim, "q_gate_proj": arch.head_dim}, arch.heads),
        Split("in_proj_qkv", {part: heads * rows for part, rows in qkv.items()}),
        *(Rename(f"in_proj_{part}", f"{part}_proj") for part in "zba"),
        # Qwen3-Next has two projections, in which each key head's rows are together.
        Split("in_proj_qkvz", qkv | {"z_proj": qkv["v_proj"]}, heads),
        Split("in_proj_ba", {"b_proj": each, "a_proj": each}, heads),
        *map(HoldInBf16, ("b_proj", "a_proj", "shared_expert_gate")),  # a few rows, each of which gates many values
        Rename("mlp.gate", "mlp.router"),
        *stacked_experts(arch),
    ]


class Qwen35Decoder(Decoder[Tensor]):
    arch: Qwen35
    norm_offset = 1.0

    def attention(self, name: str, layer: int, normed: Tensor) -> Tensor:
        if layer in self.arch.delta.layers:
            return self._delta_net(f"{name}.linear_attn", layer, normed)
        own = self.shard.columns(self.attended_width(layer))
        gate = self.ops.linear(normed, {f"{name}.self_attn.q_gate_proj": own}, self.arch.qkv_bias)
        return self.ops.gate(super().attention(name, layer, normed), gate, "sigmoid")

    def _delta_net(self, name: str, layer: int, normed: Tensor) -> Tensor:
        ops, delta = self.ops, self.arch.delta
        heads = self.shard.columns(delta.kv_heads * delta.values_per_key)
        keys = self.shard.columns(delta.kv_heads * delta.key_dim)
        values = self.shard.columns(heads.total * delta.value_dim)
        starts = ((0, keys), (keys.total, keys), (2 * keys.total, values))
        channels = tuple(range(start + own.start, start + own.stop) for start, own in starts)
        weights = DeltaWeights(
            Vector(f"{name}.conv1d.weight", (2 * keys.total + values.total, 1, delta.taps), channels),
            Vector.of(f"{name}.A_log", heads),
            Vector.of(f"{name}.dt_bias", heads),
        )
        qkv = ops.linear(normed, {f"{name}.q_proj": keys, f"{name}.k_proj": keys, f"{name}.v_proj": values})
        ba = ops.linear(normed, {f"{name}.b_proj": heads, f"{name}.a_proj": heads})
        read_out = ops.gated_delta(qkv, ba, layer, weights)
        read_out = ops.rms_norm(read_out, f"{name}.norm", self.arch.norm_eps, head_dim=delta.value_dim)  # no offset
        return ops.gate(read_out, ops.linear(normed, {f"{name}.z_proj": values}), "silu")

    def o_proj(self, name: str, layer: int, attended: Tensor, residual: Tensor | None = None) -> Tensor:
        if layer not in (delta := self.arch.delta).layers:
            return super().o_proj(name, layer, attended, residual)
        attended = self.ops.gather(attended, delta.kv_heads * delta.values_per_key * delta.value_dim)
        return self.ops.linear(attended, {f"{name}.linear_attn.out_proj": self.own}, residual=residual)

    def mixture(self, normed: Tensor, experts: Experts, residual: Tensor | None) -> Tensor:
        shared = self.gated_mlp(f"{experts.name}.shared_expert", normed, self.arch.shared_size)
        gate = self.ops.linear(normed, {f"{experts.name}.shared_expert_gate": 1})
        return super().mixture(normed, experts, self.plus(self.ops.gate(shared, gate, "sigmoid"), residual))


DENSE = Family("qwen3_5_text", text_or_multimodal("Qwen3_5"), read, Qwen35Decoder, tensors, DEFAULTS)
MOE = Family(
    "qwen3_5_moe_text", text_or_multimodal("Qwen3_5Moe"), read_with_experts, Qwen35Decoder, tensors, MOE_DEFAULTS
)
NEXT = Family("qwen3_next", ("Qwen3NextForCausalLM",), read_next, Qwen35Decoder, tensors, NEXT_DEFAULTS)
