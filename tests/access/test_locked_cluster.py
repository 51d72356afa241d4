"""A cluster with everything on: API keys, a cluster secret, mutual TLS inside and out, and debug logs."""

import json
import os
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import grpc
import httpx
import psutil
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

import kvbaton
from kvbaton.net.credentials import Keys, Tls
from kvbaton.runtime.launch import split_address
from support.answers import ask, assert_handed_off, ids, stream, total
from support.cluster import Cluster, run_kvbaton, wait_until

KEYS = ["sk-hush-1", "sk-hush-2"]
LISTED = "https://chat.example"
SHORT = {"prompt": "hush", "max_tokens": 4, "temperature": 0}


@pytest.fixture(scope="module")
def tls(certificates):
    """A client's."""
    return replace(certificates["client"], ca=certificates["server"].ca)


@pytest.fixture(scope="module")
def client_env(tls):
    files = {"KVBATON_TLS_CA": tls.ca, "KVBATON_TLS_CLIENT_CERT": tls.cert, "KVBATON_TLS_CLIENT_KEY": tls.key}
    return {"KVBATON_API_KEY": KEYS[1]} | {name: str(file) for name, file in files.items()}


@pytest.fixture(scope="module")
def locked(tiny, certificates, tls, tmp_path_factory):
    keys = tmp_path_factory.mktemp("secrets") / "api keys"
    keys.write_text("\n".join(KEYS) + "\n", "utf-8-sig", newline="\r\n")
    server, inner = certificates["server"], certificates["cluster"]
    env = {
        "KVBATON_LOG_LEVEL": "debug",
        "KVBATON_API_KEY_FILE": keys,
        "KVBATON_TLS_CERT": server.cert,
        "KVBATON_TLS_KEY": server.key,
        "KVBATON_TLS_CLIENT_CA": certificates["client"].ca,
        "KVBATON_CLUSTER_SECRET": "hush-inside",
        "KVBATON_CLUSTER_TLS_CERT": inner.cert,
        "KVBATON_CLUSTER_TLS_KEY": inner.key,
        "KVBATON_CLUSTER_TLS_CA": inner.ca,
        "KVBATON_CLUSTER_TLS_NAME": "kvbaton",
    }
    config = {
        "cache_transceiver_config": {"backend": "GRPC"},
        "schedule_style": "generation_first",
        "max_num_tokens": 4,
        "cors_origins": LISTED,
    }
    cluster = Cluster(tiny, config, env, forked=False)  # a test reads its command lines
    with cluster, https(cluster, tls, authorization=f"Bearer {KEYS[0]}") as cluster.http:
        yield cluster


def https(cluster, tls, **headers):
    return httpx.Client(base_url=cluster.url, verify=tls.context(), headers=headers, timeout=120, trust_env=False)


def is_serving(address, tls, *options):
    options = [("grpc.enable_http_proxy", 0), *options]
    credentials = tls and grpc.ssl_channel_credentials(*tls.pem())
    with (
        grpc.secure_channel(address, credentials, options)
        if tls
        else grpc.insecure_channel(address, options) as channel
    ):
        try:
            return HealthStub(channel).Check(HealthCheckRequest(), timeout=30).status == HealthCheckResponse.SERVING
        except grpc.RpcError:
            return False


def test_the_answer_is_that_of_an_open_cluster(locked, default):
    assert ask(locked, ids(100, "locked")) == ask(default, ids(100, "locked"))
    assert_handed_off(locked)


def test_each_key_has_a_cache_of_its_own_which_no_salt_can_reach(locked, tls):
    request = {"max_tokens": 1, "temperature": 0}
    prompt = ids(40, "tenants")

    def over_http(key, **salt):
        fields, headers = request | salt | {"prompt": prompt}, {"authorization": f"Bearer {key}"}
        usage = locked.http.post("/v1/completions", json=fields, headers=headers).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    def over_grpc(key):
        with kvbaton.Client(locked.grpc_address, api_key=key, tls=tls) as client:
            return client.generate(tokens=prompt, **request).usage.cached_tokens

    first, second = KEYS
    assert [over_http(first), over_grpc(second), over_grpc(first), over_http(second)] == [0, 0, 39, 39]
    assert [over_http(key, cache_salt="same") for key in (first, second, first)] == [0, 0, 39]
    tenant = Keys(KEYS).identify(f"Bearer {first}")
    assert [over_http(second, cache_salt=salt) for salt in (first, tenant, f"{tenant}:")] == [0, 0, 0]


