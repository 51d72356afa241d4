"""Random DFlash and DSpark heads for the tiny checkpoints, in each published layout.

Their drafts turn on every bit of their KV. With `FOUR_LETTERS` as the bias, many are accepted all the same.
"""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file

from kvbaton_engine.backends.base import Span
from kvbaton_engine.models.registry import load_architecture
from kvbaton_engine.speculative.block import BlockModel
from support import native
from support.heads import random_tensors, reduced_vocabulary

LAYOUTS = ("deepspec", "z-lab", "specforge", "speculators")
LAYER = {
    "model_type": "qwen3",
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "rope_theta": 20000.0,
}
MASK = 7


def make_block_head(
    folder,
    target,
    layout="deepspec",
    *,
    captured=(0, 1),
    block_size=4,
    markov_rank=None,
    confidence=None,
    draft_vocab_size=None,
    layer=None,
    seed=0,
    **settings,
):
    """A head that fits the model in `target`. `captured` names the layers whose inputs it reads.

    It has a Markov head and a confidence head, except in z-lab's layout. `settings` go to the top of its config.
    """
    arch = load_architecture(Path(target))
    layer = LAYER | {"hidden_size": arch.hidden_size, "vocab_size": arch.vocab_size} | (layer or {})
    layer.setdefault("layer_types", ["full_attention"] * layer["num_hidden_layers"])
    rank = (0 if layout == "z-lab" else 24) if markov_rank is None else markov_rank
    confidence = bool(rank) if confidence is None else confidence
    hidden, vocab_size = layer["hidden_size"], layer["vocab_size"]
    outputs = draft_vocab_size or vocab_size

    shapes = _backbone_shapes(layer, len(captured))
    if layout == "deepspec":
        shapes["embed_tokens"] = (vocab_size, hidden)
    if layout == "deepspec" or outputs < vocab_size:
        shapes["lm_head"] = (outputs, hidden)
    if rank:
        shapes |= {"markov_head.markov_w1": (vocab_size, rank), "markov_head.markov_w2": (outputs, rank)}
    if confidence:
        shapes["confidence_head.proj"] = (1, hidden + rank)
    generator = torch.Generator().manual_seed(seed)
    tensors = random_tensors({f"{name}.weight": shape for name, shape in shapes.items()}, generator)
    if rank:
        tensors["markov_head.markov_w1.weight"] *= 4
    if confidence:
        tensors["confidence_head.proj.bias"] = torch.tensor([0.5]).bfloat16()
    tensors |= reduced_vocabulary(outputs, vocab_size, generator)

    heads = {"markov_rank": rank, "markov_head_type": "vanilla", "enable_confidence_head": confidence}
    heads["confidence_head_with_markov"] = confidence and bool(rank)
    flat = layer | {"block_size": block_size, "num_target_layers": arch.layers}
    inputs = {"target_layer_ids": [index - 1 for index in captured], "mask_token_id": MASK}
    config = {
        "deepspec": flat | {"architectures": ["Qwen3DSparkModel"], "num_anchors": 512} | inputs | heads,
        "z-lab": flat | {"architectures": ["DFlashDraftModel"], "dflash_config": inputs},
        "specforge": flat | {"architectures": ["DSparkDraftModel"], "dflash_config": inputs | heads},
        "speculators": {
            "speculators_model_type": "dspark" if rank or confidence else "dflash",
            "transformer_layer_config": layer,
            "aux_hidden_state_layer_ids": list(captured),
            "mask_token_id": MASK,
            "block_size": block_size,
            "draft_vocab_size": outputs,
        }
        | (heads if rank or confidence else {}),
    }[layout]
    if outputs < vocab_size:
        config["draft_vocab_size"] = outputs
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | settings))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def _backbone_shapes(layer, states):
    hidden, inner, size = layer["hidden_size"], layer["intermediate_size"], layer["head_dim"]
    queries, keys = layer["num_attention_heads"] * size, layer["num_key_value_heads"] * size
    parts = {
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "self_attn.q_norm": (size,),
        "self_attn.k_norm": (size,),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    shapes = {f"layers.{n}.{part}": shape for n in range(layer["num_hidden_layers"]) for part, shape in parts.items()}
    return shapes | {"fc": (hidden, states * hidden), "hidden_norm": (hidden,), "norm": (hidden,)}


def dspark(head, **keys):
    """The worker's keys for that head, whose whole block is drafted at every step."""
    return {"speculative_config": {"decoding_type": "DSpark", "speculative_model": str(head), "adaptive": False} | keys}


def dflash(head, **keys):
    return dspark(head, decoding_type="DFlash", **keys)


def draft_natively(head, tokens, hidden, on=None, stale_cache=native.stale_cache):
    """Logits as [draft, draft id], and each draft's confidence if the head has any, for one block.

    `hidden` has the captured states of the positions before the anchor. `tokens` is the anchor and then the drafts, of
    which the Markov and confidence heads take each for the token before the next.
    """
    arch, anchor_at, previous = head.architecture, len(hidden), [int(token) for token in tokens[: head.drafts]]
    length = anchor_at + head.block_size
    kv = [stale_cache(length, 4, len(group.layers), arch.kv_heads, arch.head_dim) for group in arch.cache_groups]
    model, tables = BlockModel(on or native.backend(), head, kv, length), [range(len(region))[::-1] for region in kv]
    model.store_context([Span([0] * anchor_at, 0, tables, 0)], torch.as_tensor(hidden).float().numpy())
    block = Span(previous[:1] + [head.mask_token_id] * (head.block_size - 1), anchor_at, tables, 0)
    states = model.states([block], [len(previous)])
    logits = model.logits(model.base_logits(states), range(len(previous)), previous).values[:, head.token_ids]
    return torch.from_numpy(logits), torch.from_numpy(model.confidences(states, previous)) if head.confidence else None
