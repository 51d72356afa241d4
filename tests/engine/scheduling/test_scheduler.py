"""The real scheduler, block manager, runner and drafters, around a toy model."""

from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvbaton.setup_error import SetupError
from kvbaton_engine import runner
from kvbaton_engine.kv_cache.claims import BlockRequest
from kvbaton_engine.sampling.proposal import Proposal
from kvbaton_engine.scheduling.admission import PATIENCE
from support.rig import Rig, SlowGuide
from support.toy import DENSE, HYBRID, STATE, ToyLogits, ToyModel, reference, toy_answer, toy_job


@pytest.fixture(autouse=True, scope="module")
def no_wait_for_masks():
    with mock.patch.object(runner, "wait"):
        yield


def sizes(chunks):
    return [chunk.end - chunk.start for chunk in chunks]


long_prompts = st.builds(
    lambda shared, own: [1] * shared + own, st.integers(8, 26), st.lists(st.integers(1, 2), max_size=4)
)
requests = st.tuples(
    st.lists(st.integers(1, 2), min_size=1, max_size=14)
    | long_prompts,  # the prompt; two letters, so that prefixes collide
    st.integers(0, 10),  # max_tokens
    st.integers(1, 3),  # choices
    st.integers(0, 3),  # steps before the next request
    st.sampled_from([None, None, None, 0, 1, 4]),  # steps before it is aborted
    st.sampled_from([False, False, True]),  # whether it has a grammar, whose masks come as each request does
)