def test_a_lease_that_ends_under_a_pull_is_no_failed_handoff(locked):
    sidecar, generated = locked.child("ctx-0 sidecar"), total(locked, "tokens_generated", "ctx")
    with ThreadPoolExecutor() as threads:
        sidecar.suspend()
        reply = threads.submit(ask, locked, ids(1500, "ends"), logit_bias={2: 100})  # the first token ends it
        wait_until(lambda: total(locked, "tokens_generated", "ctx") > generated)
        sidecar.resume()
    assert reply.result().finish_reason == "stop"
    locked.wait_for_log("the lease has ended")
    locked.wait_clean()
    assert total(locked, "handoffs_failed") == total(locked, "prompt_tokens_computed") == 0


def test_http_needs_a_key_for_all_but_health(locked, tls):
    for headers in ({}, {"authorization": "Bearer sk-hush-3"}, {"authorization": "Bearer hush-inside"}):
        with https(locked, tls, **headers) as http:
            assert [http.get(path).status_code for path in ("/health", "/health/live")] == [200, 200]
            refusals = [http.get(path) for path in ("/v1/models", "/cluster_info", "/version", "/health/x")]
            for refusal in (*refusals, http.post("/v1/completions", json=SHORT)):
                assert (refusal.status_code, refusal.json()["error"]["code"]) == (401, "invalid_api_key")
                assert refusal.headers["www-authenticate"] == "Bearer" and "hush" not in refusal.text


def test_x_api_key_is_the_same_key_and_the_same_tenant(locked, tls):
    body = {"messages": [{"role": "user", "content": "Which header? " * 4}], "max_tokens": 1}

    def post(path="/v1/messages", **headers):
        with https(locked, tls, **{name.replace("_", "-"): value for name, value in headers.items()}) as http:
            return http.post(path, json=body)

    first, second = KEYS
    answers = [post(authorization=f"Bearer {first}"), post(x_api_key=second), post(x_api_key=first, authorization="no")]
    cold, other_key, same_key = [answer.json()["usage"] for answer in answers]
    assert (other_key["input_tokens"], same_key["input_tokens"]) == (cold["input_tokens"], 1)
    for refusal in (post(), post(x_api_key="sk-hush-3"), post("/v1/messages/count_tokens", x_api_key="")):
        assert (refusal.status_code, refusal.json()["error"]["type"]) == (401, "authentication_error")
        assert "x-api-key" in refusal.text and "hush" not in refusal.text


def test_a_server_with_keys_has_any_name_but_refuses_an_unlisted_origin(locked):
    assert locked.http.get("/v1/models", headers={"host": "llm.example"}).status_code == 200
    other = {"origin": f"{LISTED}.other.example", "access-control-request-method": "POST"}
    for method in ("POST", "OPTIONS"):
        refusal = locked.http.request(method, "/v1/completions", json=SHORT, headers=other)
        assert refusal.status_code == 403 and "access-control-allow-origin" not in refusal.headers


def test_a_listed_origin_gets_a_preflight_without_a_key_and_can_read_streams_and_errors(locked, tls):
    asking = {"access-control-request-method": "POST", "access-control-request-headers": "authorization,x-stainless-os"}
    key = {"authorization": f"Bearer {KEYS[0]}"}
    with https(locked, tls, origin=LISTED) as page:
        responses = [
            preflight := page.options("/v1/completions", headers=asking),
            page.post("/v1/completions", json=SHORT, headers=key),
            page.post("/v1/completions", json=SHORT | {"stream": True}, headers=key),
            page.post("/v1/completions", json={}, headers=key),
            page.post("/v1/completions", json=SHORT),
            page.get("/nowhere", headers=key),
        ]
    assert [response.status_code for response in responses] == [200, 200, 200, 400, 401, 404]
    assert preflight.headers["access-control-allow-headers"] == "authorization,x-stainless-os"
    assert "POST" in preflight.headers["access-control-allow-methods"]
    for response in responses:
        assert (response.headers["access-control-allow-origin"], response.headers["vary"]) == (LISTED, "Origin")
        assert "x-request-id" in response.headers["access-control-expose-headers"]


