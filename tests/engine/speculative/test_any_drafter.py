"""Whatever a drafter proposes or does, the answer is the one that there would be with no drafter."""

import asyncio
import json
import random
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import pytest_asyncio

from kvbaton.v1.common_pb2 import FINISH_REASON_STOP, Grammar
from kvbaton.v1.job_pb2 import Choice, Job, Sampling, StopRules
from kvbaton_engine.sampling.answer import Answer
from kvbaton_engine.sampling.prepared_job import PreparedJob
from kvbaton_engine.sampling.proposal import Proposal
from support.answers import FOUR_LETTERS, LETTERS, ids
from support.drafts import ngram
from support.stepped import load_core
from support.tiny_tokenizer import VOCAB_SIZE

pytestmark = pytest.mark.asyncio(loop_scope="module")  # which the grammar processes belong to

WIDTH = 4
POOL = {"kv_cache_config": {"max_tokens": 1024}}


@pytest_asyncio.fixture(scope="module", loop_scope="module", params=["llguidance", "xgrammar"])
async def engines(request, tiny):
    """One with no drafter, and one whose drafter the test replaces."""
    keys = POOL | {"guided_decoding_backend": request.param}
    plain = load_core(tiny, **keys)
    yield plain, replace(load_core(tiny, **keys, **ngram(WIDTH)), grammars=plain.grammars)
    plain.grammars.close()


class Drafter:
    """Proposes a whole block at once."""

    def __init__(self, guess):
        self._guess = guess

    def propose(self, asks, active):
        return [self._guess(ask) for ask in asks]


def job(seed, **fields):
    sampling = Sampling(seed=seed, temperature=seed % 2, top_p=1, repetition_penalty=1.01, logit_bias=FOUR_LETTERS)
    stop = StopRules(max_tokens=40, token_ids=[2])
    return Job(id=str(seed), prompt=ids(9, seed), sampling=sampling, stop=stop, top_logprobs=2, **fields)


async def run(core, jobs, drafter=None):
    """Each job's scored tokens and finish reason, and the answers."""
    scheduler, runner, answers = core.engine.scheduler, core.engine._runner, []
    for each in jobs:
        guide = await core.grammars.open(each.grammar) if each.HasField("grammar") else None
        answers.append(Answer(PreparedJob(each, core.vocabulary, guide), Choice()))
        scheduler.add(answers[-1:])
    if drafter:
        runner.speculation.drafter = drafter
    said = {answer: [] for answer in answers}
    for chunks in iter(scheduler.schedule, []):
        await asyncio.to_thread(runner.run, chunks)
        if drafter:
            runner.speculation.draft(chunks)
        for chunk in scheduler.retire(chunks):
            if chunk.outcome.late_masks:
                await asyncio.wrap_future(chunk.outcome.late_masks)
            else:
                said[chunk.answer] += chunk.outcome.update.tokens
    assert scheduler.block_manager.in_use == 0
    return [(said[answer], answer.finish_reason) for answer in answers], answers


def explode(ask):
    raise RuntimeError("planted")


rng = random.Random(0)
HOSTILE = {
    "random": lambda ask: Proposal([rng.choice([*LETTERS, rng.randrange(VOCAB_SIZE)]) for _ in range(WIDTH)]),
    "all zeros": lambda ask: Proposal([0] * WIDTH, [np.zeros(VOCAB_SIZE, np.float32)] * WIDTH),
    "out of range": lambda ask: Proposal([81, rng.choice([-1, VOCAB_SIZE, 2**40]), 82]),
    "far too many": lambda ask: Proposal([81] * 1000),
    "misshapen distributions": lambda ask: Proposal([81, 82], [np.full(7, np.nan, np.float32)]),
    "not a proposal": lambda ask: None,
    "raising": explode,
}


@pytest.mark.parametrize("kind", HOSTILE)
async def test_a_hostile_drafter_changes_nothing(engines, kind):
    plain, drafting = engines
    jobs = [job(0), job(1), job(3, grammar=Grammar(regex="[ab]{5}c+d"))]
    assert (await run(drafting, jobs, Drafter(HOSTILE[kind])))[0] == (await run(plain, jobs))[0]


async def test_reasoning_may_end_at_any_offset_of_an_accepted_run(engines):
    plain, drafting = engines
    _, (free,) = await run(plain, [job(1)])
    thought = "".join(LETTERS[token] for token in free.tokens[free.prompt_length :])
    schema = json.dumps({"type": "array", "items": {"type": "boolean"}, "minItems": 1, "maxItems": 2})
    lengths = range(1, 2 * WIDTH + 3)
    jobs = [job(1, grammar=Grammar(json_schema=schema, start_after=thought[:length])) for length in lengths]
    expected, _ = await run(plain, jobs)

    # It drafts the thought as if it never ended, so each answer's grammar begins inside a proposal.
    oracle = Drafter(lambda ask: Proposal(free.tokens[len(ask.answer.tokens) :]))
    results, answers = await run(drafting, jobs, oracle)

    assert results == expected
    for length, answer in zip(lengths, answers, strict=True):
        assert answer.finish_reason == FINISH_REASON_STOP
        assert answer.drafts_accepted >= (length - 1) * WIDTH // (WIDTH + 1)
        text = plain.vocabulary.tokenizer.decode(answer.tokens[answer.prompt_length :])
        assert {type(item) for item in json.loads(text.removeprefix(thought[:length]))} == {bool}


async def test_always_draft_gets_drafts_for_that_job_alone_while_drafting_is_off(tiny):
    drafter = {"decoding_type": "DraftTarget", "speculative_model": str(tiny)}
    core = load_core(tiny, **POOL, speculative_config=drafter)
    speculation = core.engine._runner.speculation
    speculation.adaptive.choose = lambda sequences: 0
    said, answers = await run(core, [job(1), job(1, always_draft=True)], speculation.drafter)
    assert said[0] == said[1]
    assert [answer.drafts_proposed > 0 for answer in answers] == [False, True]


@pytest.mark.parametrize(
    ("adaptive", "width", "always_draft", "kept"),
    [(False, 0, False, WIDTH), (True, 2, False, 2), (True, 0, False, 0), (True, 0, True, 1)],
)
async def test_gen_verifies_no_more_of_ctxs_drafts_than_it_would_make(tiny, adaptive, width, always_draft, kept):
    core = load_core(tiny, **POOL, **ngram(WIDTH, adaptive=adaptive))
    if adaptive:
        core.engine._runner.speculation.adaptive.width = width
    answer = Answer(PreparedJob(job(1, always_draft=always_draft), core.vocabulary), Choice())
    with mock.patch.object(core.engine.scheduler, "start") as start:
        core.engine.start(mock.Mock(answer=answer), {}, Proposal([81] * WIDTH))
    assert len(start.call_args.args[-1]) == kept
