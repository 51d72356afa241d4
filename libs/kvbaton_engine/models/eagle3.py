"""An EAGLE-3 head: from a state at position i and token i + 1, the logits of token i + 2 and a state for i + 1.

At positions that the target has computed, the state is fused from the target's. Past those, it is the head's own.
"""

from kvbaton.model.sharding import Columns
from kvbaton_engine.models.decoder import Decoder
from kvbaton_engine.models.head import Head
from kvbaton_engine.models.ops import Ops, Tensor


def fuse(ops: Ops[Tensor], head: Head) -> dict[str, Tensor]:
    """From the target's captured states, side by side in `hidden`, to one `state`."""
    eps = head.architecture.norm_eps
    width, total = head.captured_width, len(head.captured) * head.captured_width
    hidden = ops.input("hidden", total)
    parts = [hidden]
    if head.fc_norm:
        parts = [ops.columns(hidden, Columns(start, start + width, total)) for start in range(0, total, width)]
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
