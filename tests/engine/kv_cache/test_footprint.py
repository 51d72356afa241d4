"""What a real engine holds of a sequence, against what `footprint` says that its model needs."""

import pytest

from kvbaton.v1.job_pb2 import Choice
from kvbaton_engine.kv_cache.footprint import Footprint, footprint
from kvbaton_engine.sampling.answer import Answer
from kvbaton_engine.sampling.prepared_job import PreparedJob
from support.answers import ids
from support.families import WINDOW
from support.family_runs import job
from support.stepped import load_core

B, CHUNK, OUTPUT = 4, 8, 8
KV = 2 * 2 * 32 * 2  # of one token and layer: K and V of two heads, in bf16
FOOTPRINTS = {
    "deepseek_v3": Footprint(3 * (48 + 16) * 2, 0, 0),
    "qwen3_5_text": Footprint(KV, 0, 2 * (8 * 32 * 16 + 3 * (2 * 4 * 32 + 8 * 16)) * 4),
    "gpt_oss": Footprint(KV, 2 * WINDOW * KV, 0),
    "gemma4_text": Footprint(2 * 2 * 48 * 2, 2 * WINDOW * KV, 0),  # two of its six layers borrow their KV
}


def held(core, length):
    """The bytes in use after each step of one sequence, from its first chunk on."""
    scheduler, sizes = core.engine.scheduler, []
    groups = list(zip(scheduler.block_manager.allocators, core.layouts[0].regions, strict=True))
    scheduler.add([Answer(PreparedJob(job(ids(length, length), 0, OUTPUT), core.vocabulary), Choice())])
    for chunks in iter(scheduler.schedule, []):
        core.engine._runner.run(chunks)
        sizes.append(sum(allocator.in_use * region.block_bytes for allocator, region in groups))
        scheduler.retire(chunks)
    return sizes


@pytest.mark.parametrize("name", FOOTPRINTS)
def test_at_ten_times_the_context_only_what_is_kept_for_every_token_has_grown(example, name):
    core = load_core(example(name), max_num_tokens=CHUNK, kv_cache_config={"tokens_per_block": B, "max_tokens": 512})
    needs = footprint(core.engine.scheduler.block_manager.groups)
    assert needs == FOOTPRINTS[name]
    short, long = held(core, 48), held(core, 480)
    assert long[-1] - short[-1] == (480 - 48) * needs.token_bytes

    windows, tokens = needs.window_bytes // WINDOW, (480 + OUTPUT) * needs.token_bytes
    assert long[-1] <= tokens + (WINDOW + 2 * B) * windows + 2 * needs.state_bytes
    # A prefill also holds the window or the states that its end will need.
    assert max(long) <= tokens + (2 * (WINDOW + 2 * B) + CHUNK) * windows + 5 * needs.state_bytes
