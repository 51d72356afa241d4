"""Where NIXL listens. tests/outside/test_namespaces.py checks its sockets on a host with several interfaces."""

import pytest

from kvbaton.net.interfaces import advertised, interface_of
from kvbaton.setup_error import SetupError


@pytest.mark.parametrize("host", ["localhost", "127.0.0.1", "127.0.1.1", "::1"])
def test_any_loopback_address_is_on_lo(host):
    assert interface_of(advertised(host), "") == "lo"


def test_a_wildcard_stands_for_the_address_of_the_hosts_name(monkeypatch):
    monkeypatch.setattr("kvbaton.net.interfaces.gethostname", lambda: "127.0.1.1")
    assert advertised("0.0.0.0") == advertised("::") == "127.0.1.1"


def test_an_address_that_no_interface_has_is_refused_with_what_to_do():
    with pytest.raises(SetupError, match=r"192\.0\.2\.77: give another"):
        interface_of("192.0.2.77", "give another")
