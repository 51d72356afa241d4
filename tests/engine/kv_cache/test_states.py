"""A recurrent state under the real scheduler: where snapshots are left, and how many blocks a sequence holds."""

import pytest

from kvbaton_engine.kv_cache.forks import REWRITTEN_TOKENS
from kvbaton_engine.sampling.proposal import Proposal
from kvbaton_router.workers.cache_index import CacheIndex
from support.answers import ids
from support.caches import catch_up, cut_prompt, feed_of
from support.family_runs import job, run_jobs
from support.rig import Rig
from support.toy import HYBRID, reference, toy_answer, toy_job

SIZE = 4
SYSTEM = [1, 2, 3] * 14


def hybrid(**options):
    return Rig(**{"blocks": 128, "size": SIZE, "windows": HYBRID, "spare": 40, "max_num_tokens": 16} | options)


def ask(rig, *prompts, max_tokens=6, n=1):
    """Returns the first one's answer, or with several prompts the cached tokens of each."""
    jobs = [rig.add(toy_job(prompt, max_tokens, eos=False), n) for prompt in prompts]
    rig.drain()
    for answer in (answer for choices in jobs for answer in choices):
        assert rig.output(answer) == reference(answer.job, answer.index, HYBRID)
    return jobs[0][0] if len(jobs) == 1 else [choices[0].cached_tokens for choices in jobs]


@pytest.mark.parametrize("lookahead", [0, 1])
def test_a_repeated_prompt_computes_only_its_last_token(lookahead):
    rig = hybrid(lookahead=lookahead)
    assert [ask(rig, SYSTEM).cached_tokens for _ in range(3)] == [0, len(SYSTEM) - 1, len(SYSTEM) - 1]


@pytest.mark.parametrize("reuse", [True, False])
def test_choices_share_one_prefill(reuse):
    rig = hybrid(block_reuse=reuse, partial_reuse=reuse)
    assert ask(rig, SYSTEM, n=4).cached_tokens == 0
    assert rig.counters.prompt_tokens_computed == len(SYSTEM)


@pytest.mark.parametrize(("drafter", "depth"), [(None, 1), (None, 2), ("model", 2)])
def test_the_next_turn_resumes_at_the_end_of_the_answer(drafter, depth):
    rig, conversation = hybrid(drafter=drafter, depth=depth), SYSTEM
    for turn in range(3):
        answer = ask(rig, [*conversation, 4, 5, 6], max_tokens=9)
        assert answer.cached_tokens == (len(conversation) - 1 if turn else 0)
        conversation = list(answer.tokens)


@pytest.mark.parametrize("dropped", [2, REWRITTEN_TOKENS])
@pytest.mark.parametrize("partial", [True, False])
def test_a_next_turn_that_rewrites_the_prompts_end_resumes_just_before_it(dropped, partial):
    rig = hybrid(partial_reuse=partial)
    ask(rig, SYSTEM + [7] * dropped)
    assert len(SYSTEM) - REWRITTEN_TOKENS - SIZE < ask(rig, SYSTEM + [8] * 20).cached_tokens <= len(SYSTEM)


@pytest.mark.parametrize("at_once", [False, True])
def test_a_shared_system_prompt_is_computed_twice_and_no_more(at_once):
    rig, prompts = hybrid(depth=2), [SYSTEM + [token] * 20 for token in range(4, 9)]
    cached = ask(rig, *prompts) if at_once else [ask(rig, prompt).cached_tokens for prompt in prompts]
    assert cached == [0, 0, 40, 40, 40]
    assert rig.counters.prompt_tokens_computed == sum(map(len, prompts)) - sum(cached)


def test_cached_kv_counts_for_nothing_once_its_snapshots_are_evicted():
    rig = hybrid(spare=0)
    ask(rig, SYSTEM)
    for token in range(4, 8):
        ask(rig, [token] * 5)
    assert rig.blocks.match_pages(rig.scheduler.batch.lookup(toy_answer(toy_job(SYSTEM, 1)))) == 40
    assert ask(rig, SYSTEM).cached_tokens == 0


def test_a_preempted_answer_resumes_from_its_own_state():
    rig = hybrid(max_batch_size=1)
    (answer,) = rig.add(toy_job(SYSTEM, 20, eos=False))
    while answer.output_length < 10:
        rig.step()
    rig.scheduler.batch.preempt(rig.scheduler.batch.running[answer])
    rig.drain()
    assert rig.output(answer) == reference(answer.job, 0, HYBRID)
    assert (rig.counters.prompt_tokens_computed, answer.cached_tokens) == (len(SYSTEM), 0)


