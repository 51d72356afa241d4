"""The pre-norm decoder of Llama, split among ranks. A family overrides the steps in which it differs."""

import math
from collections.abc import Sequence
from typing import ClassVar, Generic

from kvbaton.model.architecture import Architecture, Rope
from kvbaton.model.sharding import WHOLE, Columns, Shard
from kvbaton_engine.models.ops import Activation, Experts, HeadNorms, Ops, Tensor
from kvbaton_engine.models.rope import frequencies

EMBEDDING = "model.embed_tokens"


class Decoder(Generic[Tensor]):
    """One pass. Of the residual stream `x`, a rank keeps only its `own` columns."""

    activation: ClassVar[Activation] = "silu"
    norm_offset: ClassVar[float] = 0.0  # added to the weight of every norm

    def __init__(self, ops: Ops[Tensor], arch: Architecture, shard: Shard = WHOLE) -> None:
        self.ops, self.arch, self.shard = ops, arch, shard
        self.own = shard.columns(arch.hidden_size)
        self._angles: dict[Rope, Tensor] = {}

    def forward(self, capture: Sequence[int] = ()) -> dict[str, Tensor]:
        """Gives `logits`, and as `hidden.N` the input of each layer N in `capture`; one past the last is its output.

        Stages before the last send `x` on, with what has been captured so far, and give nothing.
        """
        ops, arch, layers = self.ops, self.arch, self.shard.layers(self.arch)
        captured = {layer: ops.receive(self.own.width) for layer in sorted(set(capture)) if layer < layers.start}
        x = ops.receive(self.own.width) if layers.start else self.embed()  # [tokens, own]
        for layer in layers:
            if layer in capture:
                captured[layer] = x
            name = f"model.layers.{layer}"
            attended = self.attention(name, layer, self.norm(x, f"{name}.input_layernorm"))
            if layer == arch.layers - 1 and arch.layers not in capture:
                # All KV is written, so only the rows that want logits need to go on.
                x, attended = ops.select(x), ops.select(attended)  # [logit rows, ...]
            x = self.o_proj_and_mlp(name, layer, attended, x)
        if layers.stop < arch.layers:
            for states in (*captured.values(), x):
                ops.send(states)
            return {}

        if arch.layers in capture:
            captured[arch.layers], x = x, ops.select(x)
        results = {f"hidden.{layer}": ops.gather(states, arch.hidden_size) for layer, states in captured.items()}
        return results | {"logits": ops.gather(self.lm_head(self.norm(x, "model.norm")), arch.vocab_size)}

    def embed(self) -> Tensor:
        return self.ops.embed(EMBEDDING, self.arch.vocab_size, self.own)

    def norm(self, x: Tensor, name: str) -> Tensor:
        """From [rows, own] to [rows, hidden]."""
        return self.ops.rms_norm(self.ops.gather(x, self.own.total), name, self.arch.norm_eps, self.norm_offset)

    def rope(self, layer: int) -> Rope | None:
        """None for a layer without position embeddings."""
        return self.arch.rope

    def attention_scale(self) -> float:
        return 1 / math.sqrt(self.arch.head_dim)

    def attention(self, name: str, layer: int, normed: Tensor) -> Tensor:
        """From [tokens, hidden] to [tokens, the shard's heads * head_dim]."""
        return self.ops.attend(self.qkv(name, layer, normed), layer, self.attention_scale())

    def qkv(self, name: str, layer: int, normed: Tensor, with_queries: bool = True) -> Tensor:
        """The layer's queries, keys and values, normalised and rotated."""
        ops, arch, name, rope = self.ops, self.arch, f"{name}.self_attn", self.rope(layer)
        if rope and rope not in self._angles:
            self._angles[rope] = ops.angles(frequencies(rope, arch.head_dim), rope.magnitude)
        size, kv_heads = arch.head_dim, self.shard.kv_heads(arch)
        queries = {f"{name}.q_proj": self.shard.columns(arch.heads * size)} if with_queries else {}
        keys = Columns(kv_heads.start * size, kv_heads.stop * size, arch.kv_heads * size)
        qkv = ops.linear(normed, queries | {f"{name}.k_proj": keys, f"{name}.v_proj": keys}, arch.qkv_bias)
        if arch.qk_norm:
            qkv = ops.norm_heads(qkv, HeadNorms(f"{name}.q_norm", f"{name}.k_norm", arch.norm_eps, self.norm_offset))
        return ops.rotate(qkv, self._angles[rope]) if rope else qkv

    def o_proj_and_mlp(self, name: str, layer: int, attended: Tensor, x: Tensor) -> Tensor:
        """The rest of a layer, in which no row reads another. Gives the next `x`."""
        x = self.o_proj(name, attended, residual=x)
        return self.mlp(name, layer, self.norm(x, f"{name}.post_attention_layernorm"), residual=x)

    def o_proj(self, name: str, attended: Tensor, residual: Tensor | None = None) -> Tensor:
        attended = self.ops.gather(attended, self.arch.heads * self.arch.head_dim)
        return self.ops.linear(attended, {f"{name}.self_attn.o_proj": self.own}, self.arch.output_bias, residual)

    def mlp(self, name: str, layer: int, normed: Tensor, residual: Tensor | None = None) -> Tensor:
        """From [rows, hidden] to [rows, own], through the layer's experts if it has any."""
        ops, arch, name = self.ops, self.arch, f"{name}.mlp"
        if (moe := arch.moe) and layer in moe.layers:
            out = ops.moe(normed, Experts(name, moe.experts, moe.top_k, moe.intermediate_size, moe.renormalise))
            return out if residual is None else ops.add(residual, out)
        inner = self.shard.columns(arch.intermediate_size)
        gated = ops.glu(normed, f"{name}.gate_proj", f"{name}.up_proj", inner, arch.mlp_bias, self.activation)
        return ops.linear(ops.gather(gated, inner.total), {f"{name}.down_proj": self.own}, arch.mlp_bias, residual)

    def lm_head(self, normed: Tensor) -> Tensor:
        """This rank's columns of the logits."""
        name = EMBEDDING if self.arch.tied_embeddings else "lm_head"
        logits = self.ops.linear(normed, {name: self.shard.columns(self.arch.vocab_size)})
        return logits if self.arch.logits_scale == 1 else self.ops.scale(logits, self.arch.logits_scale)
