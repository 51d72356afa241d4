import gc
import random
import sys
import tracemalloc
from collections import Counter

import pytest

from kvbaton_engine.kv_cache.block_table import Allocation
from kvbaton_engine.speculative import suffix_automaton
from kvbaton_engine.speculative.base import Ask
from kvbaton_engine.speculative.suffix_automaton import CATCH_UP_TOKENS, PROMPT_OVERLAP, REQUEST_TOKENS, SuffixDrafter
from kvbaton_engine.speculative.suffix_match import Cursor, SuffixAutomaton, as_characters, scan
from support.toy import toy_answer, toy_job

WIDTH = 3
LETTERS = [0, 1, 0x100, 0xD800, 0xDC00, 262_143]  # among them, ids that as characters would be surrogates


def repetitive(rng, count):
    letters, text = rng.sample(LETTERS, rng.randint(1, 4)), []
    while len(text) < count:
        start = rng.randint(0, len(text))
        text += text[start : start + rng.randint(1, 20)] if rng.random() < 0.3 else [rng.choice(letters)]
    return text[:count]


def by_brute_force(text, sequence, max_length):
    """The length of the sequence's longest end that is in the text, and where it first ends there."""
    best = (0, 0)
    for end in range(1, len(text) + 1):
        length = 0
        while length < min(end, len(sequence), max_length) and text[end - length - 1] == sequence[-length - 1]:
            length += 1
        best = (length, end) if length > best[0] else best
    return best


@pytest.mark.parametrize("max_length", [1, 2, 5, sys.maxsize])
def test_the_automaton_and_the_scan_find_the_first_longest_match(max_length):
    for seed in range(60):
        rng, fixed, growing = random.Random(seed), SuffixAutomaton(), SuffixAutomaton()
        both, split = repetitive(rng, 70), rng.randint(0, 40)
        other, tokens = both[:split], both[split:]
        for token in other:
            fixed.append(token)
        in_other, in_itself = Cursor(fixed, max_length), Cursor(growing, max_length)
        for count, token in enumerate(tokens, 1):
            in_other.advance(token)
            in_itself.advance(token)
            growing.append(token)
            for cursor, text in ((in_other, other), (in_itself, tokens[: count - 1])):
                scanned = scan(as_characters(text), as_characters(tokens[:count]), max_length)
                assert cursor.match == scanned == by_brute_force(text, tokens[:count], max_length), seed


class Choice:
    def __init__(self, job, index=0):
        self.answer, self.allocation = toy_answer(job, index), Allocation([], [])

    def ask(self, tokens, width=WIDTH):
        self.answer.tokens.output += tokens
        return Ask(self.answer, self.allocation, 0, len(self.answer.tokens) - 1, width)


def drafts(drafter, asks):
    return [list(proposal.tokens) for proposal in drafter.propose(asks, active=True)]


def first_drafts(tokens, max_length=None):
    return drafts(SuffixDrafter(max_length), [Choice(toy_job(tokens[:-1], 9)).ask(tokens[-1:])])[0]


def test_the_longest_match_wins_and_then_the_first():
    tokens = [2, 3, 7, 7, 7, 1, 2, 3, 8, 8, 8, 1, 2, 3, 9, 9, 1, 2, 3]
    assert first_drafts(tokens) == [8, 8, 8]
    assert first_drafts(tokens, max_length=2) == [7, 7, 7]
    assert first_drafts([9, 1, 2, 1, 2]) == [1, 2, 1]
    assert first_drafts([1, 2, 3]) == []


