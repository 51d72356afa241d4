"""What a worker's own settings decide about its drafter."""

import json
import shutil

import pytest

from kvbaton.config import WorkerConfig
from kvbaton_engine.models.registry import load_architecture
from kvbaton_engine.worker.plan import plan_worker
from support.block_heads import make_block_head
from support.heads import make_head


def with_longrope(head_dim):
    factors = {"short_factor": [1] * (head_dim // 2), "long_factor": [4] * (head_dim // 2)}
    rope = {"rope_type": "longrope", "rope_theta": 20000.0, "original_max_position_embeddings": 32} | factors
    return {"max_position_embeddings": 4096, "rope_parameters": rope, "rope_scaling": None}


def draft_model(folder, target):
    shutil.copytree(target, folder)
    config = json.loads((target / "config.json").read_text()) | with_longrope(load_architecture(target).head_dim)
    (folder / "config.json").write_text(json.dumps(config))


DRAFTERS = {
    "DraftTarget": draft_model,
    "Eagle3": lambda folder, target: make_head(folder, layer=with_longrope(16)),
    "DSpark": lambda folder, target: make_block_head(folder, target, layer=with_longrope(16)),
}


@pytest.mark.parametrize("kind", DRAFTERS)
def test_max_seq_len_picks_a_drafters_longrope_factors(tiny, tmp_path, kind):
    DRAFTERS[kind](tmp_path / "drafter", tiny)
    drafter = {"decoding_type": kind, "speculative_model": str(tmp_path / "drafter")}
    plans = (plan_worker(tiny, WorkerConfig(speculative_config=drafter, max_seq_len=length)) for length in (32, 33))
    assert [plan.drafter.model.rope.scaling.factors[0] for plan in plans] == [1, 4]
