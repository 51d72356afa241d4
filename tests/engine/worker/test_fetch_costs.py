from kvbaton_engine.worker.fetch.costs import RETRY_EVERY, TRUSTED, FetchCosts


def measured(*fetches):
    costs = FetchCosts()
    for tokens, seconds in fetches * TRUSTED:
        costs.observe(tokens, seconds)
    return costs


def test_it_fetches_what_is_quicker_to_fetch_and_computes_the_rest():
    costs = measured((100, 0.011), (1000, 0.020))  # 10 ms, and 10 µs a token
    assert [costs.favours_fetching(tokens, tokens * 30e-6) for tokens in (50, 100, 1000, 2000)] == [0, 0, 1, 1]


def test_it_fetches_while_either_cost_is_unknown():
    first = FetchCosts()
    first.observe(100, 5.0)  # which had to connect
    assert first.favours_fetching(100, 0.001)
    assert measured((100, 5.0)).favours_fetching(100, 0)
    assert measured((100, 5.0)).favours_fetching(1000, 0.001)


def test_a_source_that_was_slow_is_tried_again_and_one_quick_fetch_restores_it():
    costs = measured((100, 5.0))
    assert sum(costs.favours_fetching(100, 0.1) for _ in range(RETRY_EVERY)) == 1
    costs.observe(100, 0.01)
    assert costs.favours_fetching(100, 0.1)
