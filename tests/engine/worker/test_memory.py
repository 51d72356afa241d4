"""How a pool's budget is divided, and what a worker says when the model does not fit."""

import pytest

from kvbaton.config import WorkerConfig
from kvbaton.setup_error import SetupError
from kvbaton_engine.kv_cache.demand import Demand
from kvbaton_engine.kv_cache.sizing import PoolSizer
from kvbaton_engine.worker.memory import Memory, gpu_needs, pool_blocks
from kvbaton_engine.worker.plan import plan_worker
from support.toy import DENSE, HYBRID, STATE, toy_groups

MB, GB = 10**6, 10**9
PAGE, STATE_BYTES = 2 * MB, 150 * MB  # about those of a Qwen3.5 of 27 billion parameters
BATCH = 16


def blocks_in(memory, windows=HYBRID, **cache):
    sizes = [STATE_BYTES if window == STATE else PAGE for window in windows]
    sizer = PoolSizer(
        [group.kind for group in toy_groups(windows)],
        lambda blocks: sum(count * size for count, size in zip(blocks, sizes, strict=True)),
        Demand(tokens_per_block=32, rows_in_flight=512),
        BATCH,
        max_seq_len=100_000,
    )
    return pool_blocks(WorkerConfig(max_batch_size=BATCH, kv_cache_config=cache), sizer, memory)


@pytest.mark.parametrize(("budget", "states"), [(GB, 5), (6 * GB, 20), (60 * GB, 5 + 5 * BATCH)])
def test_states_take_enough_for_one_sequence_and_else_up_to_half_of_the_pool(budget, states):
    assert blocks_in(Memory(budget, 0, fraction=1)) == [(budget - states * STATE_BYTES) // PAGE, states]


def test_max_tokens_sizes_the_kv_and_the_states_come_on_top():
    assert blocks_in(Memory(60 * GB, 0, fraction=1), max_tokens=3200) == [100, 5 + 5 * BATCH]
    assert blocks_in(Memory(2 * GB, 0, fraction=1), max_tokens=3200) == [100, 12]


def test_gpu_memory_utilization_bounds_the_weights_and_the_pool_together():
    gpu = Memory(20 * GB, 4 * GB, fraction=0.9)
    assert blocks_in(gpu, gpu_memory_utilization=0.5) == blocks_in(Memory(6 * GB, 0, fraction=1))
    with pytest.raises(SetupError, match=r"with gpu_memory_utilization 0\.1, too little memory"):
        blocks_in(gpu, gpu_memory_utilization=0.1)


def test_a_model_with_no_attention_layer_gets_only_states():
    assert blocks_in(Memory(6 * GB, 0, fraction=1), windows=[STATE]) == [40]


@pytest.mark.parametrize(
    ("memory", "cache", "advice"),
    [
        (Memory(12 * GB, 19 * GB, 0.9, alone=24 * GB), {}, "share of its GPU is 12.00 GB.*24.00 GB: run one gen"),
        (Memory(8 * GB, 19 * GB, 0.9, alone=16 * GB), {}, "choose a smaller model"),
        (Memory(16 * GB, 19 * GB, 0.9, alone=16 * GB), {}, "16.00 GB is free; choose a smaller model"),
        (Memory(24 * GB, 19 * GB, 0.9, alone=24 * GB), {"max_tokens": 10**6}, "lower kv_cache_config.max_tokens"),
    ],
)
def test_a_refusal_names_the_remedy_that_would_work(memory, cache, advice):
    with pytest.raises(SetupError, match=advice):
        blocks_in(memory, DENSE, **cache)


def test_a_gpu_s_budget_has_the_logits_of_its_graphs(tiny):
    plan = plan_worker(tiny, WorkerConfig(max_batch_size=128, kv_cache_config={"max_tokens": 64}))
    with_graphs, without = (
        gpu_needs(WorkerConfig(cuda_graph_config={"enabled": enabled}), plan.architecture, plan.limits, GB)
        for enabled in (True, False)
    )
    assert with_graphs - without == 2 * 128 * 4 * plan.architecture.vocab_size
