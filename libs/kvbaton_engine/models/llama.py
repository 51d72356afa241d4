"""Llama, and Qwen2 and Qwen3, which differ from it only in biases and in norms over heads."""

from collections.abc import Sequence

from kvbaton.architecture import Architecture
from kvbaton_engine.models.ops import HeadNorms, Ops, Tensor
from kvbaton_engine.models.rope import frequencies

EMBEDDING = "model.embed_tokens"


def llama(ops: Ops[Tensor], arch: Architecture, capture: Sequence[int] = ()) -> dict[str, Tensor]:
    """Gives `logits`, and as `hidden.N` the input of each layer N in `capture`; one past the last is its output."""
    results = {}
    x = ops.embed(EMBEDDING, arch.vocab_size, arch.hidden_size)  # [tokens, hidden]
    angles = ops.angles(frequencies(arch.rope, arch.head_dim))
    for layer in range(arch.layers):
        if layer in capture:
            results[f"hidden.{layer}"] = x
        name = f"model.layers.{layer}"
        attended = attend(ops, arch, name, ops.rms_norm(x, f"{name}.input_layernorm", arch.norm_eps), angles, layer)
        if layer == arch.layers - 1 and arch.layers not in capture:
            # All KV is written, so the other rows have nothing more to give.
            x, attended = ops.select(x), ops.select(attended)  # [logit rows, ...]
        x = mix(ops, arch, name, attended, x)
    if arch.layers in capture:
        results[f"hidden.{arch.layers}"], x = x, ops.select(x)
    x = ops.rms_norm(x, "model.norm", arch.norm_eps)
    results["logits"] = ops.linear(x, {EMBEDDING if arch.tied_embeddings else "lm_head": arch.vocab_size})
    return results


def attend(ops: Ops[Tensor], arch: Architecture, name: str, x: Tensor, angles: Tensor, layer: int) -> Tensor:
    """The first half of a layer, from its normed input to [tokens, heads * head_dim]."""
    name = f"{name}.self_attn"
    heads = {"q_proj": arch.heads, "k_proj": arch.kv_heads, "v_proj": arch.kv_heads}
    qkv = ops.linear(x, {f"{name}.{part}": count * arch.head_dim for part, count in heads.items()}, arch.qkv_bias)
    norms = HeadNorms(f"{name}.q_norm", f"{name}.k_norm", arch.norm_eps) if arch.qk_norm else None
    return ops.attention(qkv, angles, layer, norms)


def mix(ops: Ops[Tensor], arch: Architecture, name: str, attended: Tensor, residual: Tensor) -> Tensor:
    """The second half, in which each row is on its own: the output projection and the MLP."""
    x = ops.linear(attended, {f"{name}.self_attn.o_proj": arch.hidden_size}, arch.output_bias, residual)
    normed = ops.rms_norm(x, f"{name}.post_attention_layernorm", arch.norm_eps)
    gated = ops.swiglu(normed, f"{name}.mlp.gate_proj", f"{name}.mlp.up_proj", arch.intermediate_size, arch.mlp_bias)
    return ops.linear(gated, {f"{name}.mlp.down_proj": arch.hidden_size}, arch.mlp_bias, x)
