import math

import numpy as np
import pytest
from scipy.special import log_softmax, softmax
from scipy.stats import chi2_contingency, chisquare

from kvbaton_engine.backends.base import Noise, Trial
from support.draws import BAD_DRAWS, EXTREME, ROW, SEEN, SETTINGS, TIED, VOCAB, bitmask
from support.native import INSTRUCTION_SETS, assert_same_bits, backend, draw, given_logits, noise


def reference(row, d):
    """The distribution that `Draw` describes, by sorting."""
    s, logits = d.sampling, row.astype(np.float64)
    for token, count in [] if d.seen is None else d.seen.tolist():
        logits[token] *= 1 / s.repetition_penalty if logits[token] > 0 else s.repetition_penalty
        logits[token] -= count * s.frequency_penalty + (count > 0) * s.presence_penalty
    for token, bias in s.logit_bias.items():
        logits[token] += bias
    logits[list(d.banned)] = -np.inf
    if d.allowed is not None:
        logits[np.unpackbits(d.allowed.view(np.uint8), bitorder="little")[: len(row)] == 0] = -np.inf
    order = np.argsort(-logits, kind="stable")[: 1 if s.temperature == 0 else s.top_k or None]
    p = softmax(logits[order] / (s.temperature or 1))
    p *= ((np.cumsum(p) - p < s.top_p) | (s.top_p == 1)) & (p >= s.min_p * p[0])
    result = np.zeros(len(row))
    result[order] = p / p.sum()
    return result


