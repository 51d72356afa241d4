import os
import subprocess
import sys
from contextlib import nullcontext

import pytest
from hypothesis import HealthCheck, settings

from kvbaton.net.credentials import Tls
from support import fork_server
from support.checkpoints import make_checkpoint, smol_folder
from support.cluster import Cluster, running_logs
from support.traps import Traps

pytest_plugins = ["support.side_by_side"]

# Tests start hundreds of processes, each of which would compile what it imports.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# On a busy machine the threads of torch and BLAS spin for each other, and small steps take a hundred times as long.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["UCX_NET_DEVICES"] = "lo"
os.environ["KVBATON_CLUSTER_SECRET"] = "of-the-tests"  # so that tests can call workers directly
# Only `make test-gpu` uses a GPU. Otherwise the CUDA backend's kernels run in Triton's interpreter, which must be
# chosen before anything imports Triton.
if os.environ.setdefault("KVBATON_BACKEND", "native") != "cuda":
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile(
    "quick", derandomize=True, max_examples=60, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def kvbaton_cache(tmp_path_factory, worker_id):
    """Keeps the tests' packed weights out of the user's cache. All of a run's workers share it."""
    own = tmp_path_factory.getbasetemp()
    folder = (own if worker_id == "master" else own.parent) / "kvbaton-cache"
    folder.mkdir(exist_ok=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KVBATON_CACHE", str(folder))
        yield folder


@pytest.fixture(scope="session", autouse=True)
def fork_servers():
    """Forking is safe only on Linux, and a run on a GPU should start its processes as a user's does."""
    usable = sys.platform == "linux" and os.environ["KVBATON_BACKEND"] == "native"
    with fork_server.running() if usable else nullcontext():
        yield


@pytest.fixture(scope="session")
def smol():
    """The folder of SmolLM2-135M-Instruct."""
    return smol_folder()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny random Llama."""
    return make_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def cluster(smol):
    """The default topology: a router, a ctx, a gen and their sidecars."""
    with Cluster(smol) as running:
        yield running


@pytest.fixture(scope="session")
def plain(smol):
    """One gen that does both phases: the reference for every exactness test."""
    with Cluster(smol, {"context_servers": {"num_instances": 0}}) as running:
        yield running


@pytest.fixture(scope="session")
def tiny_plain(tiny):
    """The same reference for the tiny model. It caches nothing, so each of its answers is computed from cold."""
    config = {"context_servers": {"num_instances": 0}, "kv_cache_config": {"enable_block_reuse": False}}
    with Cluster(tiny, config) as running:
        yield running


@pytest.fixture(scope="session")
def session_traps(tmp_path_factory):
    return Traps(tmp_path_factory.mktemp("traps"))


@pytest.fixture
def traps(session_traps):
    yield session_traps
    session_traps.release()


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    """A server and a client with different authorities, and a cluster whose certificate names no address."""
    folder = tmp_path_factory.mktemp("tls")

    def issue(name, *options):
        cert, key = folder / f"{name}.pem", folder / f"{name}.key"
        command = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
        command += ["-subj", f"/CN={name}", "-out", cert, "-keyout", key, *options]
        subprocess.run(command, check=True, capture_output=True)
        return cert, key

    def with_authority(name, subject):
        ca, ca_key = issue(f"{name}-ca")
        extensions = ["-addext", f"subjectAltName={subject}", "-addext", "basicConstraints=CA:FALSE"]
        return Tls(*issue(name, "-CA", ca, "-CAkey", ca_key, *extensions), ca)

    subjects = {"server": "IP:127.0.0.1", "client": "DNS:client", "cluster": "DNS:kvbaton"}
    return {name: with_authority(name, subject) for name, subject in subjects.items()}


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.failed:
        report.sections += running_logs()
    return report
