from array import array

from kvbaton_engine.kv_cache.block_table import Allocation
from kvbaton_engine.speculative.base import Ask
from kvbaton_engine.speculative.ngram import NGram
from support.toy import toy_answer, toy_job


def propose(drafter, answer, allocation, width):
    (proposal,) = drafter.propose([Ask(answer, allocation, 0, len(answer.tokens) - 1, width)], active=True)
    return list(proposal.tokens)


def look_up(tokens, width=3):
    return propose(NGram(3), toy_answer(toy_job(tokens, 9)), Allocation([], []), width)


def test_the_longest_match_wins_and_then_the_latest():
    assert look_up([1, 2, 3, 4, 5, 9, 2, 7, 1, 2]) == [3, 4, 5]
    assert look_up([2, 3, 9, 2, 7, 8, 6, 2]) == [7, 8, 6]


def test_a_loop_is_followed_round():
    assert look_up([9, 1, 2, 1, 2], width=5) == [1, 2, 1, 2, 1]


def test_no_match_is_no_drafts():
    assert look_up([1, 2, 3]) == look_up([1]) == []


class Watched(array):
    reads = 0

    def __getitem__(self, index):
        self.reads += 1
        return super().__getitem__(index)


def test_a_step_reads_only_the_end_of_a_long_context_and_so_does_another_choice():
    drafter, answer, allocation = NGram(3), toy_answer(toy_job([1, 2, 3] * 2000, 9)), Allocation([], [])
    propose(drafter, answer, allocation, 3)
    for choice, its_allocation in ((answer, allocation), (toy_answer(answer.job, 1), Allocation([], []))):
        choice.tokens.prompt = Watched("i", choice.tokens.prompt)
        choice.commit(1)
        assert propose(drafter, choice, its_allocation, 3) == [2, 3, 1]
        assert choice.tokens.prompt.reads < 10
