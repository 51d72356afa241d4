"""The drafts at a position depend on the tokens before it, and not on how the engine came to be there."""

import numpy as np
import pytest
import torch

from kvbaton_engine.backends.base import Span
from kvbaton_engine.models.head import Head
from support.answers import ids
from support.drafting import BLOCK, JOBS, Worker, job, outcome
from support.heads import eagle3, unroll_natively
from support.native import load_model


def worker_with(model, head, pool=1024, max_num_tokens=512, withhold=False, **speculative):
    return Worker(model, eagle3(head, **speculative), pool, withhold, max_num_tokens=max_num_tokens)


@pytest.fixture(scope="module")
def at_every_position(tiny, head):
    drafts = {}
    for each in JOBS:
        worker = worker_with(tiny, head, withhold=True)
        worker.run([each], choices=2)
        drafts |= worker.tokens()
    return drafts


def test_drafts_are_the_heads_own_continuation_of_the_targets_states(tiny, head):
    worker = worker_with(tiny, head)
    (answer,) = worker.run([job(0, ids(13, 0), max_tokens=8)])
    loaded, (target, kv) = Head.load(head, tiny), load_model(tiny, capture=(0, 1))
    assert len(worker.drafts) >= 5
    for (_, _, length), proposal in worker.drafts.items():
        target.forward([Span(answer.tokens[: length - 1], 0, [range(len(kv))], 0)])
        hidden = torch.from_numpy(np.hstack([target.result("hidden.0"), target.result("hidden.1")]))
        logits = unroll_natively(loaded, answer.tokens[1:length] + proposal.tokens, hidden, len(proposal))
        assert proposal.tokens == loaded.token_ids[logits[:, -1].argmax(-1).tolist()].tolist()


@pytest.mark.parametrize("one_model", [True, False])
@pytest.mark.parametrize("max_num_tokens", [512, 29])
def test_in_a_batch_chunked_and_warm_acceptance_is_as_alone(tiny, head, at_every_position, one_model, max_num_tokens):
    worker = worker_with(tiny, head, max_num_tokens=max_num_tokens, eagle3_one_model=one_model)
    alone = [worker_with(tiny, head).run([each])[0] for each in JOBS]
    assert 0 < sum(a.drafts_accepted for a in alone) < sum(a.drafts_proposed for a in alone)
    for warm in (False, True):
        answers = worker.run(JOBS)
        assert outcome(answers) == outcome(alone)
        assert worker.tokens().items() <= at_every_position.items()
        assert not warm or all(answer.cached_tokens == answer.prompt_length - 1 for answer in answers)


def test_the_head_has_a_cache_group_of_its_own_whatever_eagle3_one_model_says(tiny, head):
    one, two = (worker_with(tiny, head, eagle3_one_model=value).core.layouts[0] for value in (True, False))
    target, draft = one.regions
    assert one == two and draft.offset == target.blocks * target.block_bytes


def test_choices_and_preempted_answers_draft_as_if_alone(tiny, head, at_every_position):
    worker = worker_with(tiny, head, pool=112, withhold=True)
    worker.run(JOBS, choices=2)
    assert worker.core.counters.preemptions > 3
    assert worker.tokens() == at_every_position

    worker = worker_with(tiny, head, pool=112)
    assert sum(answer.drafts_accepted for answer in worker.run(JOBS, choices=2))
    assert worker.core.counters.preemptions > 3
    assert worker.tokens().items() <= at_every_position.items()


@pytest.mark.parametrize("shared", [2 * BLOCK - 1, 2 * BLOCK, 2 * BLOCK + 1])
def test_prompts_that_part_at_a_blocks_edge_draft_as_when_cold(tiny, head, shared):
    first, second = (job(i, ids(shared, "shared") + ids(3, i), max_tokens=10) for i in range(2))
    warm = worker_with(tiny, head)
    warm.run([first])
    for each, cached in [(second, shared - 1), (first, shared + 2)]:
        cold = worker_with(tiny, head)
        cold.run([each])
        (answer,) = warm.run([each])
        assert answer.cached_tokens == cached
        assert warm.tokens() == cold.tokens() != {}


def test_the_head_keeps_up_while_no_drafts_are_wanted(tiny, head, at_every_position):
    worker = worker_with(tiny, head)

    def switch(step):
        worker.runner.speculation.max_draft_len = 3 if step > 6 else 0

    worker.run(JOBS, before_drafting=switch)
    assert len(worker.drafts) > 30
    assert worker.tokens().items() <= at_every_position.items()


@pytest.mark.parametrize("missed", range(BLOCK + 1))
def test_after_a_missed_step_the_head_starts_again_and_spoils_nothing_cached(tiny, head, missed):
    worker = worker_with(tiny, head, withhold=True)

    def lose_the_states(step):
        if step == missed:
            worker.runner.speculation.hidden.clear()

    (answer,) = worker.run([job(0, ids(11, 0))], before_drafting=lose_the_states)
    assert {length for _, _, length in worker.drafts} >= set(range(11 + missed + BLOCK + 2, 40))

    # This prompt finds in the cache all the KV that was sound.
    again, cold = job(1, answer.tokens[: 11 + missed]), worker_with(tiny, head, withhold=True)
    if missed:
        assert worker.run([again])[0].cached_tokens == 10 + missed
        cold.run([again])
        assert worker.tokens() == cold.tokens()


def test_rejection_sampling_gets_distributions_over_the_targets_vocabulary(tiny, head):
    worker, known = worker_with(tiny, head, use_rejection_sampling=True), Head.load(head, tiny).token_ids
    worker.run([job(0, ids(9, 0), temperature=1, repetition_penalty=1.5, logit_bias={int(known[-1]): 50, 7: 100})])
    assert worker.drafts
    for proposal in worker.drafts.values():
        assert len(proposal.distributions) == len(proposal)
        for q in proposal.distributions:
            assert q.argmax() == known[-1]
            assert not np.delete(q, known).any()
