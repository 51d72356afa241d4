"""What a worker learns of its steps' costs, and the steps that it plans from them and from its targets."""

from types import SimpleNamespace

import pytest

from kvbaton.config import LatencyTargets
from kvbaton.model.prefill_work import prefill_work, tokens_within
from kvbaton.v1.job_pb2 import Token, Update
from kvbaton_engine.sampling.proposal import NO_DRAFTS
from kvbaton_engine.scheduling.chunk import Chunk, Outcome
from kvbaton_engine.scheduling.step_costs import PRICE_LASTS, PROMPT_STEPS_KEPT, StepCosts
from kvbaton_engine.scheduling.step_timer import StepTimer
from kvbaton_engine.scheduling.targets import resolve_targets
from kvbaton_engine.scheduling.time_limit import LEAST_ROWS, TimeLimit
from support.rig import Rig
from support.toy import reference, toy_job

FLAT = 10**9  # a doubling position at which attention costs nothing
STEP_S, TOKEN_S = 0.010, 0.001


def chunk(rows=1, start=0, answer=None, **outcome):
    return Chunk(answer, None, start, start + rows, NO_DRAFTS, True, rows, outcome=Outcome(**outcome))


def measured(doubling=FLAT):
    costs = StepCosts(doubling)
    costs.observe([chunk()], STEP_S)
    costs.observe([chunk(), chunk(100)], STEP_S + TOKEN_S * prefill_work(0, 100, doubling))
    return costs


def sizes(chunks):
    return [each.end - each.start for each in chunks]


@pytest.mark.parametrize(("start", "tokens"), [(0, 1), (0, 5000), (30_000, 64)])
def test_work_converts_to_tokens_and_back(start, tokens):
    assert tokens_within(prefill_work(start, start + tokens, 1728), start, 1728) == pytest.approx(tokens)


def test_a_prompt_is_priced_by_what_it_adds_to_a_step():
    costs = measured(doubling=1000)
    assert (costs.quickest, costs.token_seconds) == pytest.approx((STEP_S, TOKEN_S))


def test_a_stall_is_soon_forgotten_and_so_is_a_price_that_is_never_tried():
    costs = measured()
    costs.observe([chunk(100)], 60)
    for _ in range(PROMPT_STEPS_KEPT):
        costs.observe([chunk(100)], STEP_S + 100 * TOKEN_S)
    assert costs.token_seconds == pytest.approx(TOKEN_S)
    for _ in range(PRICE_LASTS + 1):
        costs.observe([chunk()], 2 * STEP_S)
    assert (costs.token_seconds, costs.quickest) == (0, STEP_S)


def test_rows_that_ride_for_free_do_not_make_a_long_prompt_look_free():
    costs = StepCosts(FLAT)
    costs.observe([chunk()], STEP_S)
    costs.observe([chunk(), chunk(99)], STEP_S)
    assert TimeLimit(2 * STEP_S, costs).prompt_rows([], 0) == pytest.approx(200, abs=1)


def test_fewer_tokens_fit_late_in_a_prompt():
    limit = TimeLimit(STEP_S + 100 * TOKEN_S, measured(doubling=1000))
    assert [limit.prompt_rows([], start) for start in (0, 1000, 3000)] == [96, 50, 25]


@pytest.mark.parametrize(("spare_ms", "expected"), [(29.5, [1, 30]), (59.5, [1, 40, 20]), (500, [1, 40, 23])])
def test_prompts_get_the_time_that_decodes_leave_within_max_num_tokens(spare_ms, expected):
    rig = Rig(blocks=64, max_num_tokens=64, depth=1)
    answers = rig.add(toy_job([1], 9, eos=False))
    rig.step()
    rig.time_limit = TimeLimit(STEP_S + spare_ms / 1000, measured())
    answers += [*rig.add(toy_job([2] * 40, 1)), *rig.add(toy_job([3] * 50, 1))]
    rig.plan()
    rig.scheduler.top_up(rig.steps[0], rig.time_limit)  # which finds it full
    assert sizes(rig.step()) == expected
    rig.drain()
    assert [rig.output(answer) for answer in answers] == [reference(answer.job) for answer in answers]


