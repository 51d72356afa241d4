"""Random EAGLE-3 heads for the tiny checkpoints, in both published layouts.

Their drafts turn on every bit of their KV. With `FOUR_LETTERS` as the bias, many are accepted all the same.
"""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file

from kvbaton_engine.backends.base import Span
from kvbaton_engine.speculative.eagle3 import Eagle3Model
from support.answers import LETTERS
from support.native import backend, stale_cache
from support.tiny_tokenizer import VOCAB_SIZE

LAYER = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 72,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": VOCAB_SIZE,
    "max_position_embeddings": 32,  # as in published heads, less than they are used for
    "rms_norm_eps": 1e-5,
    "rope_theta": 20000.0,
}


def make_head(
    folder, layout="speculators", captured=(0, 1), draft_vocab_size=500, layer=None, embedding=False, seed=0, **settings
):
    """`captured` names the layers whose inputs it reads; with None, its config leaves that to the default."""
    layer = LAYER | (layer or {})
    generator = torch.Generator().manual_seed(seed)
    shapes = _shapes(layer, len(captured or "abc"), draft_vocab_size, embedding, settings)
    if layout == "original":
        shapes = {name.replace("layers.0", "midlayer"): shape for name, shape in shapes.items()}
    tensors = random_tensors(shapes, generator) | reduced_vocabulary(draft_vocab_size, layer["vocab_size"], generator)

    if layout == "original":
        config = layer | {"architectures": ["LlamaForCausalLMEagle3"]}
        if captured:
            config["eagle_config"] = {"eagle_aux_hidden_state_layer_ids": [index - 1 for index in captured]}
    else:
        config = {"speculators_model_type": "eagle3", "transformer_layer_config": layer}
        config["eagle_aux_hidden_state_layer_ids"] = captured
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | {"draft_vocab_size": draft_vocab_size} | settings))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def random_tensors(shapes, generator):
    noise = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    return {name: (1 + 0.2 * x if x.ndim == 1 else 1.4 * x / x.shape[1] ** 0.5).bfloat16() for name, x in noise.items()}


def reduced_vocabulary(size, vocab_size, generator):
    """`d2t` and `t2d` for that many tokens, among which are `LETTERS`."""
    if size >= vocab_size:
        return {}
    others = 100 + torch.randperm(vocab_size - 100, generator=generator)
    ids = torch.cat([torch.tensor(list(LETTERS)), others])[:size].sort().values
    return {"d2t": ids - torch.arange(size), "t2d": torch.zeros(vocab_size, dtype=torch.bool).index_fill(0, ids, True)}


def _shapes(layer, states, draft_vocab_size, embedding, settings):
    hidden, inner, size = layer["hidden_size"], layer["intermediate_size"], layer["head_dim"]
    queries, keys = layer["num_attention_heads"] * size, layer["num_key_value_heads"] * size
    read = settings.get("target_hidden_size", hidden)
    shapes = {"fc": (hidden, states * read), "norm": (hidden,), "lm_head": (draft_vocab_size, hidden)}
    shapes["layers.0.hidden_norm"] = (hidden,)
    for index in range(layer["num_hidden_layers"]):
        inputs = hidden if index else 2 * hidden
        parts = {
            "input_layernorm": (hidden,),
            "post_attention_layernorm": (hidden,),
            "self_attn.q_proj": (queries, inputs),
            "self_attn.k_proj": (keys, inputs),
            "self_attn.v_proj": (keys, inputs),
            "self_attn.o_proj": (hidden, queries),
            "mlp.gate_proj": (inner, hidden),
            "mlp.up_proj": (inner, hidden),
            "mlp.down_proj": (hidden, inner),
        }
        if layer["model_type"] == "qwen3":
            parts |= {"self_attn.q_norm": (size,), "self_attn.k_norm": (size,)}
        shapes |= {f"layers.{index}.{part}": shape for part, shape in parts.items()}
    if embedding:
        shapes["embed_tokens"] = (layer["vocab_size"], hidden)
    if settings.get("norm_before_fc"):
        shapes["input_norm"] = (states * read,)
    if settings.get("fc_norm"):
        shapes |= {f"fc_norm.{index}": (read,) for index in range(states)}
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def eagle3(head, width=3, **keys):
    keys = {"decoding_type": "Eagle3", "speculative_model": str(head), "max_draft_len": width} | keys
    return {"speculative_config": {"adaptive": False} | keys}


def unroll_natively(head, tokens, hidden, steps):
    """[step, position, draft id]: the logits after each position, as the head goes on alone with the true tokens.

    `tokens[i]` is the one after the state `hidden[i]`, and there are `steps - 1` more of them than states.
    """
    arch = head.architecture
    kv = stale_cache(len(tokens), 4, arch.layers, arch.kv_heads, arch.head_dim)
    model, blocks = Eagle3Model(backend(), head, [kv], 1), range(len(kv))
    result = torch.empty(steps, len(hidden), len(head.token_ids))
    for position, row in enumerate(hidden.float().numpy()):
        state = model.fuse([Span([0], 0, [blocks], 0)], row[None])
        for step in range(steps):
            logits, state = model.forward([Span([int(tokens[position + step])], position + step, [blocks], 1)], state)
            result[step, position] = torch.from_numpy(logits.values[0, head.token_ids])
    return result
