"""Keys, secrets and certificates. They come from the environment or from files, and no message here quotes one."""

import hashlib
import hmac
import os
import re
import ssl
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from kvbaton.setup_error import SetupError

API_KEY = "KVBATON_API_KEY"
CLUSTER_SECRET = "KVBATON_CLUSTER_SECRET"
ALLOW_ANONYMOUS = "KVBATON_ALLOW_ANONYMOUS"


class Keys:
    """Bearer tokens. Any of them is accepted and the first is sent, so they can be rotated. With none, all may pass."""

    def __init__(self, keys: Sequence[str] = (), source: str = "the key") -> None:
        if not all(re.fullmatch(r"[!-~]+", key) for key in keys):
            raise SetupError(f"{source} should hold keys of visible ASCII, none empty and none with a space in it")
        self.headers = (("authorization", f"Bearer {keys[0]}"),) if keys else ()
        self._digests = [_digest(key) for key in keys]

    @staticmethod
    def read(variable: str) -> "Keys":
        """From `variable`, separated by commas, or from the file that `variable`_FILE names, one on each line."""
        text, file = os.environ.get(variable), os.environ.get(f"{variable}_FILE")
        if file is None:
            return Keys([] if text is None else [key.strip() for key in text.split(",")], variable)
        if text is not None:
            raise SetupError(f"set only one of {variable} and {variable}_FILE")
        try:
            lines = Path(file).read_text("utf-8-sig", errors="replace").splitlines()
        except OSError as error:  # its value is not quoted: it may be the key itself, in the wrong variable
            raise SetupError(f"cannot read the file that {variable}_FILE names: {error.strerror}") from None
        return Keys([line.strip() for line in lines if line.strip()] or [""], f"{variable}_FILE")

    def __bool__(self) -> bool:
        return bool(self._digests)

    def identify(self, authorization: str) -> str | None:
        """The caller's tenant: a name for its key that is the same in every process. None refuses the caller.

        Without keys, all callers are one tenant, whose name is empty. Digests are compared, and all of them, so the
        time shows neither a key's length nor which one matched.
        """
        if not self:
            return ""
        scheme, _, key = authorization.partition(" ")
        offered = _digest(key.strip())
        matches = sum(hmac.compare_digest(offered, digest) for digest in self._digests)
        return offered if scheme.lower() == "bearer" and matches else None


def _digest(key: str) -> str:
    return hashlib.blake2b(key.encode(errors="replace"), digest_size=32, person=b"tenant").hexdigest()


@dataclass(frozen=True)
class Tls:
    """One side's PEM files. `ca` vouches for the other side; a client without one trusts the public authorities."""

    cert: str | Path | None = None
    key: str | Path | None = None
    ca: str | Path | None = None

    def context(self) -> ssl.SSLContext:
        """A client's SSL context. Making one also checks the files, for which gRPC gives no useful errors."""
        with _loading(self.ca):
            context = ssl.create_default_context(cafile=self.ca) if self.ca else ssl.create_default_context()
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # so that `ca` may be the server's own certificate
        if self.cert:
            with _loading(f"{self.cert} with its key"):
                context.load_cert_chain(self.cert, self.key, password="")  # or OpenSSL would ask on the terminal
        return context

    def pem(self) -> tuple[bytes | None, bytes | None, bytes | None]:
        """The contents of ca, key and cert, in the order in which gRPC takes them."""
        files = (self.ca, self.key, self.cert)
        ca, key, cert = (Path(file).read_text("utf-8-sig").encode() if file else None for file in files)
        return ca, key, cert


def server_tls() -> Tls | None:
    """The TLS files for the router's HTTP and gRPC ports."""
    return _read_tls("KVBATON_TLS_CERT", "KVBATON_TLS_KEY", "KVBATON_TLS_CLIENT_CA", needed=2)


def client_tls() -> Tls | None:
    """The TLS files for clients of the router."""
    return _read_tls("KVBATON_TLS_CLIENT_CERT", "KVBATON_TLS_CLIENT_KEY", "KVBATON_TLS_CA", needed=0)


def cluster_tls() -> Tls | None:
    """The TLS files for internal calls. Workers and sidecars are both servers and clients, so it is always mutual."""
    return _read_tls("KVBATON_CLUSTER_TLS_CERT", "KVBATON_CLUSTER_TLS_KEY", "KVBATON_CLUSTER_TLS_CA", needed=3)


def _read_tls(*variables: str, needed: int) -> Tls | None:
    """`variables` name the cert, the key and the ca. If any is set, the first `needed` must be."""
    given = [variable for variable in variables if variable in os.environ]
    if not given:
        return None
    pair = variables[:2] if set(given) & set(variables[:2]) else ()
    for variable in (*given, *pair, *variables[:needed]):
        if not os.path.isfile(os.environ.get(variable, "")):  # noqa: PTH113 (pathlib's raises if given a whole PEM)
            raise SetupError(
                f"{variable} should name a PEM file" + ("" if variable in given else f", as {given[0]} is set")
            )
    tls = Tls(*map(os.environ.get, variables))
    tls.context()
    return tls


@contextmanager
def _loading(what: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SetupError(f"cannot load {what} for TLS: {error.strerror}") from None
