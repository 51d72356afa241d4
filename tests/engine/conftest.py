from functools import cache

import pytest

from support.checkpoints import make_checkpoint
from support.families import write_example


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """Makes each checkpoint once, with a vocabulary that is quick to compute and ends in the middle of a panel."""
    return cache(
        lambda *args, **options: make_checkpoint(tmp_path_factory.mktemp("m"), *args, vocab_size=1003, **options)
    )


@pytest.fixture(scope="session")
def example(tmp_path_factory):
    """The folder of one of `support.families.EXAMPLES`, by its name. It is shared, so no test may change it."""
    return cache(lambda name: write_example(tmp_path_factory.mktemp("example"), name))
