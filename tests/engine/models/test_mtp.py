"""A checkpoint's next-token layer is read by its published names, and computes what transformers' `MtpLayer` does."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from transformers.modeling_layers import MtpLayer

from kvbaton.setup_error import SetupError
from kvbaton_engine.models import mtp
from kvbaton_engine.models.registry import load_architecture
from kvbaton_engine.weights.registry import read_fp32
from support.answers import ids
from support.torch_ops import TorchOps

TOKENS = ids(40, "mtp")
QWEN = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "eh_proj": "fc", "post_norm": "norm"}


def by_transformers(folder, hidden):
    """The tiny checkpoints' next-token layer is a copy of the last layer that attends."""
    arch, stored = load_architecture(folder), load_file(folder / "model.safetensors")
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")
    inner, index = model.model, arch.cache_groups[0].layers[-1]
    layer = MtpLayer(model.config, lambda *_: inner.layers[index], type(inner.norm), 0)
    for part, in_qwen in QWEN.items():
        in_deepseek = f"model.layers.{arch.layers}.{part.replace('post_norm', 'shared_head.norm')}.weight"
        getattr(layer, part).weight.data = stored.get(in_deepseek, stored.get(f"mtp.{in_qwen}.weight")).float()
    embedded, positions = inner.embed_tokens(torch.tensor([TOKENS])), torch.arange(len(TOKENS))[None]
    axes = positions.expand(3, 1, -1) if "qwen3_5" in arch.family else positions
    mask = torch.full((1, 1, len(TOKENS), len(TOKENS)), -torch.inf).triu(1)
    state = layer(embedded, inner.norm(hidden[None]), inner.rotary_emb(embedded, axes), mask, positions, None)[0]
    return {"state": state, "logits": model.lm_head(state)}


@pytest.mark.parametrize("name", ["deepseek_v3", "qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"])
@torch.no_grad()
def test_it_agrees_with_transformers(example, name):
    folder = example(name)
    head = mtp.MtpHead.load(folder, load_architecture(folder))
    weights = {name: torch.tensor(read_fp32(head.checkpoint, name)) for name in head.checkpoint.sources}
    hidden = torch.randn(len(TOKENS), head.captured_width, generator=torch.Generator().manual_seed(0))

    def run(function, **inputs):
        return function(TorchOps(weights, TOKENS, len(TOKENS), groups=head.architecture.cache_groups, **inputs), head)

    ours = run(mtp.next_token_layer, state=run(mtp.fuse, hidden=hidden.numpy())["state"].numpy())
    for result, expected in by_transformers(folder, hidden).items():
        errors = (ours[result] - expected).norm(dim=1) / expected.norm(dim=1)
        assert errors.quantile(0.9) < 0.02  # rounding may send a token or two to another expert
    assert not any(".layers.1." in name for name in head.checkpoint.tensors)


def test_a_model_without_one_is_refused(example, tmp_path):
    with pytest.raises(SetupError, match=r"MTP needs a next-token layer, and .*config\.json declares none"):
        mtp.MtpHead.load(example("llama"), load_architecture(example("llama")))

    # As transformers saves a fine-tuned model.
    tensors = load_file(example("qwen3_5_text") / "model.safetensors")
    save_file({name: each for name, each in tensors.items() if "mtp" not in name}, tmp_path / "model.safetensors")
    with pytest.raises(SetupError, match="was saved without its weights"):
        mtp.MtpHead.load(tmp_path, load_architecture(example("qwen3_5_text")))
