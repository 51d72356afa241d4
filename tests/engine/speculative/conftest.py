import pytest

from support.drafts import blurred_copy


@pytest.fixture(scope="session")
def draft(tiny, tmp_path_factory):
    """A drafter for `tiny` whose own context ends at 160 tokens."""
    return blurred_copy(tiny, tmp_path_factory.mktemp("draft"), max_position_embeddings=160)
