from functools import cache

import pytest

from support.checkpoints import make_checkpoint


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """Makes each checkpoint once, with a vocabulary that is quick to compute and ends in the middle of a panel."""
    return cache(
        lambda *args, **options: make_checkpoint(tmp_path_factory.mktemp("m"), *args, vocab_size=1003, **options)
    )
