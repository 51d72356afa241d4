import subprocess
import sys

import pytest

from kvbaton.credentials import API_KEY, Keys, Tls, cluster_tls, server_tls
from kvbaton.setup_error import SetupError


@pytest.mark.parametrize("saved", [b"one\ntwo", b"one\r\ntwo\r\n", b"\xef\xbb\xbfone\n\n two \n\n", b"\none\rtwo\r"])
def test_a_file_of_keys_reads_the_same_however_it_was_saved(tmp_path, monkeypatch, saved):
    (tmp_path / "keys").write_bytes(saved)
    monkeypatch.setenv(f"{API_KEY}_FILE", str(tmp_path / "keys"))
    keys = Keys.read(API_KEY)
    assert dict(keys.headers) == {"authorization": "Bearer one"}
    assert all(map(keys.admit, ["Bearer one", "bearer two"]))
    assert not any(
        map(keys.admit, ["", "Bearer", "Bearer ", "Bearer on", "Bearer onetwo", "Basic one", "one", "Bearer é"])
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
    assert Keys.read(API_KEY).admit("Bearer two")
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


LISTEN = """
import asyncio, os
from kvbaton import rpc

async def main():
    for host, keyed in (("0.0.0.0", False), ("127.0.0.1", False), ("0.0.0.0", True)):
        os.environ.pop("KVBATON_CLUSTER_SECRET", None)
        if keyed:
            os.environ.update(KVBATON_API_KEY="a", KVBATON_CLUSTER_SECRET="b")
        rpc.cluster_access.cache_clear()
        for access in (rpc.public_access(1024), None):
            async with rpc.listen(f"{host}:0", {}, access):
                pass

asyncio.run(main())
"""


def test_a_public_address_with_no_key_or_secret_gets_a_warning():
    alone = ["unshare", "--map-root-user", "--net"]  # where nothing can reach 0.0.0.0
    if sys.platform != "linux" or subprocess.run([*alone, "true"], capture_output=True).returncode:
        pytest.skip("needs a network namespace")
    said = subprocess.run([*alone, sys.executable, "-c", LISTEN], capture_output=True, text=True, check=True).stderr
    assert [line for line in said.splitlines() if "anyone" in line] == [
        f"anyone who can reach 0.0.0.0 can use this server: set {variable}"
        for variable in ("KVBATON_API_KEY", "KVBATON_CLUSTER_SECRET")
    ]
