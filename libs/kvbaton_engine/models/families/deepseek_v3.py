"""DeepSeek-V3 and R1, and Kimi K2: latent attention, and experts that are routed by groups beside a shared one.

A token leaves one vector in the cache: its rotary key, and then its latent. `kv_b_proj` would expand that into each
head's key and value. It is applied to the queries and to attention's result instead, in prefill as in decoding, so
that both give the same bits.
"""

import math
from dataclasses import dataclass, replace

from kvbaton.model.architecture import Architecture, CacheGroup, LatentGroup, Moe
from kvbaton.model.sharding import Columns
from kvbaton.setup_error import SetupError
from kvbaton_engine.models.config import Config
from kvbaton_engine.models.decoder import Decoder
from kvbaton_engine.models.family import TEXT_MODEL, Family, read_decoder, read_moe, refuse_window, stacked_experts
from kvbaton_engine.models.ops import Experts, GroupedSigmoid, Tensor
from kvbaton_engine.models.rope import score_factor
from kvbaton_engine.weights.names import HoldInBf16, Rename, Reorder, Rule, Split, Transpose, Vector

DEFAULTS = {
    "max_position_embeddings": 4096,
    "q_lora_rank": 1536,
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "rope_interleave": True,
}
_LORA_NORM_EPS = 1e-6  # whatever `rms_norm_eps` is


@dataclass(frozen=True, kw_only=True)
class DeepseekV3(Architecture):
    """`head_dim` is the rotary part of a head."""

    q_lora_rank: int | None  # None if the queries come from one projection
    kv_lora_rank: int  # the latent's size
    nope_dim: int  # the non-rotary part of a query or a key
    value_dim: int
    rope_interleave: bool  # the checkpoint's rotary dimensions pair with their neighbours
    score_factor: float  # YaRN's factor on the attention scale
    expert_groups: int = 1
    top_groups: int = 1
    routed_scale: float = 1.0
    shared_size: int = 0  # the shared experts are one MLP of this intermediate size

    @property
    def cache_groups(self) -> tuple[CacheGroup, ...]:
        layers, size = tuple(range(self.layers)), self.head_dim + self.kv_lora_rank
        return (LatentGroup(layers, head_dim=size, value_dim=self.kv_lora_rank),)

    @property
    def split_widths(self) -> tuple[int, ...]:
        return *super().split_widths, self.shared_size or self.hidden_size


def read(config: Config) -> DeepseekV3:
    refuse_window(config)
    rope_dim, nope_dim = config.head_size("qk_rope_head_dim", 64), config.head_size("qk_nope_head_dim", 128)
    config.require("head_dim", rope_dim)
    config.require("qk_head_dim", rope_dim + nope_dim)
    bias, one_head = config.flag("attention_bias"), {"head_dim": rope_dim, "num_key_value_heads": 1}
    arch = DeepseekV3(
        **vars(read_decoder(config.updated(one_head), qkv_bias=bias, output_bias=bias)),
        q_lora_rank=None if config.get("q_lora_rank") is None else config.count("q_lora_rank"),
        kv_lora_rank=config.head_size("kv_lora_rank", 512),
        nope_dim=nope_dim,
        value_dim=config.head_size("v_head_dim", 128),
        rope_interleave=config.flag("rope_interleave"),
        score_factor=score_factor(config),
    )
    key = "num_mtp_layers" if config.get("num_nextn_predict_layers") is None else "num_nextn_predict_layers"
    arch = replace(arch, mtp_layers=config.count(key, 1, least=0, most=arch.layers))
    layers = range(config.count("first_k_dense_replace", 3, least=0), arch.layers)
    return _with_experts(arch, config, layers) if layers else arch


def _with_experts(arch: DeepseekV3, config: Config, layers: range) -> DeepseekV3:
    config.require("scoring_func", "sigmoid")
    config.require("topk_method", "noaux_tc")
    config.require("moe_layer_freq", 1)
    width = config.count("moe_intermediate_size", 2048)
    moe = read_moe(config, layers, width, config.flag("norm_topk_prob"), count="n_routed_experts")
    groups, top_groups = _read_groups(config, moe)
    return replace(
        arch,
        moe=moe,
        expert_groups=groups,
        top_groups=top_groups,
        routed_scale=config.number("routed_scaling_factor", 2.5),
        shared_size=width * config.count("n_shared_experts", 1, least=0),
    )


