"""A block head's logits and confidences, against its arithmetic written out in fp64."""

import json
import math

import pytest
import torch
from safetensors.torch import load_file

from kvbaton_engine.models.block_head import BlockHead
from support import cuda, native
from support.answers import ids
from support.block_heads import LAYER, MASK, draft_natively, make_block_head

WINDOW = 9
SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": WINDOW}
MARKOV = {"markov_rank": 24, "confidence_head_with_markov": True}
# How each head is made; the row of its first draft; and whether its first layer is causal, if that layer slides.
HEADS = {
    "DeepSpec": ({"layout": "deepspec"}, 0, None),
    "DeepSpec's DFlash": ({"layout": "deepspec", "markov_rank": 0}, 0, None),
    "z-lab": ({"layout": "z-lab", "block_size": 16}, 1, None),
    "z-lab, sliding": ({"layout": "z-lab", "layer": SLIDING}, 1, True),
    "z-lab, sliding, not causal": ({"layout": "z-lab", "layer": SLIDING, "is_causal": False}, 1, False),
    "z-lab, scaled": ({"layout": "z-lab", "input_embedding_scale": 3.0, "output_multiplier": 0.5}, 1, None),
    "z-lab's name, with a Markov head": ({"layout": "z-lab", "markov_rank": 24, "dspark_config": MARKOV}, 0, None),
    "SpecForge": ({"layout": "specforge"}, 0, None),
    "speculators' DFlash": ({"layout": "speculators", "markov_rank": 0, "draft_vocab_size": 300}, 1, None),
    "speculators' DSpark": ({"layout": "speculators", "draft_vocab_size": 300, "layer": SLIDING}, 0, True),
    "speculators' DSpark, fill-in": ({"layout": "speculators", "sample_from_anchor": False}, 1, None),
    "speculators, not causal": (
        {"layout": "speculators", "layer": SLIDING, "sliding_window_non_causal": True},
        0,
        False,
    ),
    "confidence alone": ({"layout": "speculators", "markov_rank": 0, "confidence": True}, 0, None),
}


def reference(folder, target, tokens, hidden, first_row, sliding_is_causal):
    config = json.loads((folder / "config.json").read_text())
    own, targets = (load_file(path / "model.safetensors") for path in (folder, target))
    weights = {"embed_tokens.weight": targets["model.embed_tokens.weight"], "lm_head.weight": targets["lm_head.weight"]}
    weights = {name.removesuffix(".weight"): tensor.double() for name, tensor in (weights | own).items()}
    size, context = config["block_size"], len(hidden)
    positions = torch.arange(context + size)

    def norm(x, name):
        return x * (x.square().mean(-1, keepdim=True) + LAYER["rms_norm_eps"]).rsqrt() * weights[name]

    def heads(x, name):
        return (x @ weights[name].T).unflatten(-1, (-1, 16)).transpose(0, 1)

    def rotated(x):
        angles = positions[-x.shape[1] :, None] * LAYER["rope_theta"] ** -(torch.arange(8).double() / 8)
        pairs = torch.complex(*x.chunk(2, -1)) * torch.exp(1j * angles)
        return torch.cat([pairs.real, pairs.imag], -1)

    fused = norm(hidden.double() @ weights["fc"].T, "hidden_norm")
    x = weights["embed_tokens"][tokens[:1] + [MASK] * (size - 1)] * config.get("input_embedding_scale", 1)
    for layer in range(LAYER["num_hidden_layers"]):
        name = f"layers.{layer}"
        normed = norm(x, f"{name}.input_layernorm")
        both = torch.cat([fused, normed])
        queries = rotated(norm(heads(normed, f"{name}.self_attn.q_proj"), f"{name}.self_attn.q_norm"))
        keys = rotated(norm(heads(both, f"{name}.self_attn.k_proj"), f"{name}.self_attn.k_norm"))
        scores = queries @ keys.repeat_interleave(2, 0).mT / 4
        if layer == 0 and sliding_is_causal is not None:
            behind = positions[context:, None] - positions
            scores = scores.masked_fill((behind >= WINDOW) | (behind < 0) & sliding_is_causal, -math.inf)
        attended = scores.softmax(-1) @ heads(both, f"{name}.self_attn.v_proj").repeat_interleave(2, 0)
        x = x + attended.transpose(0, 1).flatten(1) @ weights[f"{name}.self_attn.o_proj"].T
        normed = norm(x, f"{name}.post_attention_layernorm")
        gate, up = (normed @ weights[f"{name}.mlp.{part}_proj"].T for part in ("gate", "up"))
        x = x + (gate * gate.sigmoid() * up) @ weights[f"{name}.mlp.down_proj"].T

    features = norm(x, "norm")[first_row:]
    logits = features @ weights["lm_head"].T * config.get("output_multiplier", 1)
    if "markov_head.markov_w1" in weights:
        previous = weights["markov_head.markov_w1"][tokens[: len(logits)]]
        logits, features = logits + previous @ weights["markov_head.markov_w2"].T, torch.cat([features, previous], -1)
    if "confidence_head.proj" not in weights:
        return logits, None
    return logits, (features @ weights["confidence_head.proj"][0] + weights["confidence_head.proj.bias"]).sigmoid()


def assert_as_the_reference(tiny, folder, name, context, **backend):
    made, *alignment = HEADS[name]
    head = BlockHead.load(make_block_head(folder, tiny, **made), tiny)
    tokens, hidden = ids(16, "block"), torch.from_numpy(native.noise("hidden", context, 128))
    logits, confidences = draft_natively(head, tokens, hidden, **backend)
    true_logits, true_confidences = reference(folder, tiny, tokens, hidden, *alignment)
    assert logits.shape == true_logits.shape
    assert (logits - true_logits).norm() < 0.02 * true_logits.norm()
    assert (confidences is None) == (true_confidences is None)
    assert confidences is None or (confidences - true_confidences).abs().max() < 0.02


@pytest.mark.parametrize("context", [1, 14])
@pytest.mark.parametrize("name", HEADS)
def test_on_the_native_backend(tiny, tmp_path, name, context):
    assert_as_the_reference(tiny, tmp_path, name, context)


@pytest.mark.parametrize("name", ["speculators' DSpark", "z-lab, sliding, not causal"])
def test_on_the_cuda_backend(tiny, tmp_path, name):
    """The block lies across two of the kernel's softmax blocks."""
    assert_as_the_reference(tiny, tmp_path, name, 62, on=cuda.backend(graphs=(8,)), stale_cache=cuda.stale_cache)
