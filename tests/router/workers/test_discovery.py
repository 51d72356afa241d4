"""What a router makes of each answer of DNS. tests/outside/test_namespaces.py has a real name server."""

import asyncio
import socket
from types import SimpleNamespace

import pytest

from kvbaton.config import parse_config
from kvbaton.setup_error import SetupError
from kvbaton_router.workers.discovery import Discovery, resolve
from kvbaton_router.workers.fleet import Fleet
from kvbaton_router.workers.link import Link

NO_SUCH_NAME = socket.gaierror(socket.EAI_NONAME, "Name or service not known")
NO_SERVER = socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution")


@pytest.fixture
async def zone(monkeypatch):
    """The addresses of each name, or the error that looking it up raises."""
    zone = {"ctx": NO_SUCH_NAME, "gen": NO_SUCH_NAME}

    async def getaddrinfo(host, port, type):
        if isinstance(zone[host], Exception):
            raise zone[host]
        return [(socket.AF_INET6 if ":" in ip else socket.AF_INET, type, 0, "", (ip, port)) for ip in zone[host]]

    monkeypatch.setattr(asyncio.get_running_loop(), "getaddrinfo", getaddrinfo)
    return zone


@pytest.fixture
async def router(zone, monkeypatch):
    """A fleet whose links dial nothing. `gens()` looks the names up, and gives the links by host."""

    async def keep_closed(link):
        pass

    async def gens():
        await discovery.refresh()
        return {link.address.partition(":")[0]: link for link in fleet._gen}

    monkeypatch.setattr(Link, "keep_open", keep_closed)
    keys = {"context_servers": {"dns": "ctx:1"}, "generation_servers": {"dns": "gen:1"}}
    async with Fleet(parse_config(keys), SimpleNamespace(digest="")) as fleet:
        discovery = Discovery(fleet, parse_config(keys), lambda: parse_config(keys))
        yield SimpleNamespace(gens=gens, keys=keys)


async def test_a_worker_with_an_address_in_each_family_counts_once(zone):
    zone["gen"] = ["::1", "127.0.0.1", "::1"]
    assert await resolve("gen:7") == ["[::1]:7"]


async def test_workers_come_and_go_and_those_that_stay_keep_their_links(zone, router):
    assert await router.gens() == {}
    zone["gen"] = ["127.0.0.1", "127.0.0.2"]
    before = await router.gens()
    zone["gen"] = ["127.0.0.3", "127.0.0.2"]
    after = await router.gens()
    assert after.keys() == {"127.0.0.2", "127.0.0.3"}
    assert after["127.0.0.2"] is before["127.0.0.2"] and not before["127.0.0.1"].listed


async def test_the_log_says_once_which_address_has_which_id(zone, router, caplog):
    with caplog.at_level("INFO"):
        for zone["gen"] in (["127.0.0.2"], ["127.0.0.1", "127.0.0.2"]):
            await router.gens()
    found = [message for message in caplog.messages if message.startswith("found")]
    assert found == ["found gen-0 at 127.0.0.2:1", "found gen-1 at 127.0.0.1:1"]


@pytest.mark.parametrize(("error", "kept"), [(NO_SERVER, {"127.0.0.1", "127.0.0.2"}), (NO_SUCH_NAME, {"127.0.0.1"})])
async def test_no_answer_drops_no_live_worker_and_is_logged_once(zone, router, caplog, error, kept):
    zone["gen"] = ["127.0.0.1", "127.0.0.2"]
    (await router.gens())["127.0.0.1"].status.pids.append(1)
    zone["gen"] = error
    assert (await router.gens()).keys() == (await router.gens()).keys() == kept
    assert caplog.text.count("gen:1") == 1


async def test_listed_workers_stand_beside_named_ones_and_a_half_written_file_drops_none(zone, router):
    zone["gen"] = ["127.0.0.1", "127.0.0.2"]
    router.keys["generation_servers"]["urls"] = ["127.0.0.2:1", "127.0.0.3:1"]
    assert sorted(await router.gens()) == ["127.0.0.1", "127.0.0.2", "127.0.0.3"]
    router.keys.clear()
    assert len(await router.gens()) == 3


@pytest.mark.parametrize(
    ("keys", "problem"),
    [({"dns": "gen:1"}, "belongs under"), ({"generation_servers": {"dns": "gen"}}, "dns: should be host:port")],
)
def test_a_misplaced_or_portless_name_is_refused(keys, problem):
    with pytest.raises(SetupError, match=problem):
        parse_config(keys)