def _read_groups(config: Config, moe: Moe) -> tuple[int, int]:
    groups = config.count("n_group", 8)
    if moe.experts % groups or moe.experts < 2 * groups:
        raise SetupError(f"n_group ({groups}) must divide the {moe.experts} experts into groups of two or more")
    return groups, config.count("topk_group", 4, least=math.ceil(moe.top_k * groups / moe.experts), most=groups)


def tensors(arch: Architecture) -> list[Rule]:
    """Each head's rotary dimensions are put first, with the two of a pair half of them apart, as `rotate` wants."""
    assert isinstance(arch, DeepseekV3)

    def rotary(start: int) -> tuple[range, ...]:
        rows = range(start, start + arch.head_dim)
        return (rows[::2], rows[1::2]) if arch.rope_interleave else (rows,)

    queries = "q_b_proj" if arch.q_lora_rank else "q_proj"
    return [
        *TEXT_MODEL,
        *(Rename(f"model.layers.{arch.layers + n}", f"mtp.layers.{n}") for n in range(arch.mtp_layers)),
        Reorder(queries, (*rotary(arch.nope_dim), range(arch.nope_dim)), arch.heads),
        Reorder("kv_a_proj_with_mqa", (*rotary(arch.kv_lora_rank), range(arch.kv_lora_rank))),
        Split("kv_b_proj", {"k_b_proj": arch.nope_dim, "v_b_proj": arch.value_dim}, arch.heads),
        Transpose("k_b_proj", arch.heads),
        HoldInBf16("k_b_proj"),
        HoldInBf16("v_b_proj"),
        Rename("mlp.gate", "mlp.router"),
        *stacked_experts(arch),
    ]


class DeepseekV3Decoder(Decoder[Tensor]):
    arch: DeepseekV3

    def attention_scale(self) -> float:
        return self.arch.score_factor / math.sqrt(self.arch.nope_dim + self.arch.head_dim)

    def attended_width(self, layer: int) -> int:
        return self.arch.heads * self.arch.value_dim

    def attention(self, name: str, layer: int, normed: Tensor) -> Tensor:
        ops, arch, name, heads = self.ops, self.arch, f"{name}.self_attn", self.shard.columns(self.arch.heads)
        rotary, width = arch.head_dim, arch.head_dim + arch.kv_lora_rank
        compressed = ops.linear(normed, {f"{name}.kv_a_proj_with_mqa": width}, arch.qkv_bias)  # on every rank
        key = ops.columns(compressed, Columns(0, rotary, width))
        latent = ops.columns(compressed, Columns(rotary, width, width))
        latent = ops.rms_norm(latent, f"{name}.kv_a_layernorm", _LORA_NORM_EPS)
        queries = ops.head_linear(self._queries(name, normed), f"{name}.k_b_proj", heads, arch.kv_lora_rank, rotary)
        qkv = ops.rotate(ops.concat([queries, key, latent]), self.angles(arch.rope, rotary))
        attended = ops.attend(qkv, layer, self.attention_scale())  # [tokens, heads * kv_lora_rank]
        return ops.head_linear(attended, f"{name}.v_b_proj", heads, arch.value_dim)

    def _queries(self, name: str, normed: Tensor) -> Tensor:
        ops, arch = self.ops, self.arch
        own = self.shard.columns(arch.heads * (arch.head_dim + arch.nope_dim))
        if arch.q_lora_rank is None:
            return ops.linear(normed, {f"{name}.q_proj": own})
        compressed = ops.linear(normed, {f"{name}.q_a_proj": arch.q_lora_rank}, arch.qkv_bias)  # on every rank
        return ops.linear(ops.rms_norm(compressed, f"{name}.q_a_layernorm", _LORA_NORM_EPS), {f"{name}.q_b_proj": own})

    def mixture(self, normed: Tensor, experts: Experts, residual: Tensor | None) -> Tensor:
        ops, arch = self.ops, self.arch
        if arch.shared_size:
            residual = self.gated_mlp(f"{experts.name}.shared_experts", normed, arch.shared_size, residual)
        bias = Vector.of(f"{experts.name}.router.e_score_correction_bias", experts.count)
        routed = ops.moe(normed, replace(experts, routing=GroupedSigmoid(bias, arch.expert_groups, arch.top_groups)))
        return self.plus(ops.scale(routed, arch.routed_scale), residual)


ARCHITECTURES = ("DeepseekV3ForCausalLM", "KimiK25ForConditionalGeneration")
FAMILY = Family("deepseek_v3", ARCHITECTURES, read, DeepseekV3Decoder, tensors, DEFAULTS)