def test_prompts_advance_under_a_target_that_no_step_can_meet():
    rig = Rig()
    rig.time_limit = TimeLimit(STEP_S / 10, measured())
    rig.add(toy_job([2] * 40, 1))
    assert [sizes(rig.step()) for _ in range(3)] == [[LEAST_ROWS], [LEAST_ROWS], [40 - 2 * LEAST_ROWS]]


def test_without_chunking_a_prompt_is_one_step_however_long_that_takes():
    rig = Rig(chunked_prefill=False)
    rig.time_limit = TimeLimit(2 * STEP_S, measured())
    for token in (2, 3):
        rig.add(toy_job([token] * 30, 1))
    assert [sizes(rig.step()) for _ in range(2)] == [[30], [30]]


@pytest.mark.parametrize(
    ("wanted", "step", "expected"),
    [
        ({}, 0, (2, 0.05, 0.2)),
        ({}, 0.002, (2, 0.05, 0.2)),
        ({}, 0.1, (24, 0.6, 2.4)),
        ({"tpot_ms": 10}, 0.1, (0.4, 0.01, 0.04)),
        ({"ttft_ms": 500, "max_pause_ms": 900}, 0.1, (0.5, 0.6, 0.9)),
    ],
)
def test_targets_that_are_not_given_follow_from_the_step(wanted, step, expected):
    assert resolve_targets(LatencyTargets(**wanted), step) == pytest.approx(expected)


@pytest.fixture
def streams(monkeypatch):
    """A timer that aims for 90 ms a token and steps of at most 450, and a way to end a step after so many seconds."""
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr("kvbaton_engine.scheduling.step_timer.monotonic", lambda: clock.now)
    timer = StepTimer(LatencyTargets(tpot_ms=100, max_pause_ms=1000), measured(), decodes=True)

    def step(seconds, tokens, late=""):
        clock.now += seconds
        chunks = [chunk(answer=name, update=Update(tokens=[Token()] * count)) for name, count in tokens.items()]
        timer.retire([*chunks, *(chunk(answer=name, late_masks=True) for name in late)], {*tokens, *late})
        return timer.step_seconds()

    return step


def test_a_stream_lends_its_lead_but_never_pauses_for_too_long(streams):
    assert streams(0, {"a": 1}) == pytest.approx(0.09)
    assert streams(0.01, {"a": 1}) == pytest.approx(0.11)
    assert streams(0.01, {"a": 100}) == pytest.approx(0.45)


def test_the_stream_that_is_furthest_behind_decides_until_it_ends(streams):
    streams(0, {"a": 1, "b": 1})
    assert streams(0.29, {"a": 9, "b": 1}) == pytest.approx(0.04)
    assert streams(0, {"a": 1}) > 0.09
    assert streams(0, {}) == pytest.approx(0.45)


def test_a_stream_that_waits_for_its_grammar_does_not_shorten_steps(streams):
    streams(0, {"a": 1})
    streams(1, {}, late="a")
    assert streams(1, {"a": 1}) == pytest.approx(0.09)


def test_a_ctx_sizes_its_steps_for_first_tokens_and_a_pipeline_for_its_stages():
    wanted = LatencyTargets(ttft_ms=4000, max_pause_ms=100)
    assert StepTimer(wanted, measured(), decodes=False).step_seconds() == pytest.approx(0.9)
    assert StepTimer(wanted, measured(), decodes=False, stages=3).step_seconds() == pytest.approx(0.3)
    assert StepTimer(wanted, StepCosts(FLAT), decodes=False).limit() is None


def test_a_ctx_whose_weights_take_long_to_read_keeps_its_steps_long():
    read_s, costs, rows = 0.6, StepCosts(FLAT), LEAST_ROWS
    timer = StepTimer(LatencyTargets(), costs, decodes=False)
    for _ in range(20):
        costs.observe([chunk(rows)], read_s + rows * TOKEN_S)
        rows = timer.limit().prompt_rows([], 0)
    assert rows * TOKEN_S > 2 * read_s
