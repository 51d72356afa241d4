"""A DFlash or DSpark head: from the newest token and some masks after it, all of a block's drafts in one pass.

Its layers attend to context KV, which is made from the target's states at each position before the block.
"""

from kvbaton_engine.models.block_head import CONFIDENCE, MARKOV_IN, MARKOV_OUT, BlockHead
from kvbaton_engine.models.decoder import Decoder
from kvbaton_engine.models.ops import Ops, Tensor


def context(ops: Ops[Tensor], head: BlockHead) -> dict[str, Tensor]:
    """Writes every layer's KV from the target's captured states, which are side by side in `hidden`."""
    arch = head.architecture
    decoder = Decoder(ops, arch)
    hidden = ops.input("hidden", len(head.captured) * head.captured_width)
    fused = decoder.norm(ops.linear(hidden, {"fc": arch.hidden_size}), "hidden_norm")
    for layer in range(arch.layers):
        ops.store_kv(decoder.qkv(f"layers.{layer}", layer, fused, with_queries=False), layer)
    return {}


def backbone(ops: Ops[Tensor], head: BlockHead) -> dict[str, Tensor]:
    """Each span is one block. Gives each of its rows' `state`, after the final norm."""
    arch = head.architecture
    decoder = Decoder(ops, arch)
    x = ops.embed(head.embedding, arch.vocab_size, arch.hidden_size)
    if head.embedding_scale != 1:
        x = ops.scale(x, head.embedding_scale)
    for layer in range(arch.layers):
        name = f"layers.{layer}"
        qkv = decoder.qkv(name, layer, decoder.norm(x, f"{name}.input_layernorm"))
        attended = ops.attend(qkv, layer, decoder.attention_scale(), causal=layer in head.causal_layers)
        x = decoder.o_proj_and_mlp(name, layer, attended, x)
    return {"state": decoder.norm(x, "norm")}


def lm_head(ops: Ops[Tensor], head: BlockHead) -> dict[str, Tensor]:
    """From each `state`, to `logits` over the draft vocabulary."""
    arch = head.architecture
    logits = ops.linear(ops.input("state", arch.hidden_size), {head.lm_head: len(head.token_ids)})
    return {"logits": logits if arch.logits_scale == 1 else ops.scale(logits, arch.logits_scale)}


def markov(ops: Ops[Tensor], head: BlockHead) -> dict[str, Tensor]:
    """The Markov head: maps each token to a bias on the `logits` of the draft after it."""
    embedded = ops.embed(MARKOV_IN, head.architecture.vocab_size, head.markov_rank)
    return {"logits": ops.linear(embedded, {MARKOV_OUT: len(head.token_ids)})}


def confidence(ops: Ops[Tensor], head: BlockHead) -> dict[str, Tensor]:
    """From a draft's `state` and the token before it, to the `log_odds` that it is accepted if all before it are."""
    parts = [ops.input("state", head.architecture.hidden_size)]
    if head.confidence_with_markov:
        parts.append(ops.embed(MARKOV_IN, head.architecture.vocab_size, head.markov_rank))
    return {"log_odds": ops.linear(ops.concat(parts), {CONFIDENCE: 1}, bias=True)}
