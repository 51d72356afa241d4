"""Logprobs are as close to those of transformers in fp32 as its own bf16 run is."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM

from kvbaton_engine.backends.base import Span
from kvbaton_engine.models.registry import forward, load_architecture
from support.checkpoints import smol_folder
from support.native import load_model
from support.torch_ops import TorchOps
from support.truth import TEXT, assert_as_close_as_bf16, truth_and_rival

TOKENS = np.random.default_rng(0).integers(1003, size=280).tolist()


def check(folder, tokens):
    logits = load_model(folder)[0].forward([Span(tokens, 0, [range(32)], len(tokens))])
    assert_as_close_as_bf16(logits.values, *truth_and_rival(folder, tokens))

    ours = torch.from_numpy(logits.values).log_softmax(-1)
    rows = range(len(tokens) - 1)
    scored = torch.tensor([token.logprob for token in logits.score(rows, tokens[1:], [0] * len(rows))])
    torch.testing.assert_close(scored, ours[rows, tokens[1:]], rtol=0, atol=1e-4)


def test_smollm2():
    folder = smol_folder()
    check(folder, Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXT).ids)


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
def test_a_long_prompt_from_one_file_or_several(small, family, sharded):
    check(small(family, sharded=sharded), TOKENS)


def test_llama_with_biases_and_ragged_sizes(small):
    sizes = {"hidden_size": 75, "intermediate_size": 51, "num_attention_heads": 3, "num_key_value_heads": 1}
    check(small("llama", attention_bias=True, mlp_bias=True, head_dim=80, **sizes), TOKENS)


def test_qwen3_with_biases(small):
    check(small("qwen3", attention_bias=True), TOKENS)


def test_captured_states_are_the_inputs_of_their_layers(small):
    folder = small("qwen3", num_hidden_layers=4)
    model, _ = load_model(folder, capture=(0, 2, 3))
    model.forward([Span(TOKENS, 0, [range(32)], 1)])
    with torch.no_grad():
        reference = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        states = reference(torch.tensor([TOKENS]), output_hidden_states=True).hidden_states
    for layer in (0, 2, 3):
        assert (torch.from_numpy(model.result(f"hidden.{layer}")) - states[layer][0]).norm() < 0.03 * states[
            layer
        ].norm()


def test_the_same_model_function_runs_on_other_ops(small):
    folder = small("qwen3", sharded=False)
    arch = load_architecture(folder)
    oracle = TorchOps(load_file(folder / "model.safetensors"), TOKENS, 9, arch.kv_heads, arch.head_dim)
    expected = forward(oracle, arch)["logits"]
    actual = torch.from_numpy(load_model(folder)[0].forward([Span(TOKENS, 0, [range(32)], 9)]).values)
    assert (actual - expected).norm() < 0.02 * expected.norm()
