import pytest

from kvbaton.net.credentials import CLUSTER_SECRET
from support.cluster import Cluster


@pytest.fixture(scope="package")
def default(tiny):
    """`kvbaton serve` with nothing set, not even what the other tests set."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("UCX_NET_DEVICES")
        patch.delenv(CLUSTER_SECRET)
        with Cluster(tiny) as cluster:
            patch.undo()
            yield cluster
