import subprocess
import sys
from dataclasses import replace

import pytest

from kvbaton.net import rpc
from kvbaton.net.credentials import ALLOW_ANONYMOUS, API_KEY, CLUSTER_SECRET, Keys, Tls, cluster_tls, server_tls
from kvbaton.setup_error import SetupError
from support.cluster import KVBATON, PATIENCE_S, Process


@pytest.mark.parametrize("saved", [b"one\ntwo", b"one\r\ntwo\r\n", b"\xef\xbb\xbfone\n\n two \n\n", b"\none\rtwo\r"])
def test_a_file_of_keys_reads_the_same_however_it_was_saved(tmp_path, monkeypatch, saved):
    (tmp_path / "keys").write_bytes(saved)
    monkeypatch.setenv(f"{API_KEY}_FILE", str(tmp_path / "keys"))
    keys = Keys.read(API_KEY)
    assert dict(keys.headers) == {"authorization": "Bearer one"}
    assert all(map(keys.identify, ["Bearer one", "bearer two"]))
    assert not any(
        map(keys.identify, ["", "Bearer", "Bearer ", "Bearer on", "Bearer onetwo", "Basic one", "one", "Bearer é"])
    )


@pytest.mark.parametrize("saved", [b"", b"\r\n", b"\xef\xbb\xbf", b"hush hush", "hush".encode("utf-16"), None])
def test_an_empty_or_unusable_file_is_an_error_that_quotes_nothing(tmp_path, monkeypatch, saved):
    if saved is not None:
        (tmp_path / "hush").write_bytes(saved)
    monkeypatch.setenv(f"{API_KEY}_FILE", str(tmp_path / "hush"))
    with pytest.raises(SetupError, match=f"{API_KEY}_FILE") as error:
        Keys.read(API_KEY)
    assert "hush" not in str(error.value)


def test_a_variable_holds_several_keys_and_none_may_be_empty(monkeypatch):
    assert not Keys.read(API_KEY)
    monkeypatch.setenv(API_KEY, "one, two\n")
    assert Keys.read(API_KEY).identify("Bearer two")
    for value in ("", " ", "one,"):
        monkeypatch.setenv(API_KEY, value)
        with pytest.raises(SetupError, match="none empty"):
            Keys.read(API_KEY)
    monkeypatch.setenv(f"{API_KEY}_FILE", "keys")
    with pytest.raises(SetupError, match="only one"):
        Keys.read(API_KEY)


def test_tls_that_is_half_set_or_mismatched_is_an_error(monkeypatch, certificates):
    server = certificates["server"]
    monkeypatch.setenv("KVBATON_TLS_CLIENT_CA", str(server.ca))
    with pytest.raises(SetupError, match="KVBATON_TLS_CERT should name a PEM file"):
        server_tls()
    monkeypatch.setenv("KVBATON_TLS_CERT", str(server.cert))
    monkeypatch.setenv("KVBATON_TLS_KEY", server.key.read_text())
    with pytest.raises(SetupError, match=r"^KVBATON_TLS_KEY should name a PEM file$"):
        server_tls()
    monkeypatch.setenv("KVBATON_TLS_KEY", str(certificates["client"].key))
    with pytest.raises(SetupError, match="with its key"):
        server_tls()
    monkeypatch.setenv("KVBATON_CLUSTER_TLS_CERT", str(server.cert))
    monkeypatch.setenv("KVBATON_CLUSTER_TLS_KEY", str(server.key))
    with pytest.raises(SetupError, match="KVBATON_CLUSTER_TLS_CA"):
        cluster_tls()


def test_pem_files_may_have_a_bom_and_crlf(tmp_path, certificates):
    clean = certificates["server"]
    for file in (clean.cert, clean.key, clean.ca):
        (tmp_path / file.name).write_text(file.read_text(), "utf-8-sig", newline="\r\n")
    saved = Tls(*(tmp_path / file.name for file in (clean.cert, clean.key, clean.ca)))
    assert saved.context().get_ca_certs() == clean.context().get_ca_certs()
    assert saved.pem() == clean.pem()


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1"])
def test_beyond_loopback_a_server_needs_a_key_or_mutual_tls_or_leave(host, certificates, monkeypatch):
    keyless, server = rpc.public_access(), certificates["server"]
    for access in (replace(keyless, keys=Keys(["a"])), replace(keyless, tls=server)):
        access.check_host(host)
    for loopback in ("127.0.0.1", "127.0.0.2", "::1", "localhost"):
        keyless.check_host(loopback)
    monkeypatch.setenv(ALLOW_ANONYMOUS, "0")
    for access in (keyless, replace(keyless, tls=replace(server, ca=None))):
        with pytest.raises(SetupError, match=f"export {API_KEY}=.*{ALLOW_ANONYMOUS}=1"):
            access.check_host(host)
    monkeypatch.setenv(ALLOW_ANONYMOUS, "1")
    keyless.check_host(host)


@pytest.fixture
def alone(monkeypatch):
    """What runs a command with no secret, in a network namespace where nothing can reach 0.0.0.0."""
    unshare = ["unshare", "--map-root-user", "--net"]
    if sys.platform != "linux" or subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("needs a network namespace")
    monkeypatch.delenv(CLUSTER_SECRET)
    monkeypatch.setattr(Process, "command", [*unshare, *KVBATON])


@pytest.mark.parametrize(
    ("command", "variable"),
    [
        ("serve no/model --host 0.0.0.0", API_KEY),
        ("router no/model --host ::", API_KEY),
        ("gen no/model --listen 0.0.0.0:9000", CLUSTER_SECRET),
        ("sidecar 127.0.0.1:9000 --host 0.0.0.0", CLUSTER_SECRET),
    ],
)
def test_no_process_starts_open_to_the_network(alone, command, variable):
    with Process(*command.split()) as process:
        assert process.popen.wait(PATIENCE_S) == 1
        [line] = process.log.splitlines()
    assert f"export {variable}=" in line


def test_one_that_is_allowed_to_warns(alone, tmp_path):
    with Process("sidecar", "0.0.0.0:9000", "--socket", tmp_path / "s", env={ALLOW_ANONYMOUS: "1"}) as process:
        process.wait_for_log(f"WARNING.*anyone who can reach 0.0.0.0 can use this server: set {CLUSTER_SECRET}")
