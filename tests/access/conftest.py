import subprocess

import pytest

from kvbaton.net.credentials import CLUSTER_SECRET, Tls
from support.cluster import Cluster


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


@pytest.fixture(scope="package")
def default(tiny):
    """`kvbaton serve` with nothing set, not even what the other tests set."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("UCX_NET_DEVICES")
        patch.delenv(CLUSTER_SECRET)
        with Cluster(tiny) as cluster:
            patch.undo()
            yield cluster
