"""The published configs are understood. tests/real_models/test_whole_flagships.py has every model, at its full size."""

import math

import pytest

from kvbaton.config import WorkerConfig
from kvbaton.model.prefill_work import doubling_position
from kvbaton.setup_error import SetupError
from kvbaton_engine.kv_cache.footprint import Footprint
from kvbaton_engine.models.families.deepseek_v3 import DeepseekV3Decoder
from kvbaton_engine.models.registry import load_architecture
from kvbaton_engine.models.rope import frequencies
from kvbaton_engine.worker.memory import gpu_needs
from kvbaton_engine.worker.plan import plan_worker
from kvbaton_engine.worker.sizes import rank_sizes
from support.flagships import (
    FLAGSHIPS,
    assert_every_text_tensor_is_read,
    assert_the_example_can_be_served,
    with_few_experts,
    write_config,
    write_flagship,
)

WITH_EXAMPLES = [name for name, flagship in FLAGSHIPS.items() if flagship.example]


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_every_text_tensor_is_read_by_its_published_name_and_at_its_shape(tmp_path, name):
    assert_every_text_tensor_is_read(tmp_path, with_few_experts(FLAGSHIPS[name].config))


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_the_split_in_its_example_is_legal(tmp_path, name):
    assert_the_example_can_be_served(write_config(tmp_path, FLAGSHIPS[name].config), name)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("deepseek-ai/DeepSeek-R1", Footprint(61 * 576 * 2, 0, 0)),
        ("Qwen/Qwen3.5-27B", Footprint(16 * 2 * 4 * 256 * 2, 0, 48 * (48 * 128 * 128 + 3 * 10240) * 4)),
        ("openai/gpt-oss-20b", Footprint(12 * 2 * 8 * 64 * 2, 12 * 2 * 8 * 64 * 2 * 128, 0)),
        # Of its 35 layers, only the first 15 keep KV: three global ones and twelve local ones.
        ("google/gemma-4-E2B-it", Footprint(3 * 2 * 512 * 2, 12 * 2 * 256 * 2 * 512, 0)),
    ],
)
def test_a_sequence_keeps_no_more_than_its_kind_of_layer_needs(tmp_path, name, expected):
    [sizes] = rank_sizes(write_config(tmp_path, with_few_experts(FLAGSHIPS[name].config)), WorkerConfig())
    assert sizes.cache == expected


def test_a_gpu_must_hold_the_heaviest_rank_and_not_only_an_even_share(tmp_path):
    model = write_flagship(tmp_path, FLAGSHIPS["google/gemma-4-E2B-it"].config)
    config = WorkerConfig(pipeline_parallel_size=4, max_seq_len=4096)
    last, *others = (rank.weight_bytes for rank in rank_sizes(model, config))
    assert last > 2 * max(others)  # it has all the layers that share KV
    plan = plan_worker(model, config, gpu_share=80 * 10**9)
    needs = gpu_needs(config, plan.architecture, plan.limits, last)
    with pytest.raises(SetupError, match=f"the model takes {needs / 1e9:.2f} GB"):
        plan_worker(model, config, gpu_share=needs)


def test_long_steps_set_little_of_a_gpu_aside_for_the_logits_of_a_large_vocabulary(tmp_path):
    model = write_flagship(tmp_path, FLAGSHIPS["Qwen/Qwen3.5-27B"].config)
    config = WorkerConfig(tensor_parallel_size=2, max_num_tokens=8192, max_seq_len=65536)
    assert plan_worker(model, config, gpu_share=40 * 10**9).limits.max_seq_len == 65536


def test_a_prefills_cost_grows_with_the_share_of_its_work_that_is_attention(tmp_path):
    def doubling(name):
        return doubling_position(load_architecture(write_config(tmp_path, FLAGSHIPS[name].config)))

    # DeepSeek has 36 billion active weights in 61 layers, in each of which 128 heads read 576 + 512 values of a token.
    assert doubling("deepseek-ai/DeepSeek-R1") == pytest.approx(36e9 / (2 * 61 * 128 * 1088), rel=0.15)
    # Of Qwen's 64 layers and 24 billion weights, only 16 layers attend, with 24 heads of 256.
    assert doubling("Qwen/Qwen3.5-27B") == pytest.approx(24e9 / (2 * 16 * 24 * 512), rel=0.15)


def test_deepseeks_yarn_ramps_between_pairs_10_and_23_and_scales_the_scores(tmp_path):
    arch = load_architecture(write_config(tmp_path, FLAGSHIPS["deepseek-ai/DeepSeek-R1"].config))
    slowed = [10000 ** (-pair / 32) / math.tau / turns for pair, turns in enumerate(frequencies(arch.rope, 64))]
    assert [pair for pair, factor in enumerate(slowed) if 1.001 < factor < 39.99] == list(range(11, 23))
    assert arch.rope.magnitude == 1
    assert DeepseekV3Decoder(None, arch).attention_scale() == pytest.approx(1.8739 / math.sqrt(192), rel=1e-4)
