import numpy as np
import pytest

from kvbaton_engine.sampling.proposal import Proposal


def test_distributions_cross_the_handoff_bit_for_bit():
    q = np.random.default_rng(0).dirichlet(np.ones(1000), 2).astype(np.float32)
    arrived = Proposal.from_message(Proposal([3, 4], list(q)).to_message())
    assert arrived.tokens == [3, 4]
    assert np.array_equal(arrived.distributions, q)


@pytest.mark.parametrize("padding", [0, 5])
def test_a_vocabulary_that_is_padded_differently_keeps_its_distributions(padding):
    (q,) = Proposal([1], [np.array([0.25, 0.75, *[0] * padding], np.float32)]).checked(4).distributions
    assert q.tolist() == [0.25, 0.75, 0, 0]