def test_the_refusal_does_not_wait_for_the_body(locked, tls):
    plain = socket.create_connection(split_address(locked.url.removeprefix("https://")), timeout=30)
    with tls.context().wrap_socket(plain, server_hostname="127.0.0.1") as connection:
        connection.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: 1000\r\n\r\n")
        assert connection.recv(12) == b"HTTP/1.1 401"


async def test_grpc_needs_a_key_for_all_but_health(locked, tls, client_env, monkeypatch):
    assert is_serving(locked.grpc_address, tls)
    for key in (None, "sk-hush-3", "hush-inside"):
        with kvbaton.Client(locked.grpc_address, api_key=key, tls=tls) as client:
            with pytest.raises(kvbaton.RequestError, match="API key") as refusal:
                client.generate(**SHORT)
            assert refusal.value.status is grpc.StatusCode.UNAUTHENTICATED
    with kvbaton.Client(locked.grpc_address, api_key=KEYS[0], tls=tls) as client:
        text = client.generate(**SHORT).text
    for name, value in client_env.items():
        monkeypatch.setenv(name, value)
    async with kvbaton.AsyncClient(locked.grpc_address) as client:
        assert (await client.generate(**SHORT)).text == text


def test_every_port_needs_a_certificate_of_its_own_authority(locked, tls, certificates):
    inner = certificates["cluster"]
    for stranger in (Tls(ca=tls.ca), replace(inner, ca=tls.ca)):
        with https(locked, stranger) as http, pytest.raises(httpx.TransportError):
            http.get("/health")
        assert not is_serving(locked.grpc_address, stranger)
    assert not is_serving(locked.grpc_address, None)

    name = ("grpc.ssl_target_name_override", "kvbaton")
    sidecar = locked.wait_for_log(r"sidecar.* at (\S+) over")[1]
    for address in (sidecar, *(worker["address"] for worker in locked.workers())):
        assert is_serving(address, inner, name)
        assert not any(
            is_serving(address, other, name) for other in (None, Tls(ca=inner.ca), replace(tls, ca=inner.ca))
        )


def test_the_commands_and_the_printed_curl_line_work(locked, client_env):
    bench = ["bench", "--requests=1", "--prompt-tokens=2", "--output-tokens=2"]
    for command in (["status"], ["chat", "hush", "--max-tokens=2"], ["verify", "--crowd=1", "--max-tokens=1"], bench):
        done = run_kvbaton(*command, "--url", locked.url, env=client_env)
        assert done.returncode == 0 and done.stdout, done.stderr
    refused = run_kvbaton("status", "--url", locked.url, env=client_env | {"KVBATON_API_KEY": "another"})
    assert "set KVBATON_API_KEY" in refused.stderr
    assert "KVBATON_TLS_CA" in run_kvbaton("status", "--url", locked.url).stderr

    curl = locked.wait_for_log(r"(?m)^curl .*")[0]
    done = subprocess.run(curl, shell=True, env=os.environ | client_env | {"no_proxy": "*"}, capture_output=True)
    assert json.loads(done.stdout)["usage"]["prompt_tokens"] == 5


def test_no_secret_and_no_prompt_reaches_a_log_or_a_command_line(locked):
    for bad in (
        {"guided_regex": "hush("},
        {"guided_json": {"type": "hush"}},
        {"guided_grammar": "hush"},
        {"n": "hush"},
    ):
        assert locked.http.post("/v1/completions", json=SHORT | bad).status_code == 400
    assert locked.http.post("/v1/completions", content=b'{"prompt": "hush').status_code == 400
    assert locked.http.post("/v1/completions", json={"prompt": "hush " * 3000}).status_code == 400

    ask(locked, "hush " * 20, cache_salt="hush", unknown="hush")
    assert not any("hush" in " ".join(process.cmdline()) for process in locked.family())
    gen = psutil.Process(locked.worker("gen-0")["pids"][0])
    chunks = stream(locked, "hush", max_tokens=2000, ignore_eos=True)
    next(chunks)
    gen.kill()
    locked.wait_for_log("moving a request")
    chunks.close()
    assert "hush" not in locked.log and "PRIVATE KEY" not in locked.log