@pytest.mark.parametrize("overlap", [4, PROMPT_OVERLAP])
def test_drafts_depend_only_on_the_tokens_through_any_pause_resume_or_backlog(monkeypatch, overlap):
    monkeypatch.setattr(suffix_automaton, "PROMPT_OVERLAP", overlap)
    for seed in range(60):
        rng = random.Random(seed)
        monkeypatch.setattr(suffix_automaton, "CATCH_UP_TOKENS", rng.choice([0, 5, 1000]))
        monkeypatch.setattr(suffix_automaton, "REQUEST_TOKENS", rng.choice([50, 10_000, 10_000]))
        max_length, text = rng.choice([None, None, 3]), repetitive(rng, 200)
        drafter, job = SuffixDrafter(max_length), toy_job(text[: rng.randint(1, 90)], 999)
        choices = [Choice(job, index) for index in range(2)]
        for _ in range(15):
            if rng.random() < 0.1:  # preempted
                rng.choice(choices).allocation = Allocation([], [])
            if rng.random() < 0.05:  # moved to another worker
                drafter = SuffixDrafter(max_length)
            asks = [c.ask(text[rng.randrange(190) :][: rng.randint(1, 4)], rng.choice([0, 5, 5, 5])) for c in choices]
            for ask, proposed in zip(asks, drafts(drafter, asks), strict=True):
                tokens, limit = list(ask.answer.tokens), max_length or sys.maxsize
                length, end = by_brute_force(tokens[:-1], tokens, limit)
                if length > overlap:  # only then can the bound on crossing the prompt's end matter
                    own = tokens[(start := max(0, len(job.prompt) - overlap)) :]
                    in_prompt, in_own = by_brute_force(job.prompt, own, limit), by_brute_force(own[:-1], own, limit)
                    end = start + in_own[1] if in_own[0] > in_prompt[0] else in_prompt[1]
                assert proposed == ((tokens[end:] * ask.width)[: ask.width] if length else []), seed


@pytest.fixture
def work(monkeypatch):
    """Counts the tokens that are indexed, and the scans."""
    counts = Counter()

    def counted(function):
        def call(*arguments):
            counts[function.__name__] += 1
            return function(*arguments)

        return call

    monkeypatch.setattr(SuffixAutomaton, "append", counted(SuffixAutomaton.append))
    monkeypatch.setattr(suffix_automaton, "scan", counted(scan))
    return counts


def test_a_long_prompt_is_indexed_a_little_at_a_time_and_once_for_all_choices(work):
    drafter, job, steps = SuffixDrafter(), toy_job([1, 2, 3] * 2000, 999), 30
    choices = [Choice(job, index) for index in range(8)]
    for step in range(steps):
        before = work.copy()
        assert drafts(drafter, [choice.ask([1, 2, 3]) for choice in choices]) == [[1, 2, 3]] * 8
        assert (work - before)["append"] <= CATCH_UP_TOKENS + 8 * (WIDTH + 1), step
    assert work - before == {"append": 8 * 3}
    assert work["append"] == 6000 + 8 * (PROMPT_OVERLAP + 3 * steps)


def test_a_worker_that_only_prefills_builds_no_index(work):
    assert first_drafts([1, 2, 3] * 100) == [1, 2, 3]
    assert not work["append"]


def test_the_prompts_of_one_request_share_a_bound_on_what_is_indexed(work, monkeypatch):
    monkeypatch.setattr(suffix_automaton, "REQUEST_TOKENS", 500)
    drafter, choices = SuffixDrafter(), [Choice(toy_job([1, 2, 3] * 100, 999, request="one")) for _ in range(4)]
    for _ in range(9):
        assert drafts(drafter, [choice.ask([1, 2, 3]) for choice in choices]) == [[1, 2, 3]] * 4
    assert work["append"] == 500


def test_that_bound_is_under_200_mb_and_the_memory_goes_with_the_request():
    drafter, count = SuffixDrafter(), 3000
    choice = Choice(toy_job(random.Random(0).choices([1000, 1001], k=count), 999))  # two letters split the most states
    gc.collect()  # which empties the lists of free objects that would be reused untraced
    tracemalloc.start()
    try:
        for _ in range(15):
            drafts(drafter, [choice.ask([1000])])
        held, _ = tracemalloc.get_traced_memory()
        del choice
        left, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held / count * REQUEST_TOKENS < 200e6
    assert left < held / 20
