"""Every drafter serves a target that keeps a latent, a state, windows or another layer's KV."""

import pytest

from kvbaton.config import WorkerConfig
from kvbaton.setup_error import SetupError
from kvbaton_engine.worker.plan import plan_worker
from support.block_heads import dflash, dspark, make_block_head
from support.drafting import JOBS, Worker
from support.drafts import draft_target, suffix_automaton
from support.families import SHAPE
from support.heads import eagle3, make_head

LAYER = {"hidden_size": SHAPE["hidden_size"]}


@pytest.mark.parametrize("name", ["deepseek_v3", "qwen3_5_moe_text", "gpt_oss", "gemma4_text"])
def test_drafts_are_accepted_and_refused_and_no_answer_changes(example, tiny, tmp_path, name, caplog):
    target, jobs = example(name), JOBS[2:4]
    drafters = [
        suffix_automaton(),
        draft_target(tiny),
        eagle3(make_head(tmp_path / "eagle3", captured=(0, 2, 3), layer=LAYER)),
        dflash(make_block_head(tmp_path / "dflash", target, "z-lab", layer=LAYER)),
        dspark(make_block_head(tmp_path / "dspark", target, captured=(1, 3), layer=LAYER)),
    ]
    plain = Worker(target, {})
    plain.run(jobs)
    for drafter in drafters:
        worker = Worker(target, drafter, max_num_tokens=24)
        answers = worker.run(jobs)
        assert worker.said == plain.said, drafter
        assert 0 < sum(a.drafts_accepted for a in answers) < sum(a.drafts_proposed for a in answers), drafter
    assert "the drafter has failed" not in caplog.text


def test_a_draft_model_that_keeps_a_state_is_refused(example):
    model = example("qwen3_5_moe_text")
    with pytest.raises(SetupError, match="cannot be the speculative_model, since its layers keep a recurrent state"):
        plan_worker(model, WorkerConfig(**draft_target(model)))
