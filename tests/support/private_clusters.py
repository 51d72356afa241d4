"""Private clusters that start cheaply."""

import subprocess
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from kvbaton.offline import private_cluster
from support import fork_server


@contextmanager
def forking():
    """The private clusters that this process starts meanwhile come from the fork servers, if those are running."""
    with pytest.MonkeyPatch.context() as patch:
        if fork_server.folder:
            forked = SimpleNamespace(**vars(subprocess) | {"Popen": fork_server.Forked})
            patch.setattr(private_cluster, "subprocess", forked)
        yield
