"""An EAGLE-3 head: from a state at position i and token i + 1, the logits of token i + 2 and a state for i + 1.

The state is the target's, fused, where the target has been; past that, it is the head's own.
"""

from kvbaton_engine.models.decoder import Decoder
from kvbaton_engine.models.head import Head
from kvbaton_engine.models.ops import Ops, Tensor


def fuse(ops: Ops[Tensor], head: Head) -> dict[str, Tensor]:
    """From the target's `hidden.N` for each captured N, to one `state`."""
    eps = head.architecture.norm_eps
    parts = [ops.input(f"hidden.{layer}", head.captured_width) for layer in head.captured]
    if head.fc_norm:
        parts = [ops.rms_norm(part, f"fc_norm.{index}", eps) for index, part in enumerate(parts)]
    x = ops.concat(parts)  # [tokens, captured * width]
    if head.norm_before_fc:
        x = ops.rms_norm(x, "input_norm", eps)
    return {"state": ops.linear(x, {"fc": head.architecture.hidden_size}, "fc.bias" in head.checkpoint.tensors)}


def eagle3(ops: Ops[Tensor], head: Head) -> dict[str, Tensor]:
    """From each token's `state`, to `logits` over the draft vocabulary and the next `state`, for the logit rows."""
    arch, name = head.architecture, head.first_layer
    decoder = Decoder(ops, arch)
    state = ops.input("state", arch.hidden_size)
    embedded = ops.embed(head.embedding, arch.vocab_size, arch.hidden_size)
    normed_state = ops.rms_norm(state, f"{name}.hidden_norm", arch.norm_eps)
    normed = ops.concat([ops.rms_norm(embedded, f"{name}.input_layernorm", arch.norm_eps), normed_state])
    x = normed_state if head.norm_before_residual else state
    for layer in range(arch.layers):
        if layer:
            name = f"layers.{layer}"
            normed = ops.rms_norm(x, f"{name}.input_layernorm", arch.norm_eps)
        attended = decoder.attention(name, layer, normed)
        if layer == arch.layers - 1:
            x, attended = ops.select(x), ops.select(attended)  # [logit rows, ...]
        x = decoder.o_proj_and_mlp(name, layer, attended, x)
    normed = ops.rms_norm(x, "norm", arch.norm_eps)
    return {"logits": ops.linear(normed, {"lm_head": len(head.token_ids)}), "state": normed if head.norm_output else x}
