"""A block's drafts depend on the tokens before it, and not on how the engine came to be there."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from kvbaton_engine.backends.base import Span
from kvbaton_engine.models.block import context
from kvbaton_engine.models.block_head import BlockHead
from kvbaton_engine.sampling.proposal import NO_DRAFTS
from support.answers import FOUR_LETTERS, LETTERS, ids
from support.block_heads import dflash, draft_natively, dspark, make_block_head
from support.drafting import BLOCK, JOBS, Worker, job, outcome
from support.native import load_model

SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 13}
KINDS = {
    "next-token": (dspark, {"layout": "deepspec"}),
    "fill-in, long, sliding": (
        dflash,
        {"layout": "z-lab", "block_size": 11, "captured": (2, 0), "layer": SLIDING},
    ),
    "reduced vocabulary": (dspark, {"layout": "speculators", "draft_vocab_size": 300, "sample_from_anchor": False}),
}


@pytest.fixture(autouse=True)
def the_drafter_never_fails(caplog):
    yield
    assert not caplog.get_records("call")


@pytest.fixture(scope="module", params=KINDS)
def drafter(request, tiny, tmp_path_factory):
    configure, made = KINDS[request.param]
    return configure(make_block_head(tmp_path_factory.mktemp("head"), tiny, **made))


@pytest.fixture(scope="module")
def at_every_position(tiny, drafter):
    worker, drafts = Worker(tiny, drafter, withhold=True, cache={"enable_block_reuse": False}), {}
    for each in JOBS:
        worker.run([each], choices=2)
        drafts |= worker.tokens()
    return drafts


def test_drafts_are_the_heads_own_block_on_the_targets_states(tiny, drafter):
    head = BlockHead.load(Path(drafter["speculative_config"]["speculative_model"]), tiny)
    worker, (target, kv) = Worker(tiny, drafter), load_model(tiny, capture=head.captured)
    (answer,) = worker.run([job(0, ids(13, 0), max_tokens=6 + head.block_size)])
    whole = {length: proposal for (_, _, length), proposal in worker.drafts.items() if len(proposal) == head.drafts}
    assert len(whole) >= 4
    for length, proposal in whole.items():
        target.forward([Span(answer.tokens[: length - 1], 0, [range(len(kv))], 0)])
        hidden = np.hstack([target.result(f"hidden.{layer}") for layer in head.captured])
        logits, _ = draft_natively(head, [answer.tokens[length - 1], *proposal.tokens], hidden)
        assert proposal.tokens == head.token_ids[logits.argmax(-1).tolist()].tolist()


@pytest.mark.parametrize("max_num_tokens", [512, 67])
def test_in_a_batch_chunked_and_warm_acceptance_is_as_alone(tiny, drafter, at_every_position, max_num_tokens):
    single = Worker(tiny, drafter, cache={"enable_block_reuse": False})
    alone = [single.run([each])[0] for each in JOBS]
    assert 0 < sum(a.drafts_accepted for a in alone) < sum(a.drafts_proposed for a in alone)
    worker = Worker(tiny, drafter, max_num_tokens=max_num_tokens, cache={"tokens_per_block": 5})
    for warm in (False, True):
        answers = worker.run(JOBS)
        assert [answer.tokens[:] for answer in answers] == [answer.tokens[:] for answer in alone]
        assert max_num_tokens < 512 or outcome(answers) == outcome(alone)  # else prompts take some of the drafts' rows
        assert worker.tokens().items() <= at_every_position.items()
        assert not warm or all(answer.cached_tokens == answer.prompt_length - 1 for answer in answers)


def test_more_blocks_than_fit_one_pass_are_drafted_in_several(tiny, drafter, at_every_position):
    worker = Worker(tiny, drafter, withhold=True, max_num_tokens=8, max_batch_size=8)
    worker.run(JOBS, choices=2)
    assert worker.tokens() == at_every_position


def test_choices_and_preempted_answers_draft_as_if_alone(tiny, drafter, at_every_position):
    worker = Worker(tiny, drafter, pool=112, withhold=True)
    worker.run(JOBS, choices=2)
    assert worker.core.counters.preemptions >= 3
    assert worker.tokens() == at_every_position

    worker = Worker(tiny, drafter, pool=112)
    assert sum(answer.drafts_accepted for answer in worker.run(JOBS, choices=2))
    assert worker.core.counters.preemptions >= 3
    assert worker.tokens().items() <= at_every_position.items()


@pytest.mark.parametrize("shared", [2 * BLOCK - 1, 2 * BLOCK, 2 * BLOCK + 1, 3 * BLOCK + 2])
def test_a_blocks_own_kv_is_never_reused(tiny, drafter, shared):
    """The first answer drafts at each position that the second then finds in the cache."""
    warm, cold = Worker(tiny, drafter), Worker(tiny, drafter)
    (first,) = warm.run([job(0, ids(11, 0), max_tokens=20, logit_bias=FOUR_LETTERS)])
    second = job(1, first.tokens[:shared] + ids(3, 1), max_tokens=10)
    assert warm.run([second])[0].cached_tokens == shared
    cold.run([second])
    assert warm.tokens() == cold.tokens() != {}


def test_a_resumed_answer_rebuilds_its_context(tiny, drafter, at_every_position):
    """As after a failover: the worker has only the tokens that were committed."""
    (whole,) = Worker(tiny, drafter).run(JOBS[3:4])
    worker = Worker(tiny, drafter, withhold=True)
    worker.run(JOBS[3:4], committed=whole.tokens.output[:9])
    later = {(id, choice, at): drafts for (id, choice, at), drafts in at_every_position.items() if at > 49 + 9}
    assert worker.tokens() == {place: drafts for place, drafts in later.items() if place[:2] == ("3", 0)} != {}


def test_fewer_drafts_are_the_first_of_the_whole_block(tiny, drafter, at_every_position):
    worker = Worker(tiny, {"speculative_config": drafter["speculative_config"] | {"max_draft_len": 2}}, withhold=True)
    worker.run(JOBS, choices=2)
    assert worker.tokens() == {place: drafts[:2] for place, drafts in at_every_position.items()}


def test_while_no_drafts_are_wanted_only_the_context_is_kept_up(tiny, drafter, at_every_position):
    worker = Worker(tiny, drafter)
    speculation, most = worker.runner.speculation, worker.runner.speculation.max_draft_len
    programs = speculation.drafter._model._programs
    others = {function: programs.pop(function) for function in list(programs) if function is not context}

    def switch(step):
        speculation.max_draft_len = most if step > 6 else 0
        programs.update(others if step > 6 else {})

    worker.run(JOBS, before_drafting=switch)
    assert len(worker.drafts) > 30
    assert worker.tokens().items() <= at_every_position.items()


@pytest.mark.parametrize("missed", [0, 1, 5, 6])
def test_after_a_missed_step_the_head_starts_again_and_spoils_nothing_cached(tiny, drafter, missed):
    worker = Worker(tiny, drafter, withhold=True)
    propose = worker.runner.speculation.drafter.propose

    def nothing(asks, active):
        return [NO_DRAFTS] * len(asks)

    def miss(step):
        worker.runner.speculation.drafter.propose = nothing if step == missed else propose

    (answer,) = worker.run([job(0, ids(11, 0))], before_drafting=miss)
    assert {length for _, _, length in worker.drafts} >= set(range(11 + missed + BLOCK + 2, 40))

    # This prompt finds in the cache all the KV that was sound.
    again, cold = job(1, answer.tokens[: 11 + missed]), Worker(tiny, drafter, withhold=True)
    if missed:
        assert worker.run([again])[0].cached_tokens == 10 + missed
        cold.run([again])
        assert worker.tokens() == cold.tokens()


def test_it_drafts_up_to_the_last_position_of_the_pool(tiny, drafter):
    worker = Worker(tiny, drafter, pool=32, withhold=True)
    worker.run([job(0, ids(9, 0), max_tokens=23)])
    assert max(length for _, _, length in worker.drafts) == 30


@pytest.mark.parametrize("adaptive", [False, True])
@pytest.mark.parametrize("keys", [{}, {"quantization": "fp8", "cache": {"dtype": "fp8"}}], ids=["bf16", "fp8"])
def test_tokens_and_logprobs_are_those_of_no_drafter(tiny, drafter, keys, adaptive):
    penalties = {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "presence_penalty": 0.2, "top_k": 3}
    jobs = [*JOBS, job("penalised", ids(9, 7), temperature=0.8, logit_bias=FOUR_LETTERS, **penalties)]
    plain = Worker(tiny, {}, **keys)
    worker = Worker(tiny, {"speculative_config": drafter["speculative_config"] | {"adaptive": adaptive}}, **keys)
    plain.run(jobs, choices=2)
    answers = worker.run(jobs, choices=2)
    # With adaptive drafting, the machine's speed decides how many drafts follow the first.
    assert sum(answer.drafts_proposed if adaptive else answer.drafts_accepted for answer in answers)
    assert worker.said == plain.said


def test_rejection_sampling_gets_each_drafts_own_distribution(tiny, tmp_path):
    folder = make_block_head(tmp_path, tiny, "speculators", draft_vocab_size=300)
    head, worker = BlockHead.load(folder, tiny), Worker(tiny, dspark(folder, use_rejection_sampling=True))
    worker.run([job(0, ids(9, 0), max_tokens=8, temperature=0.7)])
    (target, kv), proposal = load_model(tiny, capture=head.captured), worker.drafts["0", 0, 10]
    target.forward([Span(ids(9, 0), 0, [range(len(kv))], 0)])
    hidden = np.hstack([target.result(f"hidden.{layer}") for layer in head.captured])
    logits, _ = draft_natively(head, [worker.said["0", 0][0].id, *proposal.tokens], hidden)
    distributions = np.array(proposal.distributions)
    np.testing.assert_allclose(distributions[:, head.token_ids], (logits / 0.7).softmax(-1), rtol=1e-3)
    assert not np.delete(distributions, head.token_ids, 1).any()


def cutting_at(worker, least_chance):
    """Stands in for the measured costs, which would set the width and the chance that a draft needs."""
    adaptive = worker.runner.speculation.adaptive
    adaptive.choose, adaptive.observe_verdict, adaptive._least_chance = lambda _: 4, lambda *_: None, least_chance
    return worker


def test_the_confidence_head_cuts_each_block_by_its_own_chances(tiny, head):
    whole, cut = (cutting_at(Worker(tiny, dspark(head, adaptive=True), withhold=True), bar) for bar in (0, 0.3))
    whole.run(JOBS)
    cut.run(JOBS)
    kept = {place: int((np.cumprod(each.confidences) >= 0.3).sum()) for place, each in whole.drafts.items()}
    assert set(kept.values()) >= {0, 1, 2, 3}
    assert cut.tokens() == {place: whole.tokens()[place][:count] for place, count in kept.items() if count}

    loaded, (target, kv), prompt = BlockHead.load(head, tiny), load_model(tiny, capture=(0, 1)), JOBS[5].prompt[:]
    target.forward([Span(prompt, 0, [range(len(kv))], 0)])
    proposal = whole.drafts["5", 0, len(prompt) + 1]
    hidden = np.hstack([target.result("hidden.0"), target.result("hidden.1")])
    _, confidences = draft_natively(loaded, [whole.said["5", 0][0].id, *proposal.tokens], hidden)
    assert proposal.confidences == confidences.tolist()


def test_with_cuts_by_confidence_rejection_sampling_keeps_the_distribution(tiny, head):
    """Chi-squared, of the second and third tokens together, against as many answers with no drafter."""
    jobs = [job(i, ids(5, 0), max_tokens=5, temperature=3, logit_bias=FOUR_LETTERS, seed=i) for i in range(3000)]
    worker = cutting_at(Worker(tiny, dspark(head, adaptive=True, use_rejection_sampling=True)), 0.25)
    ours, plain = (Counter(tuple(a.tokens.output[1:3]) for a in each.run(jobs)) for each in (worker, Worker(tiny, {})))
    assert len({len(proposal) for (_, _, length), proposal in worker.drafts.items() if length == 6}) > 1
    assert len(plain) == len(LETTERS) ** 2
    assert (
        sum((ours[pair] - plain[pair]) ** 2 / (ours[pair] + plain[pair]) for pair in ours + plain) < 37.7
    )  # p = 0.001
