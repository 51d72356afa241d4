"""Our head against the `speculators` package's, on the same weights. `make test-speculators` installs and runs it."""

import json

import pytest
import torch
from safetensors.torch import load_file
from speculators.convert.eagle.eagle3_converter import Eagle3Converter
from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig

from kvbaton_engine.models.head import Head
from kvbaton_engine.training.run import train_draft
from support.heads import make_head, unroll_natively
from support.tiny_tokenizer import VOCAB_SIZE
from support.training import make_learnable, write_prompts

POSITIONS, STEPS = 24, 3


def assert_same_logits(ours, theirs, target):
    """Both are folders. Each side unrolls three steps from the same states and tokens."""
    head, generator = Head.load(ours, target), torch.Generator().manual_seed(0)
    hidden = torch.randn(POSITIONS, len(head.captured) * head.captured_width, generator=generator)
    tokens = torch.randint(head.architecture.vocab_size, (POSITIONS,), generator=generator)

    config = Eagle3SpeculatorConfig.from_pretrained(theirs)
    config.transformer_layer_config._attn_implementation = "eager"
    model, logits = Eagle3DraftModel.from_pretrained(theirs, config=config).float().eval(), []
    if "embed_tokens.weight" not in head.checkpoint.tensors:
        # Their loader means to do this, but only if the memory that it left unset happens to hold a NaN.
        model.embed_tokens.weight.copy_(load_file(target / "model.safetensors")["model.embed_tokens.weight"])
    assert tuple(model.target_layer_ids) == head.captured
    model.lm_head.register_forward_hook(lambda module, inputs, output: logits.append(output[0]))
    with torch.no_grad():
        model(hidden[None], tokens[None], torch.zeros(1, POSITIONS, dtype=torch.long), ttt_steps=STEPS)

    rows = POSITIONS - STEPS + 1
    expected, actual = torch.stack(logits)[:, :rows], unroll_natively(head, tokens, hidden[:rows], STEPS)
    # Theirs is fp32 throughout, and ours rounds to bf16 before each product.
    error = (actual - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert error.mean() < 0.02
    assert error.max() < 0.06
    if model.d2t is not None:
        assert head.token_ids.tolist() == (torch.arange(len(model.d2t)) + model.d2t).tolist()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"norm_before_residual": True, "captured": None},
        {"norm_before_fc": True, "embedding": True},
        {"fc_norm": True, "norm_output": True, "draft_vocab_size": VOCAB_SIZE},
        {"layer": {"model_type": "qwen3", "head_dim": 32}},
        {"layer": {"num_hidden_layers": 2}},
    ],
    ids=str,
)
def test_the_speculators_layout(deep, tmp_path, settings):
    served = {
        "algorithm": "eagle3",
        "proposal_methods": [{"proposal_type": "greedy"}],
        "default_proposal_method": "greedy",
        "verifier": {"name_or_path": str(deep), "architectures": ["LlamaForCausalLM"]},
    }
    make_head(tmp_path, **{"captured": (1, 3, 8), "speculators_config": served} | settings)
    assert_same_logits(tmp_path, tmp_path, deep)


def test_the_original_layout_as_their_converter_reads_it(deep, tmp_path):
    original = make_head(tmp_path / "original", "original", captured=None)
    Eagle3Converter().convert(original, tmp_path / "converted", str(deep), validate=False)
    assert json.loads((tmp_path / "converted/config.json").read_text())["speculators_model_type"] == "eagle3"
    assert_same_logits(original, tmp_path / "converted", deep)


def test_a_head_that_we_trained(tmp_path):
    model, folder = make_learnable(tmp_path / "model"), tmp_path / "head"
    train_draft(str(model), write_prompts(tmp_path), 6, folder, None)
    assert_same_logits(folder, folder, model)
