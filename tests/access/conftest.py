import pytest

from kvbaton.net.credentials import CLUSTER_SECRET
from support.checkpoints import make_checkpoint_with_real_tokenizer
from support.cluster import Cluster


@pytest.fixture(scope="package")
def tiny(tmp_path_factory):
    """In this folder it has a real tokenizer, since that decides what a heavy request costs."""
    return make_checkpoint_with_real_tokenizer(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="package")
def default(tiny):
    """`kvbaton serve` with nothing set, not even what the other tests set."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("UCX_NET_DEVICES")
        patch.delenv(CLUSTER_SECRET)
        with Cluster(tiny, forked=False) as cluster:
            patch.undo()
            yield cluster
