"""Published weights give logprobs as close to those of transformers in fp32 as its own bf16 does."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from kvbaton.model.hub import fetch_model
from kvbaton.text.tokenizer import load_tokenizer
from support.family_runs import in_one_pass
from support.truth import TEXT, assert_as_close_as_bf16


@torch.no_grad()
def truth_and_rival(folder, tokens):
    """For the run in fp32, only one layer at a time is widened, which halves the memory and changes no value."""
    model, tokens = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16), torch.tensor([tokens])
    rival = model(tokens).logits[0].float().log_softmax(-1)

    def widen(layer, inputs):
        layer.float()

    def narrow(layer, inputs, output):
        layer.bfloat16()

    for module in (model.model.embed_tokens, model.model.norm, model.lm_head):
        module.float()
    for layer in model.model.layers:
        layer.register_forward_pre_hook(widen)
        layer.register_forward_hook(narrow)
    return model(tokens).logits[0].log_softmax(-1), rival


@pytest.mark.parametrize("model", ["ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM3-3B"])
def test_a_paragraph(model):
    folder = fetch_model(model)
    tokens = load_tokenizer(folder).encode(TEXT).ids
    references = truth_and_rival(folder, tokens)
    assert_as_close_as_bf16(in_one_pass(folder, tokens), *references)
