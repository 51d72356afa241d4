"""A window or a state is kept for where later prompts part, even in a pool that has far too few blocks to keep all."""

import pytest

from kvbaton_engine.kv_cache.block_manager import BlockManager
from kvbaton_engine.kv_cache.claims import BlockRequest
from kvbaton_engine.kv_cache.demand import Demand
from kvbaton_engine.kv_cache.forks import QUESTION_TOKENS, REWRITTEN_TOKENS
from support.toy import HYBRID, toy_groups

SIZE = 32
GENERATION_PROMPT = [7, 8]


@pytest.fixture(params=[(None, 128), HYBRID], ids=["window", "state"])
def manager(request):
    return BlockManager(toy_groups(request.param), [2000, 80], Demand(SIZE, rows_in_flight=64))


def serve(manager, prompt, answer=()):
    """Returns how many of the prompt's tokens were cached."""
    tokens = [*prompt, *answer]
    allocation = manager.allocate(BlockRequest(prompt, "", len(prompt) - 1, len(prompt), partial=True))
    cached = allocation.computed
    for end in [*range(cached + 64, len(prompt), 64), len(prompt)]:
        manager.prepare(allocation, end)
        manager.advance(allocation, tokens, end, tail=end == len(prompt))
    for end in range(len(prompt) + 1, len(tokens)):
        assert manager.grow(allocation, end)
        manager.advance(allocation, tokens, end, tail=False)
    manager.free(allocation, tokens)
    return cached


def test_the_next_turn_resumes_before_a_long_thought_that_its_template_has_dropped(manager):
    history = [1] * 1000
    serve(manager, history + GENERATION_PROMPT, answer=[2] * 4000)
    serve(manager, [3] * 8000)
    assert len(history) - REWRITTEN_TOKENS - SIZE < serve(manager, history + [4] * 50) <= len(history)


def test_a_long_text_with_another_question_is_not_computed_again(manager):
    text = [1] * 8000
    serve(manager, text + [2] * 200)
    serve(manager, [3] * 8000)
    assert len(text) - QUESTION_TOKENS - SIZE < serve(manager, text + [4] * 200) <= len(text)


def test_a_system_prompt_before_long_messages_is_computed_twice_and_no_more(manager):
    assert [serve(manager, [1] * 640 + [token] * 4000) for token in range(2, 7)] == [0, 0, 640, 640, 640]