def test_refused_drafts_are_taken_back_without_computing_a_token_twice():
    rig = hybrid(drafter="model", depth=2)
    answer = ask(rig, SYSTEM, max_tokens=60)
    assert 0 < answer.drafts_accepted < answer.drafts_proposed
    assert rig.counters.prompt_tokens_computed == len(SYSTEM)


@pytest.mark.parametrize(("drafter", "kept"), [(None, 0), ("ngram", 3)])
def test_handed_off_drafts_are_cut_to_what_can_be_taken_back(drafter, kept):
    rig, reserved = hybrid(drafter=drafter), []
    answer = toy_answer(toy_job([5] * 6, 20, eos=False))
    rig.scheduler.expect(answer, reserved.append)
    answer.commit(7)
    rig.scheduler.start(reserved[0], {"target.0": range(6), "target.1": range(6)}, Proposal([9] * 5))
    assert [len(chunk.drafts) for chunk in rig.step()] == [kept]


@pytest.mark.parametrize(("drafter", "decoding"), [(None, 2), ("ngram", 5)])
def test_the_states_that_a_sequence_holds_do_not_grow_with_its_length(drafter, decoding):
    for length in (40, 400):
        rig, held = hybrid(drafter=drafter, depth=2), []
        (answer,) = rig.add(toy_job([1, 2] * (length // 2), 20, eos=False))
        while rig.step():
            held.append((answer.output_length, rig.blocks.allocators[1].in_use))
        assert max(blocks for _, blocks in held) == decoding + 3
        assert {blocks for tokens, blocks in held if 1 < tokens < 20} == {decoding}
        assert len(rig.blocks.allocators[1].index.blocks) == 3


def test_a_lease_holds_one_state():
    rig = hybrid(drafter="ngram")
    (answer,) = rig.add(toy_job(SYSTEM, 9, eos=False))
    while not answer.output_length:
        rig.step()
    table = rig.scheduler.detach(answer).tables[1]
    assert table.held == table.blocks
    assert rig.blocks.allocators[1].in_use == 1


def test_a_router_counts_on_snapshots_and_not_on_the_kv_before_them():
    rig, index = hybrid(spare=2), CacheIndex()
    feed = feed_of(rig.blocks)

    def believed(prompt):
        catch_up(index, feed)
        return len(prompt) - index.match(cut_prompt(prompt, index)).uncached

    ask(rig, SYSTEM + [4] * 20)
    assert (believed(SYSTEM + [5] * 20), believed(SYSTEM + [4] * 21)) == (0, 60)
    ask(rig, SYSTEM + [5] * 20)
    assert believed(SYSTEM + [6] * 20) == 40
    for token in range(6, 14):
        ask(rig, [token] * 3)
    assert believed(SYSTEM + [4] * 21) == 0
    assert not index.stored - set(rig.blocks.allocators[1].index.names)


@pytest.mark.parametrize(("length", "reported"), [(41, 0), (44, 44)])
def test_after_a_handoff_a_router_hears_only_of_a_snapshot_whose_name_covers_the_prompt(length, reported):
    """The next turn may rewrite the prompt's last token, and would then find no snapshot here at all."""
    rig, index, reserved = hybrid(), CacheIndex(), []
    answer = toy_answer(toy_job([5] * length, 3, eos=False))
    rig.scheduler.expect(answer, reserved.append)
    answer.commit(7)
    rig.scheduler.start(reserved[0], dict.fromkeys(["target.0", "target.1"], range(length)), Proposal())
    rig.drain()
    catch_up(index, feed_of(rig.blocks))
    assert 99 - index.match(cut_prompt([*answer.tokens, *[6] * 99][:99], index)).uncached == reported


def test_a_real_models_state_gives_the_same_bits_from_the_end_of_an_answer_and_after_a_preemption(example):
    model, cold = example("qwen3_5_text"), {"kv_cache_config": {"enable_block_reuse": False}}
    jobs = [job(ids(20, seed), seed) for seed in range(4)]
    answers, _ = run_jobs(model, [jobs], **cold)
    crowded, counters = run_jobs(model, [jobs], kv_cache_config={"tokens_per_block": SIZE, "max_tokens": 100})
    assert crowded == answers and counters.preemptions

    turn = job([*jobs[0].prompt, *(token.id for token in answers[0]), *ids(5, "question")], seed=9)
    (_, resumed), counters = run_jobs(model, [jobs[:1], [turn]])
    assert [resumed] == run_jobs(model, [[turn]], **cold)[0]
    assert counters.prompt_tokens_computed == 20 + 1 + 5  # the answer's last token had not been computed
