"""Llama, and Qwen2 and Qwen3, which differ from it only in biases and in norms over heads."""

from collections.abc import Sequence

from kvbaton.model.architecture import Architecture
from kvbaton.model.sharding import WHOLE, Columns, Shard
from kvbaton_engine.models.ops import HeadNorms, Ops, Tensor
from kvbaton_engine.models.rope import frequencies

EMBEDDING = "model.embed_tokens"


def llama(ops: Ops[Tensor], arch: Architecture, capture: Sequence[int] = (), shard: Shard = WHOLE) -> dict[str, Tensor]:
    """Gives `logits`, and as `hidden.N` the input of each layer N in `capture`; one past the last is its output.

    Of the residual stream `x`, a rank keeps only its own columns. Stages before the last send theirs on, with what
    has been captured so far, and give nothing.
    """
    layers, own = shard.layers(arch), shard.columns(arch.hidden_size)
    captured = {layer: ops.receive(own.width) for layer in sorted(set(capture)) if layer < layers.start}
    x = ops.receive(own.width) if layers.start else ops.embed(EMBEDDING, arch.vocab_size, own)  # [tokens, own]
    angles = ops.angles(frequencies(arch.rope, arch.head_dim))
    for layer in layers:
        if layer in capture:
            captured[layer] = x
        name = f"model.layers.{layer}"
        normed = ops.rms_norm(ops.gather(x, arch.hidden_size), f"{name}.input_layernorm", arch.norm_eps)
        attended = attend(ops, arch, name, normed, angles, layer, shard)
        if layer == arch.layers - 1 and arch.layers not in capture:
            # All KV is written, so the other rows have nothing more to give.
            x, attended = ops.select(x), ops.select(attended)  # [logit rows, ...]
        x = mix(ops, arch, name, attended, x, shard)
    if layers.stop < arch.layers:
        for states in (*captured.values(), x):
            ops.send(states)
        return {}

    if arch.layers in capture:
        captured[arch.layers], x = x, ops.select(x)
    results = {f"hidden.{layer}": ops.gather(states, arch.hidden_size) for layer, states in captured.items()}
    x = ops.rms_norm(ops.gather(x, arch.hidden_size), "model.norm", arch.norm_eps)
    logits = ops.linear(x, {EMBEDDING if arch.tied_embeddings else "lm_head": shard.columns(arch.vocab_size)})
    return results | {"logits": ops.gather(logits, arch.vocab_size)}


def attend(
    ops: Ops[Tensor], arch: Architecture, name: str, x: Tensor, angles: Tensor, layer: int, shard: Shard = WHOLE
) -> Tensor:
    """The first half of a layer, from its normed input to [tokens, the shard's heads * head_dim]."""
    name, size, heads = f"{name}.self_attn", arch.head_dim, shard.kv_heads(arch)
    queries = shard.columns(arch.heads * size)
    keys = Columns(heads.start * size, heads.stop * size, arch.kv_heads * size)
    qkv = ops.linear(x, {f"{name}.q_proj": queries, f"{name}.k_proj": keys, f"{name}.v_proj": keys}, arch.qkv_bias)
    norms = HeadNorms(f"{name}.q_norm", f"{name}.k_norm", arch.norm_eps) if arch.qk_norm else None
    return ops.attention(qkv, angles, layer, norms)


def mix(
    ops: Ops[Tensor], arch: Architecture, name: str, attended: Tensor, residual: Tensor, shard: Shard = WHOLE
) -> Tensor:
    """The second half, in which each row is on its own: the output projection and the MLP."""
    own, inner = shard.columns(arch.hidden_size), shard.columns(arch.intermediate_size)
    attended = ops.gather(attended, arch.heads * arch.head_dim)
    x = ops.linear(attended, {f"{name}.self_attn.o_proj": own}, arch.output_bias, residual)
    normed = ops.rms_norm(ops.gather(x, own.total), f"{name}.post_attention_layernorm", arch.norm_eps)
    gated = ops.swiglu(normed, f"{name}.mlp.gate_proj", f"{name}.mlp.up_proj", inner, arch.mlp_bias)
    return ops.linear(ops.gather(gated, inner.total), {f"{name}.mlp.down_proj": own}, arch.mlp_bias, x)
