"""The real scheduler, block pool, runner and drafters, around a toy model."""

from collections import defaultdict, deque

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvbaton.v1.worker_pb2 import Counters
from kvbaton_engine.blocks import BlockPool
from kvbaton_engine.drafters.draft_target import DraftTarget
from kvbaton_engine.drafters.ngram import NGram
from kvbaton_engine.drafters.speculation import Speculation
from kvbaton_engine.layout import DRAFT, TARGET
from kvbaton_engine.proposal import Proposal
from kvbaton_engine.runner import Runner
from kvbaton_engine.scheduler import PATIENCE, Limits, Scheduler
from support.toy import VOCABULARY, ToyLogits, ToyModel, reference, toy_answer, toy_job, toy_pool


class Rig:
    def __init__(self, blocks=32, size=4, drafter=None, max_batch_size=8, max_num_tokens=64, depth=1, **limits):
        kv, _ = toy_pool(blocks, size, draft=True)
        draft_slots = 3 * (drafter == "model")
        limits = Limits(
            max_batch_size,
            max_num_tokens,
            blocks * size,
            draft_slots=draft_slots,
            max_drafts=3 * bool(drafter),
            **limits,
        )
        drafters = {"ngram": NGram(2), "model": DraftTarget(ToyModel(kv.regions[DRAFT], errs=True), 80, 999, False)}
        self.speculation = drafter and Speculation(drafters[drafter], 3, limits.max_seq_len, len(VOCABULARY))
        self.counters = Counters()
        self.pool = BlockPool(blocks, size)
        self.scheduler = Scheduler(self.pool, limits, self.counters)
        self.told, self.pipelined = deque(), limits.stages > 1
        tell = self._tell if self.pipelined else None
        self.runner = Runner(ToyModel(kv.regions[TARGET]), kv, self.speculation, self.counters, tell)
        self.updates = defaultdict(list)
        self.tops_up = False
        self.depth, self.steps, self.ran = depth, deque(), 0

    def add(self, job, n=1):
        answers = [toy_answer(job, index) for index in range(n)]
        self.scheduler.add(answers)
        return answers

    def plan(self):
        if self.tops_up and self.ran < len(self.steps):
            self.scheduler.top_up(self.steps[-1])
        while len(self.steps) < self.depth and (chunks := self.scheduler.schedule()):
            self.steps.append(chunks)
            self.runner.announce(chunks)

    def _tell(self, copies, spans):
        in_use = [span.blocks[: -(-(span.start + len(span.tokens)) // self.pool.tokens_per_block)] for span in spans]
        self.told.append((copies, [(span.tokens, span.start, span.logit_rows) for span in spans], in_use))

    def run_ahead(self):
        """As a compute thread does that is quicker than the event loop."""
        while self.ran < len(self.steps):
            self._run_next()

    def _run_next(self):
        live = [chunk for chunk in self.steps[self.ran] if chunk.settle()]
        self.ran += 1
        if self.pipelined:  # the earlier stages ran the step as it was when it was planned
            self.runner.announce(live)
            assert self.told.popleft() == self.told.pop()
        self.runner.run(live)
        if self.speculation:
            self.speculation.draft(live)

    def step(self):
        self.plan()
        if not self.steps:
            return []
        if not self.ran:
            self._run_next()
        chunks, self.ran = self.steps.popleft(), self.ran - 1
        for chunk in self.scheduler.retire(chunks):
            if chunk.update:
                self.updates[chunk.answer].append(chunk.update)
        return chunks

    def drain(self):
        while self.step():
            pass
        assert (self.scheduler.waiting, self.scheduler.running, self.pool.in_use) == (0, 0, 0)

    def output(self, answer):
        return [token.id for update in self.updates[answer] for token in update.tokens]


def sizes(chunks):
    return [chunk.end - chunk.start for chunk in chunks]


requests = st.tuples(
    st.lists(st.integers(1, 2), min_size=1, max_size=14),  # the prompt; two letters, so that prefixes collide
    st.integers(0, 10),  # max_tokens
    st.integers(1, 3),  # choices
    st.integers(0, 3),  # steps before the next request
    st.sampled_from([None, None, None, 0, 1, 4]),  # steps before it is aborted
)


@settings(max_examples=400)
@given(
    st.lists(requests, min_size=1, max_size=8),
    st.integers(1, 7),
    st.integers(0, 4),
    st.booleans(),
    st.fixed_dictionaries(
        {
            "drafter": st.sampled_from([None, "ngram", "model"]),
            "depth": st.integers(1, 3),
            "stages": st.sampled_from([1, 1, 2, 3]),
            "max_batch_size": st.integers(1, 6),
            "max_num_tokens": st.integers(1, 20),
            "chunked_prefill": st.booleans(),
            "block_reuse": st.booleans(),
            "partial_reuse": st.booleans(),
            "last_chunk": st.sampled_from([0, 0, 1, 2]),
        }
    ),
)
def test_every_answer_is_right_and_no_block_leaks_in_any_traffic(traffic, size, spare_blocks, eager, options):
    rig = Rig(blocks=-(-24 // size) + spare_blocks, size=size, **options)
    rig.tops_up = rig.scheduler.limits.stages == 1
    kept = []
    for number, (prompt, max_tokens, n, pause, abort_after) in enumerate(traffic):
        answers = rig.add(toy_job(prompt, max_tokens, f"job-{number}", seed=number % 2), n)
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
        assert rig.output(answer) == reference(answer.job, answer.index)
        assert [bool(update.finish_reason) for update in rig.updates[answer]][::-1].index(True) == 0
        assert sum(bool(update.finish_reason) for update in rig.updates[answer]) == 1


def test_decodes_come_before_a_long_prompt():
    rig = Rig(max_num_tokens=8)
    rig.add(toy_job([1, 2], 9, eos=False))
    rig.step()
    rig.add(toy_job([3] * 20, 1))
    assert [sizes(rig.step()) for _ in range(4)] == [[1, 7], [1, 7], [1, 6], [1]]


@pytest.mark.parametrize("drafter", ["ngram", "model"])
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


def test_a_prompt_ends_on_a_short_chunk_only_if_nothing_waits():
    rig = Rig(max_num_tokens=16, last_chunk=2)
    rig.add(toy_job([1] * 26, 1))
    assert [sizes(rig.step()) for _ in range(3)] == [[16], [8], [2]]
    for token in (2, 3):
        rig.add(toy_job([token] * 16, 1))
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
    assert rig.pool.in_use == 2
    rig.step()
    assert rig.pool.in_use == 0


def test_a_chunk_that_fails_takes_the_one_planned_after_it_along(monkeypatch):
    rig = Rig(depth=2, max_num_tokens=4)
    (answer,) = rig.add(toy_job([1] * 8, 4))
    monkeypatch.setattr(ToyModel, "forward", lambda _, spans: ToyLogits([1 / (not spans)], False))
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
    rig = Rig(max_num_tokens=4)
    rig.pool.lookahead = 1  # so their second blocks have different names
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

    reserved[0].table.computed = 6
    waiting.commit(7)
    rig.scheduler.start(reserved[0], waiting, Proposal([9, 8]))
    assert {chunk.answer: chunk.drafts for chunk in rig.step()}[waiting] == Proposal([9, 8])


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


@pytest.mark.parametrize("where", ["forward", "draw", "sample", "commit", "score", "score the prompt"])
@pytest.mark.parametrize("depth", [1, 2])
def test_an_answer_that_raises_fails_alone(where, depth, monkeypatch):
    rig = Rig(depth=depth)
    (good,) = rig.add(toy_job([1, 2], 6, eos=False, top_logprobs=1))
    (bad,) = rig.add(toy_job([13, 13], 6, seed=13, eos=False, top_logprobs=13, score_prompt="prompt" in where))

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
