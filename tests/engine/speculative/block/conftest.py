import pytest

from support.block_heads import make_block_head


@pytest.fixture(scope="session")
def head(tiny, tmp_path_factory):
    """The folder of a DSpark head for `tiny`."""
    return make_block_head(tmp_path_factory.mktemp("head"), tiny)
