"""What a web page can make a visitor's browser ask."""

import json

import httpx
import pytest
from aiohttp.test_utils import make_mocked_request

from kvbaton.config import parse_config
from kvbaton.net.browsers import BrowserPolicy
from kvbaton.setup_error import SetupError
from kvbaton.telemetry import metrics_port
from support.answers import body
from support.cluster import free_port

OTHER = "other.example"


def post(router, **headers):
    """As a page may send it without asking first."""
    headers |= {"content-type": "text/plain"}
    return router.http.post("/v1/completions", content=json.dumps(body([5], max_tokens=1)), headers=headers)


def test_a_keyless_server_refuses_another_site_s_origin_or_host(default):
    for headers, remedy in [
        ({"origin": f"http://{OTHER}", "host": OTHER}, "allowed_hosts"),
        ({"host": f"localhost.{OTHER}:8000"}, "allowed_hosts"),
        ({"origin": f"http://{OTHER}"}, "cors_origins"),
        ({"origin": "http://127.0.0.1:1"}, "cors_origins"),
        ({"origin": "null"}, "cors_origins"),
        ({"sec-fetch-site": "cross-site", "sec-fetch-mode": "no-cors"}, "another origin"),
    ]:
        for refusal in (post(default, **headers), default.http.get("/metrics", headers=headers)):
            assert refusal.status_code == 403 and remedy in refusal.json()["error"]["message"]
            assert "access-control-allow-origin" not in refusal.headers


def test_it_serves_its_own_names_and_its_own_origin(default):
    hosts = ["LocalHost.:80", "llm.localhost", "[::1]:80", "0.0.0.0:80"]
    for headers in [{"origin": default.url}, *({"host": host} for host in hosts)]:
        assert post(default, **headers).status_code == 200
    link = {"sec-fetch-site": "cross-site", "sec-fetch-mode": "navigate"}
    assert default.http.get("/health", headers=link).status_code == 200


@pytest.mark.parametrize(
    ("host", "own"),
    [
        *((host, True) for host in ("llm.example:8000", "a.b.Lan", "[2001:db8::1]", "192.0.2.1:8000")),
        *((host, False) for host in ("a.llm.example", "lan", "a.lan.example", "192.0.2.2", "[")),
    ],
)
def test_allowed_hosts_and_the_address_that_was_reached_are_its_own_too(host, own):
    config = parse_config({"allowed_hosts": ["LLM.example", "*.lan", "[2001:db8::1]"]})
    request = make_mocked_request("GET", "/", {"host": host})
    request.protocol.transport.get_extra_info.side_effect = {"sockname": ("::ffff:192.0.2.1", 8000)}.get
    assert (BrowserPolicy(config.allowed_hosts).refusal(request) is None) is own


def test_origins_are_spelled_as_browsers_spell_them_and_mistakes_are_refused():
    given = ["HTTPS://Chat.Example:443/", "http://localhost:80", "http://[::1]:3000", "*"]
    spelled = ("https://chat.example", "http://localhost", "http://[::1]:3000", "*")
    assert parse_config({"cors_origins": given}).cors_origins == spelled
    for key, value in [
        *(("cors_origins", origin) for origin in ("chat.example", "https://chat.example/app", "https://*.example")),
        *(("allowed_hosts", host) for host in ("http://llm.example", "llm.example:8000")),
    ]:
        with pytest.raises(SetupError, match=key):
            parse_config({key: value})


def test_a_star_lists_every_origin():
    policy = BrowserPolicy([], ["*"])
    request = make_mocked_request("GET", "/", {"origin": f"https://{OTHER}"})
    assert policy.refusal(request) is None
    assert policy.cors_headers(request)["access-control-allow-origin"] == f"https://{OTHER}"


async def test_a_metrics_port_answers_no_page():
    async with metrics_port.listen("127.0.0.1", port := free_port()), httpx.AsyncClient(trust_env=False) as http:
        asked = [{}, {"host": OTHER}, {"origin": f"http://{OTHER}"}]
        answers = [await http.get(f"http://127.0.0.1:{port}/metrics", headers=headers) for headers in asked]
    assert [answer.status_code for answer in answers] == [200, 403, 403]
