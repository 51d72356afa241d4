"""Whole models in AWQ, GPTQ and compressed-tensors' integers, on the native backend."""

import numpy as np
import pytest

from kvbaton.model.sharding import expert_sizes
from kvbaton_engine.models.registry import load_architecture
from support.answers import ids
from support.families import write_example
from support.family_runs import in_one_pass, on_ranks
from support.native import assert_same_bits
from support.published import KINDS, make_integer_twins

TOKENS = ids(30, 0)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("llama", "awq"),
        ("qwen2", "gptq"),
        ("qwen3", "w8a8"),
        ("phi3", "gptq with g_idx"),
        ("phi3", "awq"),
        ("mixtral", "gptq 8 with g_idx"),
        ("qwen3_moe", "w4a16 with g_idx"),
        ("granitemoe", "w4a16 asymmetric"),
        ("deepseek_v3", "w4a16 asymmetric"),
        ("qwen3_next", "awq"),
        ("gemma3 multimodal", "gptq_v2 8 in groups of 96"),
    ],
)
def test_logits_are_near_those_of_the_same_values_in_floats_and_no_split_changes_a_bit(tmp_path, name, kind):
    packed, plain = make_integer_twins(write_example(tmp_path / "source", name), tmp_path, KINDS[kind])
    logits, expected = in_one_pass(packed, TOKENS), in_one_pass(plain, TOKENS)
    # Activations are rounded to int8. That can also tip a router, so a few tokens may be far off.
    errors = np.linalg.norm(logits - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert np.median(errors) < 0.06

    arch = load_architecture(packed)
    for expert_size in expert_sizes(arch, 2):
        assert_same_bits(on_ranks(packed, arch, (2, 2, expert_size), TOKENS, 17, 13), logits[17:])