def assert_follows(tokens, probabilities):
    counts, expected = np.bincount(tokens, minlength=len(probabilities)), len(tokens) * probabilities
    assert counts[expected == 0].sum() == 0
    # Rare tokens are pooled, in order of likelihood, so that each cell expects about 20.
    order = np.argsort(expected)[(expected == 0).sum() :]
    cells = np.unique(np.maximum(np.cumsum(expected[order]) // 20, 1), return_inverse=True)[1]
    if cells.max() > 0:
        assert chisquare(np.bincount(cells, counts[order]), np.bincount(cells, expected[order])).pvalue > 1e-3


@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
@pytest.mark.parametrize("row", [ROW, TIED], ids=["distinct", "tied"])
def test_filters_and_penalties_give_the_reference_distribution(row, settings):
    actual, expected = given_logits(row).distribution(draw(**settings)), reference(row, draw(**settings))
    np.testing.assert_array_equal(actual > 0, expected > 0)
    np.testing.assert_allclose(actual, expected, rtol=2e-5)


@pytest.mark.parametrize("name", ["plain", "greedy", "cold", "hot", "top_p", "everything"])
def test_samples_follow_the_distribution(name):
    tokens = given_logits(ROW).sample([draw(position=i, **SETTINGS[name]) for i in range(8000)])
    assert_follows(tokens, reference(ROW, draw(**SETTINGS[name])))


@pytest.mark.parametrize("varied", ["seed", "choice"])
def test_consecutive_seeds_and_choices_are_as_good_as_random(varied):
    assert_follows(given_logits(ROW).sample([draw(**{varied: i}) for i in range(8000)]), reference(ROW, draw()))


def test_the_long_tail_of_a_large_vocabulary_gets_its_share():
    row = np.full(151_936, -math.log(151_935), np.float32)
    row[77] = 0
    assert_follows(given_logits(row).sample([draw(position=i) for i in range(1500)]), reference(row, draw()))


@pytest.mark.parametrize("other", [{"noise": Noise.DRAFT}, {"noise": Noise.RESIDUAL}, {"choice": 1}, {"seed": 1}])
def test_streams_of_noise_are_independent(other):
    logits = given_logits(np.zeros(6))
    table = np.zeros((6, 6))
    np.add.at(table, tuple(logits.sample([draw(position=i, **s) for i in range(4000)]) for s in ({}, other)), 1)
    assert chi2_contingency(table).pvalue > 1e-3


def test_similar_rows_mostly_agree_under_the_same_noise():
    logits = given_logits([ROW, ROW + noise("drafter", VOCAB, scale=0.1)])
    target, drafter = (np.array(logits.sample([draw(row, position=i) for i in range(500)])) for row in (0, 1))
    assert len(set(target)) > 50
    assert (target == drafter).mean() > 0.85


@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
def test_results_depend_on_neither_instruction_set_nor_threads_nor_batch(isa):
    alone, among = given_logits(ROW, backend(threads=1)), given_logits([TIED, ROW], backend(isa, 3))
    together = among.sample([draw(1, position=i, **s) for i, s in enumerate(SETTINGS.values())])
    for i, settings in enumerate(SETTINGS.values()):
        assert alone.sample([draw(0, position=i, **settings)]) == [together[i]]
        assert_same_bits(among.distribution(draw(1, **settings)), alone.distribution(draw(0, **settings)))
        question = [together[i]], [20]
        assert among.score([draw(1, **settings)], *question) == alone.score([draw(0, **settings)], *question)
    assert among.score([0, 1], [3, 5], [0, 20])[1:] == alone.score([0], [5], [20])
    assert_same_bits(among.values, np.stack([TIED, ROW]))


@pytest.mark.parametrize("temperature", [1e-6, 1e-29, 1e-39, 5e-324])
def test_a_vanishing_temperature_is_greedy(temperature):
    tokens = given_logits(ROW * 1e10).sample([draw(position=i, temperature=temperature) for i in range(20)])
    assert tokens == [ROW.argmax()] * 20


@pytest.mark.parametrize("settings", EXTREME)
def test_extreme_settings_still_give_a_distribution(settings):
    logits, d = given_logits(TIED), draw(seen=SEEN | {int(np.argmin(np.abs(TIED))): 2}, **settings)
    probabilities = logits.distribution(d)
    assert probabilities.sum() == pytest.approx(1, abs=1e-5)
    [token] = logits.sample([d])
    assert probabilities[token] > 0
    assert math.exp(logits.score([d], [token], [0])[0].logprob) == pytest.approx(probabilities[token], rel=1e-5)


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("fault", [np.nan, np.inf, -np.inf])
def test_a_row_that_is_not_finite_fails_alone(fault, temperature):
    logits = given_logits([np.r_[ROW[:-1], fault], ROW])
    broken, sound = logits.sample([draw(row, temperature=temperature) for row in (0, 1)])
    assert broken is None
    assert [sound] == given_logits(ROW).sample([draw(temperature=temperature)])
    assert not logits.distribution(draw(0, temperature=temperature)).any()
    assert math.isnan(logits.score([0], [1], [2])[0].logprob)


@pytest.mark.parametrize("temperature", [0, 1])
def test_masking_every_token_gives_none(temperature):
    logits, d = given_logits(ROW), draw(temperature=temperature, allowed=bitmask([4, VOCAB]), banned=[4])
    assert logits.sample([d]) == [None]
    assert not logits.distribution(d).any()


def test_tokens_past_the_end_of_a_short_mask_are_masked():
    assert np.flatnonzero(given_logits(ROW).distribution(draw(allowed=np.full(1, -1, np.int32)))).max() == 31


@pytest.mark.parametrize("top", [0, 5, 300, VOCAB + 1])
def test_scores_are_the_log_softmax_with_ties_to_the_lower_id(top):
    (token,) = given_logits(TIED).score([0], [17], [top])
    expected, order = log_softmax(TIED.astype(np.float64)), np.argsort(-TIED, kind="stable")[:top]
    assert (token.id, token.logprob) == (17, pytest.approx(expected[17], abs=2e-6))
    assert [candidate.id for candidate in token.top] == order.tolist()
    np.testing.assert_allclose([candidate.logprob for candidate in token.top], expected[order], atol=2e-6)


def test_a_prompts_tokens_are_ranked_with_ties_to_the_lower_id():
    rulings = given_logits(TIED).verify([Trial(0, [token]) for token in np.argsort(-TIED, kind="stable").tolist()])
    assert [ruling.prompt[0].rank for ruling in rulings] == list(range(1, VOCAB + 1))


@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
def test_processed_scores_are_the_distribution_that_was_sampled(settings):
    [ruling] = given_logits(TIED).verify([Trial(0, draws=[draw(**settings)], logprobs=True, top=VOCAB, processed=True)])
    [token], expected = ruling.tokens, reference(TIED, draw(**settings))
    scores = {candidate.id: candidate.logprob for candidate in token.top}
    assert list(scores) == np.argsort(-expected, kind="stable")[: np.count_nonzero(expected)].tolist()
    np.testing.assert_allclose(list(scores.values()), np.log(expected[list(scores)]), atol=1e-5)
    assert token.logprob == scores[token.id]


def test_a_draw_that_changes_nothing_gives_the_models_own_bits():
    raw, processed = given_logits(ROW).score([0, draw()], [17, 17], [VOCAB, VOCAB])
    assert raw == processed


@pytest.mark.parametrize(("settings", "complaint"), BAD_DRAWS)
def test_a_bad_draw_is_refused(settings, complaint):
    with pytest.raises(ValueError, match=complaint):
        given_logits(ROW).sample([draw(**settings)])


@pytest.mark.parametrize(("row", "token", "top"), [(1, 0, 0), (0, VOCAB, 0), (0, 0, -1)])
def test_a_bad_score_is_refused(row, token, top):
    with pytest.raises(ValueError, match="is not in"):
        given_logits(ROW).score([row], [token], [top])
