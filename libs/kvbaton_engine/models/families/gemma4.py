"""Gemma 4's text model, alone or inside the multimodal one.

Local layers attend through a window. Global layers have wider heads, a rope of their own, and in the larger models one
projection for both keys and values. In the E models each layer has its own embedding of the token, and the upper layers
keep no KV: they read that of the last layer of their kind below them. Experts, if any, work beside the MLP.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

from kvbaton.model.architecture import Architecture, CacheGroup, Rope
from kvbaton.model.sharding import Columns
from kvbaton.setup_error import SetupError
from kvbaton_engine.models.config import Config
from kvbaton_engine.models.decoder import Decoder
from kvbaton_engine.models.families.gemma3 import rope_sections, with_rope
from kvbaton_engine.models.family import (
    TEXT_MODEL,
    Family,
    read_decoder,
    read_layers,
    read_moe,
    sliding_layers,
    stacked_experts,
    text_or_multimodal,
)
from kvbaton_engine.models.ops import Experts, HeadNorms, Tensor
from kvbaton_engine.models.rope import read_rope
from kvbaton_engine.weights.names import Ignore, Rename, Rule, Vector

DEFAULTS = {
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "sliding_window": 512,
    "tie_word_embeddings": True,
    "hidden_size_per_layer_input": 256,
}
# The 12B model differs from the others in how it takes images and sound, and so has a `model_type` of its own.
UNIFIED_DEFAULTS = DEFAULTS | {
    "max_position_embeddings": 262144,
    "sliding_window": 1024,
    "hidden_size_per_layer_input": 0,
}
_ROPES: dict[str, dict[str, Any]] = {
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


@dataclass(frozen=True, kw_only=True)
class Gemma4(Architecture):
    """`kv_heads`, `head_dim` and `rope` are those of the local layers."""

    local_layers: tuple[int, ...]
    global_kv_heads: int
    global_head_dim: int
    global_rope: Rope
    keys_are_values: bool  # in global layers, before their norms and the rotation
    first_borrower: int  # the first layer that keeps no KV, or `layers`
    double_wide_mlp: bool  # in the layers that keep no KV
    per_layer_size: int  # of each layer's own embedding; 0 if there are none
    per_layer_vocab_size: int

    @property
    def cache_groups(self) -> tuple[CacheGroup, ...]:
        groups = (self.group(local=False), self.group(local=True))
        return tuple(group for group in groups if group.layers)

    def group(self, local: bool) -> CacheGroup:
        layers = [layer for layer in range(self.layers) if (layer in self.local_layers) == local]
        keepers = tuple(layer for layer in layers if layer < self.first_borrower)
        borrowers = tuple(layers[len(keepers) :])
        if local:
            window = self.sliding.window if self.sliding else None
            return CacheGroup(keepers, window, self.kv_heads, self.head_dim, borrowers)
        return CacheGroup(keepers, None, self.global_kv_heads, self.global_head_dim, borrowers)

    @property
    def split_widths(self) -> tuple[int, ...]:
        return *super().split_widths, self.per_layer_size or self.hidden_size


def read(config: Config) -> Gemma4:
    config.require("use_bidirectional_attention", "vision")  # which is only among an image's tokens
    layers, window = read_layers(config), config.count("sliding_window")
    local_layers = tuple(n for n in sliding_layers(config, window, lambda n: (n + 1) % 6 != 0) if n != layers[-1])
    ropes, bias = rope_sections(config) or _ROPES, config.flag("attention_bias")
    config.require("rope_scaling", config.get("rope_parameters"))
    read_here = ("use_bidirectional_attention", "final_logit_softcapping", "per_layer_config", "layer_types")
    common = read_decoder(
        with_rope(config, ropes.get("sliding_attention", {})).updated(dict.fromkeys(read_here)),
        qkv_bias=bias,
        output_bias=bias,
        qk_norm=True,
        activation=("hidden_activation", "gelu_pytorch_tanh"),
        window=window,
        slides=local_layers.__contains__,
    )
    if config.get("final_logit_softcapping") is not None:
        common = replace(common, soft_cap=config.number("final_logit_softcapping"))
    if config.flag("enable_moe_block"):
        moe = read_moe(config, layers, config.count("moe_intermediate_size"), top_k="top_k_experts")
        common = replace(common, moe=moe)
    global_kv_heads, global_head_dim = _read_global_heads(config, common, local_layers)
    per_layer_size = config.head_size("hidden_size_per_layer_input") if config.get("hidden_size_per_layer_input") else 0
    arch = Gemma4(
        **vars(common),
        local_layers=local_layers,
        global_kv_heads=global_kv_heads,
        global_head_dim=global_head_dim,
        global_rope=read_rope(with_rope(config, ropes.get("full_attention", {})), global_head_dim),
        keys_are_values=config.flag("attention_k_eq_v"),
        first_borrower=len(layers) - config.count("num_kv_shared_layers", 0, least=0, most=len(layers)),
        double_wide_mlp=config.flag("use_double_wide_mlp"),
        per_layer_size=per_layer_size,
        per_layer_vocab_size=per_layer_size and config.count("vocab_size_per_layer_input", 262144, common.vocab_size),
    )
    if any(group.borrowers and not group.layers for group in (arch.group(True), arch.group(False))):
        raise SetupError("num_kv_shared_layers leaves a type of layer with no KV to share")
    return arch


def _read_global_heads(config: Config, local: Architecture, local_layers: tuple[int, ...]) -> tuple[int, int]:
    """The global layers' KV heads and head size, from the published configs' two keys or from `per_layer_config`."""
    heads_key, size_key, size = "num_global_key_value_heads", "global_head_dim", 512
    if "per_layer_config" in config.values:
        listed = {key.lstrip("0") or "0": own for key, own in config.section("per_layer_config").items() if own}
        own = Config(listed).section(str(local.layers - 1))
        alike = {str(layer): own for layer in range(local.layers) if own and layer not in local_layers}
        heads_key, size_key, size = "num_key_value_heads", "head_dim", local.head_dim
        if listed != alike or own.keys() - {heads_key, size_key}:
            raise SetupError(f"per_layer_config may only give all global layers one {size_key} and one {heads_key}")
        config = Config(own)
    elif not config.flag("attention_k_eq_v"):
        config = config.updated({heads_key: None})
    if local.heads % (kv_heads := config.count(heads_key, local.kv_heads)):
        raise SetupError(f"num_attention_heads ({local.heads}) is not a multiple of {heads_key} ({kv_heads})")
    return kv_heads, config.head_size(size_key, size)


def tensors(arch: Architecture) -> list[Rule]:
    assert isinstance(arch, Gemma4)
    borrowers = range(arch.first_borrower, arch.layers)
    return [
        *TEXT_MODEL,
        # Checkpoints have these, though nothing reads them.
        *(Ignore(f"layers.{n}.self_attn.{part}") for n in borrowers for part in ("k_proj", "v_proj", "k_norm")),
        Rename("router.proj", "mlp.router"),
        Rename("router.scale", "router_norm.weight"),
        Rename("experts", "mlp.experts"),
        *stacked_experts(arch),
    ]


class Gemma4Decoder(Decoder[Tensor]):
    arch: Gemma4
    activation = "gelu_tanh"
    _per_layer_inputs: Tensor | None = None

    def embed(self) -> Tensor:
        return self.ops.scale(super().embed(), math.sqrt(self.arch.hidden_size))

    def rope(self, layer: int) -> Rope:
        return self.arch.rope if layer in self.arch.local_layers else self.arch.global_rope

    def attended_width(self, layer: int) -> int:
        return self.arch.heads * self.arch.group(layer in self.arch.local_layers).head_dim

    def attention(self, name: str, layer: int, normed: Tensor) -> Tensor:
        """Scores are not scaled, and values are normalised with no weight."""
        ops, arch, name, local = self.ops, self.arch, f"{name}.self_attn", layer in self.arch.local_layers
        group, queries = arch.group(local), self.shard.columns(self.attended_width(layer))
        size, angles = group.head_dim, self.angles(self.rope(layer), group.head_dim)
        if layer in group.borrowers:
            q = ops.linear(normed, {f"{name}.q_proj": queries}, arch.qkv_bias)
            q = ops.rms_norm(q, f"{name}.q_norm", arch.norm_eps, head_dim=size)
            return ops.attend_shared(ops.rotate(q, self.live_rows(angles)), group.layers[-1], scale=1.0)

        keys = self.shard.kv_columns(group)
        qk = ops.linear(normed, {f"{name}.q_proj": queries, f"{name}.k_proj": keys}, arch.qkv_bias)
        if arch.keys_are_values and not local:
            v = ops.columns(qk, Columns(queries.width, queries.width + keys.width, queries.width + keys.width))
        else:
            v = ops.linear(normed, {f"{name}.v_proj": keys}, arch.qkv_bias)
        qkv = ops.concat([qk, ops.rms_norm(v, None, arch.norm_eps, head_dim=size)])
        qkv = ops.norm_heads(qkv, HeadNorms(f"{name}.q_norm", f"{name}.k_norm", arch.norm_eps))
        return ops.attend(ops.rotate(qkv, angles), layer, scale=1.0)

    def o_proj_and_mlp(self, name: str, layer: int, attended: Tensor, x: Tensor) -> Tensor:
        ops = self.ops
        x = self.add_normed(x, self.o_proj(name, layer, attended), f"{name}.post_attention_layernorm")
        branch = self._feed_forward(name, layer, ops.gather(x, self.own.total))
        x = self.add_normed(x, branch, f"{name}.post_feedforward_layernorm")
        if self.arch.per_layer_size:
            x = self.add_normed(x, self._per_layer_branch(name, layer, x), f"{name}.post_per_layer_input_norm")
        return ops.scale(x, Vector.of(f"{name}.layer_scalar", 1))

    def lm_head(self, normed: Tensor) -> Tensor:
        logits = super().lm_head(normed)
        return self.ops.soft_cap(logits, self.arch.soft_cap) if self.arch.soft_cap else logits

    def _feed_forward(self, name: str, layer: int, x: Tensor) -> Tensor:
        """The MLP, plus the experts if there are any. `x` has all its columns, not only this rank's."""
        ops, arch = self.ops, self.arch
        width = arch.intermediate_size * (2 if arch.double_wide_mlp and layer >= arch.first_borrower else 1)
        dense = self.gated_mlp(f"{name}.mlp", self.norm(x, f"{name}.pre_feedforward_layernorm"), width)
        if not (moe := arch.moe):
            return dense
        logits = ops.linear(self.norm(x, f"{name}.router_norm"), {f"{name}.mlp.router": moe.experts})
        logits = ops.scale(logits, 1 / math.sqrt(arch.hidden_size))
        scales = Vector.of(f"{name}.router.per_expert_scale", moe.experts)
        experts = Experts(
            f"{name}.mlp", moe.experts, moe.top_k, moe.intermediate_size, True, self.activation, scales=scales
        )
        routed = ops.moe(self.norm(x, f"{name}.pre_feedforward_layernorm_2"), experts, logits)
        dense = self.norm(dense, f"{name}.post_feedforward_layernorm_1")
        return ops.add(dense, self.norm(routed, f"{name}.post_feedforward_layernorm_2"))

    def _per_layer_branch(self, name: str, layer: int, x: Tensor) -> Tensor:
        ops, layers, own = self.ops, self.shard.layers(self.arch), self.shard.columns(self.arch.per_layer_size)
        if self._per_layer_inputs is None:
            self._per_layer_inputs = self._make_per_layer_inputs()
        start = layers.index(layer) * own.total
        given = ops.columns(
            self._per_layer_inputs, Columns(start + own.start, start + own.stop, len(layers) * own.total)
        )
        gate = ops.linear(ops.gather(x, self.own.total), {f"{name}.per_layer_input_gate": own})
        gated = ops.gather(ops.gate(self.live_rows(given), gate, self.activation), own.total)
        return ops.linear(gated, {f"{name}.per_layer_projection": self.own})

    def _make_per_layer_inputs(self) -> Tensor:
        """The per-layer embeddings of this stage, side by side.

        They depend on the token alone, so no stage sends them.
        """
        ops, arch, layers, size = self.ops, self.arch, self.shard.layers(self.arch), self.arch.per_layer_size
        share, first = self.shard.columns(len(layers) * size), layers.start * size
        own = Columns(first + share.start, first + share.stop, arch.layers * size)
        embedded = ops.gather(ops.embed("model.embed_tokens_per_layer", arch.per_layer_vocab_size, own), share.total)
        projected = ops.linear(ops.gather(self.embed(), arch.hidden_size), {"model.per_layer_model_projection": own})
        projected = ops.gather(ops.scale(projected, 1 / math.sqrt(arch.hidden_size)), share.total)
        projected = ops.rms_norm(projected, "model.per_layer_projection_norm", arch.norm_eps, head_dim=size)
        return ops.scale(ops.add(projected, ops.scale(embedded, math.sqrt(size))), math.sqrt(0.5))


FAMILY = Family("gemma4_text", text_or_multimodal("Gemma4"), read, Gemma4Decoder, tensors, DEFAULTS)
UNIFIED = Family(
    "gemma4_unified_text", text_or_multimodal("Gemma4Unified"), read, Gemma4Decoder, tensors, UNIFIED_DEFAULTS
)
