import pytest

from support.checkpoints import make_checkpoint
from support.heads import make_head


@pytest.fixture(scope="session")
def head(tmp_path_factory):
    """The folder of a head for `tiny`."""
    return make_head(tmp_path_factory.mktemp("head"), norm_before_residual=True)


@pytest.fixture(scope="session")
def deep(tmp_path_factory):
    """A tiny model with enough layers for the default capture, which is then of the inputs of 2, 4 and 5."""
    return make_checkpoint(tmp_path_factory.mktemp("deep"), num_hidden_layers=8)