@settings(max_examples=600)
@given(
    st.lists(requests, min_size=1, max_size=8),
    st.integers(1, 7),
    st.integers(0, 4),
    st.booleans(),
    st.fixed_dictionaries(
        {
            "drafter": st.sampled_from([None, "ngram", "sa", "model"]),
            "windows": st.sampled_from(
                [DENSE, DENSE, (1,), (3,), (None, 2), (None, 6), (9, 4), HYBRID, HYBRID, (3, STATE), (STATE,)]
            ),
            "lookahead": st.integers(0, 1),
            "depth": st.integers(1, 3),
            "stages": st.sampled_from([1, 1, 2, 3]),
            "max_batch_size": st.integers(1, 6),
            "max_num_tokens": st.integers(1, 20) | st.integers(1, 4),
            "chunked_prefill": st.booleans(),
            "block_reuse": st.booleans(),
            "partial_reuse": st.booleans(),
            "last_chunk": st.sampled_from([0, 0, 1, 2]),
        }
    ),
)
def test_every_answer_is_right_and_no_block_leaks_in_any_traffic(traffic, size, spare_blocks, eager, options):
    longest = max(24, *(len(prompt) + max_tokens for prompt, max_tokens, *_ in traffic))
    rig = Rig(blocks=-(-longest // size), size=size, spare=spare_blocks, **options)
    rig.tops_up = rig.scheduler.limits.stages == 1
    kept = []
    for number, (prompt, max_tokens, n, pause, abort_after, guided) in enumerate(traffic):
        for guide in rig.guides:
            guide.reply()
        answers = rig.add(toy_job(prompt, max_tokens, seed=number % 2), n, SlowGuide() if guided else None)
        for _ in range(pause if abort_after is None else abort_after):
            rig.plan()
            if eager:
                rig.run_ahead()
            rig.step()
        if abort_after is None:
            kept += answers
            continue
        rig.plan()
        for answer in answers:
            rig.scheduler.abort(answer)
    rig.drain()
    for answer in kept:
        assert rig.output(answer) == reference(answer.job, answer.index, options["windows"])
        assert [bool(update.finish_reason) for update in rig.updates[answer]][::-1].index(True) == 0
        assert sum(bool(update.finish_reason) for update in rig.updates[answer]) == 1


def test_decodes_come_before_a_long_prompt():
    rig = Rig(max_num_tokens=8)
    rig.add(toy_job([1, 2], 9, eos=False))
    rig.step()
    rig.add(toy_job([3] * 20, 1))
    assert [sizes(rig.step()) for _ in range(4)] == [[1, 7], [1, 7], [1, 6], [1]]


@pytest.mark.parametrize("drafter", ["ngram", "sa", "model"])
def test_drafts_do_not_starve_a_prompt(drafter):
    rig = Rig(drafter=drafter, depth=2, max_num_tokens=8)
    early = [rig.add(toy_job([token], 50, eos=False))[0] for token in (1, 2)]
    rig.step()
    (late,) = rig.add(toy_job([3] * 8, 1))
    while not late.finished:
        rig.step()
    assert not any(answer.finished for answer in early)
    rig.drain()
    assert all(rig.output(answer) == reference(answer.job) for answer in (*early, late))


def test_short_prompts_pass_a_long_one_but_only_for_so_long():
    rig, passed = Rig(max_num_tokens=4), 0
    (long,) = rig.add(toy_job([1] * 12, 1))
    while not long.finished:
        (short,) = rig.add(toy_job([2] * 4, 1, cache_salt=str(rig.counters.prompt_tokens_computed)))
        rig.step()
        passed += short.finished
    assert passed == PATIENCE * (12 - 4) // 4


def test_a_prompt_is_as_short_as_its_uncached_part():
    rig = Rig(max_num_tokens=4)
    rig.add(toy_job([1] * 20, 1))
    rig.drain()
    rig.add(toy_job([2] * 8, 1))
    (warm,) = rig.add(toy_job([1] * 20 + [3] * 4, 1))
    assert [chunk.answer for chunk in rig.step()] == [warm]


def test_what_arrives_joins_the_step_that_has_not_begun_as_far_as_it_fits():
    rig = Rig(depth=2, max_num_tokens=8)
    (early,) = rig.add(toy_job([1, 2], 9, eos=False))
    rig.step()
    rig.plan()
    (late,) = rig.add(toy_job([3] * 20, 2, eos=False))
    for _ in range(2):
        rig.scheduler.top_up(rig.steps[-1])
    assert [sizes(step) for step in rig.steps] == [[1], [1, 7]]
    rig.drain()
    assert [rig.output(answer) for answer in (early, late)] == [reference(early.job), reference(late.job)]


def test_a_prompt_ends_on_a_short_chunk_only_if_nothing_waits_and_its_kv_will_move():
    rig = Rig(max_num_tokens=16, last_chunk=2)
    rig.add(toy_job([1] * 26, 2))
    assert [sizes(rig.step()) for _ in range(3)] == [[16], [8], [2]]
    rig.drain()
    rig.add(toy_job([4] * 26, 1))
    assert [sizes(rig.step()) for _ in range(2)] == [[16], [10]]
    for token in (2, 3):
        rig.add(toy_job([token] * 16, token - 1))
    assert [sizes(rig.step()) for _ in range(3)] == [[16], [14], [2]]


def test_without_chunking_a_prompt_is_one_step():
    rig = Rig(max_num_tokens=8, chunked_prefill=False)
    for prompt in ([1] * 5, [2] * 20):
        rig.add(toy_job(prompt, 1))
    assert [sizes(rig.step()) for _ in range(2)] == [[5], [20]]


@pytest.mark.parametrize("depth", [1, 2])
def test_the_youngest_is_preempted_and_resumes(depth):
    rig = Rig(blocks=4, depth=depth)
    (old,), (young,) = (rig.add(toy_job([token] * 4, 12, eos=False)) for token in (1, 2))
    while not old.finished:
        assert old in [chunk.answer for chunk in rig.step()]
    assert rig.counters.preemptions == 1 and not young.finished
    rig.drain()
    assert rig.output(young) == reference(young.job)


@pytest.mark.parametrize("reuse", [True, False])
def test_choices_share_one_prefill(reuse):
    rig = Rig(block_reuse=reuse, partial_reuse=reuse)
    answers = rig.add(toy_job(range(1, 12), 3), n=4)
    rig.drain()
    assert rig.counters.prompt_tokens_computed == 11
    assert {rig.updates[answer][-1].usage.cached_tokens for answer in answers} == {0}


def test_blocks_of_an_aborted_answer_are_freed_only_when_its_last_step_retires():
    rig = Rig(depth=2, max_num_tokens=4)
    (answer,) = rig.add(toy_job([1] * 8, 4))
    rig.plan()
    rig.scheduler.abort(answer)
    rig.step()
    assert rig.blocks.in_use == 2
    rig.step()
    assert rig.blocks.in_use == 0


def test_a_chunk_that_fails_takes_the_one_planned_after_it_along(monkeypatch):
    rig = Rig(depth=2, max_num_tokens=4)
    (answer,) = rig.add(toy_job([1] * 8, 4))
    monkeypatch.setattr(ToyModel, "forward", lambda _, spans: ToyLogits([1 / (0 in s.tokens) for s in spans], False))
    rig.drain()
    assert [update.HasField("failure") for update in rig.updates[answer]] == [True]


def test_steps_are_planned_ahead_except_past_the_first_token():
    rig, in_flight = Rig(depth=2, max_num_tokens=4), []
    (answer,) = rig.add(toy_job([1] * 8, 4, eos=False))
    while not answer.finished:
        rig.plan()
        in_flight.append([chunk.start for step in rig.steps for chunk in step])
        rig.step()
    assert in_flight == [[0, 4], [4], [8, 9], [9, 10], [10, 11]]
    rig.drain()
    assert rig.output(answer) == reference(answer.job)


def test_a_pipeline_gets_a_group_of_decodes_for_each_stage():
    rig = Rig(depth=4, stages=3)
    for token in range(1, 9):
        rig.add(toy_job([token] * 2, 9, eos=False))
    for _ in range(12):
        rig.step()
        rig.plan()
        assert sorted(map(len, rig.steps)) == [2, 3, 3]
        assert len({chunk.answer for step in rig.steps for chunk in step}) == 8
    rig.drain()


def test_a_pipeline_takes_a_prompts_chunks_in_a_row_unless_it_is_scored():
    for scored, in_flight in ((False, 3), (True, 1)):
        rig = Rig(depth=3, stages=3, max_num_tokens=4)
        rig.add(toy_job([1] * 20, 2, score_prompt=scored))
        rig.plan()
        assert len(rig.steps) == in_flight
        rig.drain()


def test_planning_ahead_loses_no_draft():
    accepted = set()
    for depth in (1, 2):
        rig = Rig(drafter="model", depth=depth)
        (answer,) = rig.add(toy_job([1, 2], 40, eos=False))
        rig.drain()
        accepted.add((answer.drafts_proposed, answer.drafts_accepted))
    assert len(accepted) == 1 and answer.drafts_accepted


def test_a_prompt_waits_for_a_prefix_that_is_in_flight_and_for_no_other():
    rig = Rig(depth=3)
    rig.add(toy_job([1] * 8 + [2], 1))
    rig.plan()
    (stranger,), (kin,) = rig.add(toy_job([3] * 9, 1)), rig.add(toy_job([1] * 8 + [4], 1))
    rig.plan()
    assert [chunk.answer for chunk in rig.steps[-1]] == [stranger]
    rig.drain()
    assert kin.cached_tokens == 8


def test_a_prompt_waits_no_longer_once_the_other_is_past_the_block_that_it_lacks():
    rig = Rig(max_num_tokens=4, lookahead=1)  # so their second blocks have different names
    (long,) = rig.add(toy_job([1] * 8 + [2] * 40, 1))
    rig.step()
    (kin,) = rig.add(toy_job([1] * 8 + [3] * 2, 1))
    assert [rig.step()[0].answer for _ in range(2)] == [long, kin]
    assert kin.cached_tokens == 7


def test_an_answer_that_waits_for_its_kv_is_in_no_step_and_starts_with_the_drafts_that_came():
    rig, reserved = Rig(drafter="model"), []
    waiting = toy_answer(toy_job([5] * 6, 9, eos=False))
    rig.scheduler.expect(waiting, reserved.append)
    (other,) = rig.add(toy_job([1, 2], 30, eos=False))
    for _ in range(5):
        assert [chunk.answer for chunk in rig.step()] == [other]

    waiting.commit(7)
    rig.scheduler.start(reserved[0], {"target.0": range(6)}, Proposal([9, 8]))
    assert {chunk.answer: chunk.drafts for chunk in rig.step()}[waiting] == Proposal([9, 8])


def test_the_block_that_an_answer_is_filling_is_lent_only_once_it_has_left():
    rig = Rig()
    (answer,) = rig.add(toy_job([5] * 6, 9, eos=False))
    rig.step()
    lookup = BlockRequest([5] * 7, "", 6, partial=True)
    assert rig.scheduler.find_loan(lookup, 4, whole_blocks=False).end == 4
    rig.scheduler.abort(answer)
    assert rig.scheduler.find_loan(lookup, 4, whole_blocks=False).end == 6


def test_an_answer_that_is_cancelled_between_its_last_token_and_the_end_of_that_step_is_cached_whole():
    rig = Rig()
    (answer,) = rig.add(toy_job([5] * 6, 1))
    rig.plan()
    rig.run_ahead()
    rig.scheduler.abort(answer)
    rig.drain()
    assert rig.scheduler.count_cached(toy_job([5] * 9, 1)) == 6


@pytest.mark.parametrize("chunked_prefill", [True, False])
def test_scored_prompts_share_a_bounded_part_of_a_step(monkeypatch, chunked_prefill):
    monkeypatch.setattr("kvbaton_engine.scheduling.step_budget.SCORED_ROWS", 8)
    rig = Rig(chunked_prefill=chunked_prefill)
    answers = [rig.add(toy_job([token] * 10, 0, score_prompt=True))[0] for token in (1, 2, 3)]
    assert [sum(sizes(rig.step())) for _ in range(4)] == [8, 8, 8, 6]
    assert [len(update.prompt) for answer in answers for update in rig.updates[answer]] == [10] * 3
    rig.drain()


def test_prompt_scores_survive_chunking_and_a_warm_cache():
    scores = []
    for rig in (Rig(), Rig(max_num_tokens=3)):
        for _ in range(2):
            (answer,) = rig.add(toy_job(range(1, 11), 0, score_prompt=True))
            rig.drain()
            (update,) = rig.updates[answer]
            scores.append(list(update.prompt))
    assert [token.HasField("logprob") for token in scores[0]] == [False] + [True] * 9
    assert scores == [scores[0]] * 4


@pytest.mark.parametrize("where", ["forward", "draws", "sample", "commit", "score", "score the prompt"])
@pytest.mark.parametrize("depth", [1, 2])
def test_an_answer_that_raises_fails_alone(where, depth, monkeypatch):
    rig = Rig(depth=depth)
    (good,) = rig.add(toy_job([1, 2], 6, eos=False, top_logprobs=1))
    scores = {"top_logprobs": 13, "prompt_top_logprobs": 13, "score_prompt": "prompt" in where}
    (bad,) = rig.add(toy_job([13, 13], 6, seed=13, eos=False, **scores))

    def explode(*_):
        raise AssertionError("planted")

    def trap(owner, name, springs):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *arguments: (explode if springs(arguments[-1]) else real)(*arguments))

    if where == "forward":
        trap(ToyModel, "forward", lambda spans: any(span.tokens == [13, 13] for span in spans))
    elif where == "sample":
        trap(ToyLogits, "sample", lambda draws: any(draw.sampling.seed == 13 for draw in draws))
    elif where.startswith("score"):
        trap(ToyLogits, "score", lambda top: 13 in top)
    else:
        setattr(bad, where, explode)
    rig.drain()
    assert rig.output(good) == reference(good.job)
    assert ["planted" in update.failure.message for update in rig.updates[bad]] == [True]


@pytest.mark.parametrize(
    ("owner", "name", "fault"),
    [
        (ToyModel, "forward", lambda _, spans: ToyLogits([1 / 0 for _ in spans], False)),
        (ToyLogits, "sample", lambda _, draws: [1 / 0 for _ in draws]),
        (ToyLogits, "sample", lambda _, draws: [None for _ in draws]),
        (ToyLogits, "score", lambda *_: 1 / 0),
    ],
)
def test_an_engine_that_fails_whatever_the_request_ends_and_blames_nobody(owner, name, fault, monkeypatch):
    rig = Rig()
    rig.add(toy_job([1, 2], 6, top_logprobs=1), n=2)
    monkeypatch.setattr(owner, name, fault)
    with pytest.raises(SetupError, match="its passes fail, whatever the request"):
        rig.step()
    assert not rig.updates


@pytest.mark.parametrize("windows", [DENSE, (None, 3), HYBRID])
def test_a_request_whose_own_kv_breaks_its_passes_ends_no_engine_and_spoils_no_cached_block(windows, monkeypatch):
    rig, job = Rig(windows=windows), toy_job([1, 2], 6, eos=False)
    (spoilt,) = rig.add(job)
    rig.step()
    cached = [region.copy() for region in rig.kv.regions.values()]

    def forward(model, spans, forward=ToyModel.forward):
        if any(span.start for span in spans):
            raise ValueError("it has read the request's KV")
        return forward(model, spans)

    with monkeypatch.context() as patch:
        patch.setattr(ToyModel, "forward", forward)
        rig.drain()
    assert "has read the request's KV" in rig.updates[spoilt][-1].failure.message
    assert all((now == then).all() for now, then in zip(rig.kv.regions.values(), cached, strict=True))
    (again,) = rig.add(job)
    rig.drain()
    assert (rig.output(again), again.cached_tokens) == (reference(job, 0, windows), 1)


@pytest.mark.parametrize("depth", [1, 2])
def test_others_go_on_while_a_mask_is_late_and_its_answer_loses_no_draft(depth):
    jobs = (toy_job([1, 2], 30, seed=seed) for seed in range(99))
    job, guide = next(job for job in jobs if len(reference(job)) == 30), SlowGuide()
    quick, rig = Rig(drafter="model", depth=depth), Rig(drafter="model", depth=depth)
    (unconstrained,) = quick.add(job)
    quick.drain()

    (slow,), (other,) = rig.add(job, guide=guide), rig.add(toy_job([3], 30, eos=False))
    steps = list(iter(rig.step, []))
    assert other.finished and slow.output_length == 1
    assert sum(chunk.answer is slow for step in steps for chunk in step) == 1 + depth  # then it sits out
    rig.drain()
    assert rig.output(slow) == quick.output(unconstrained)
    assert guide.heard[0] == rig.output(slow)[: len(guide.heard[0])]
    assert slow.drafts_accepted == unconstrained.drafts_accepted > 0


def test_an_answer_whose_mask_is_late_can_be_preempted():
    rig = Rig(blocks=4)
    (old,), _ = rig.add(toy_job([1] * 4, 12, eos=False)), rig.add(toy_job([2] * 4, 12), guide=SlowGuide())
    while rig.step():
        pass
    assert old.finished
