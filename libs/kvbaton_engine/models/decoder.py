"""The pre-norm decoder of Llama, split among ranks. A family overrides the steps in which it differs."""

import math
from collections.abc import Sequence
from typing import ClassVar, Generic

from kvbaton.model.architecture import Architecture, Rope
from kvbaton.model.sharding import WHOLE, Shard
from kvbaton_engine.models.ops import Activation, Experts, HeadNorms, Ops, Tensor
from kvbaton_engine.models.rope import frequencies

EMBEDDING, FINAL_NORM = "model.embed_tokens", "model.norm"


class Decoder(Generic[Tensor]):
    """One forward pass. Each tensor-parallel rank keeps only its `own` columns of the residual stream `x`."""

    activation: ClassVar[Activation] = "silu"
    norm_offset: ClassVar[float] = 0.0  # added to the weight of every norm

    def __init__(self, ops: Ops[Tensor], arch: Architecture, shard: Shard = WHOLE) -> None:
        self.ops, self.arch, self.shard = ops, arch, shard
        self.own = shard.columns(arch.hidden_size)
        self._angles: dict[tuple[Rope, int], Tensor] = {}
        self._selected = False

    def forward(self, capture: Sequence[int] = ()) -> dict[str, Tensor]:
        """Gives `logits`, and as `hidden.N` the input of each layer N in `capture`; one past the last is its output.

        Stages before the last send `x` on, with what has been captured so far, and give nothing.
        """
        ops, arch, layers = self.ops, self.arch, self.shard.layers(self.arch)
        captured = {layer: ops.receive(self.own.width) for layer in sorted(set(capture)) if layer < layers.start}
        x = ops.receive(self.own.width) if layers.start else self.embed()  # [tokens, own]
        # Past the last layer that writes to a cache or is captured, only the rows that want logits need to go on.
        last_with_all_rows = max(*(group.layers[-1] for group in arch.cache_groups), *capture, 0)
        for layer in layers:
            if layer in capture:
                captured[layer] = x
            name = f"model.layers.{layer}"
            attended = self.attention(name, layer, self.norm(x, f"{name}.input_layernorm"))
            if layer == last_with_all_rows:
                x, attended, self._selected = ops.select(x), ops.select(attended), True  # [logit rows, ...]
            x = self.o_proj_and_mlp(name, layer, attended, x)
        if layers.stop < arch.layers:
            for states in (*captured.values(), x):
                ops.send(states)
            return {}

        if arch.layers in capture:
            captured[arch.layers], x = x, ops.select(x)
        results = {f"hidden.{layer}": ops.gather(states, arch.hidden_size) for layer, states in captured.items()}
        return results | {"logits": ops.gather(self.lm_head(self.norm(x, FINAL_NORM)), arch.vocab_size)}

    def embed(self) -> Tensor:
        return self.ops.embed(EMBEDDING, self.arch.vocab_size, self.own)

    def norm(self, x: Tensor, name: str) -> Tensor:
        """From [rows, own] to [rows, hidden]."""
        return self.ops.rms_norm(self.ops.gather(x, self.own.total), name, self.arch.norm_eps, self.norm_offset)

    def add_normed(self, x: Tensor, branch: Tensor, norm: str) -> Tensor:
        return self.ops.add(x, self.ops.columns(self.norm(branch, norm), self.own))

    def plus(self, x: Tensor, residual: Tensor | None) -> Tensor:
        return x if residual is None else self.ops.add(residual, x)

    def live_rows(self, x: Tensor) -> Tensor:
        """Keeps only the rows of `x` that the residual stream still has: all of them, or by now only the logit rows."""
        return self.ops.select(x) if self._selected else x

    def angles(self, rope: Rope, head_dim: int) -> Tensor:
        if (rope, head_dim) not in self._angles:
            self._angles[rope, head_dim] = self.ops.angles(frequencies(rope, head_dim), rope.magnitude)
        return self._angles[rope, head_dim]

    def rope(self, layer: int) -> Rope | None:
        """None for a layer without position embeddings."""
        return self.arch.rope

    def attention_scale(self) -> float:
        return 1 / math.sqrt(self.arch.head_dim)

    def attended_width(self, layer: int) -> int:
        """The width of what `attention` returns, summed over all ranks."""
        return self.arch.heads * self.arch.head_dim

    def attention(self, name: str, layer: int, normed: Tensor) -> Tensor:
        """From [tokens, hidden] to [tokens, the shard's heads * head_dim]."""
        return self.ops.attend(self.qkv(name, layer, normed), layer, self.attention_scale())

    def qkv(self, name: str, layer: int, normed: Tensor, with_queries: bool = True) -> Tensor:
        """The layer's queries, keys and values, normalised and rotated."""
        ops, arch, name, rope = self.ops, self.arch, f"{name}.self_attn", self.rope(layer)
        angles, keys = self.angles(rope, arch.head_dim) if rope else None, self.shard.kv_columns(arch)
        queries = {f"{name}.q_proj": self.shard.columns(arch.heads * arch.head_dim)} if with_queries else {}
        qkv = ops.linear(normed, queries | {f"{name}.k_proj": keys, f"{name}.v_proj": keys}, arch.qkv_bias)
        if arch.qk_norm:
            qkv = ops.norm_heads(qkv, HeadNorms(f"{name}.q_norm", f"{name}.k_norm", arch.norm_eps, self.norm_offset))
        return qkv if angles is None else ops.rotate(qkv, angles)

    def o_proj_and_mlp(self, name: str, layer: int, attended: Tensor, x: Tensor) -> Tensor:
        """The rest of a layer, in which no row reads another. Gives the next `x`."""
        x = self.o_proj(name, layer, attended, residual=x)
        return self.mlp(name, layer, self.norm(x, f"{name}.post_attention_layernorm"), residual=x)

    def o_proj(self, name: str, layer: int, attended: Tensor, residual: Tensor | None = None) -> Tensor:
        attended = self.ops.gather(attended, self.attended_width(layer))
        return self.ops.linear(attended, {f"{name}.self_attn.o_proj": self.own}, self.arch.output_bias, residual)

    def mlp(self, name: str, layer: int, normed: Tensor, residual: Tensor | None = None) -> Tensor:
        """From [rows, hidden] to [rows, own], through the layer's experts if it has any."""
        if (moe := self.arch.moe) and layer in moe.layers:
            experts = Experts(f"{name}.mlp", moe.experts, moe.top_k, moe.intermediate_size, moe.renormalise)
            return self.mixture(normed, experts, residual)
        return self.gated_mlp(f"{name}.mlp", normed, self.arch.intermediate_size, residual)

    def mixture(self, normed: Tensor, experts: Experts, residual: Tensor | None) -> Tensor:
        return self.plus(self.ops.moe(normed, experts), residual)

    def gated_mlp(self, name: str, normed: Tensor, width: int, residual: Tensor | None = None) -> Tensor:
        ops, bias, inner = self.ops, self.arch.mlp_bias, self.shard.columns(width)
        gated = ops.glu(normed, f"{name}.gate_proj", f"{name}.up_proj", inner, bias, self.activation)
        return ops.linear(ops.gather(gated, width), {f"{name}.down_proj": self.own}, bias, residual)

    def lm_head(self, normed: Tensor) -> Tensor:
        """This rank's columns of the logits."""
        name = EMBEDDING if self.arch.tied_embeddings else "lm_head"
        logits = self.ops.linear(normed, {name: self.shard.columns(self.arch.vocab_size)})
        return logits if self.arch.logits_scale == 1 else self.ops.scale(logits, self.arch.logits_scale)
