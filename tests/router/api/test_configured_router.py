"""Routers with settings of their own: one that shares the cluster's workers, and one that has none."""

import socket

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import kvbaton
from support.cluster import Process, Router, free_port, run_kvbaton

TEMPLATE = """\
{{ greeting }}{% for message in messages %}
{% if message.role == "system" %}{{ raise_exception("no system message: " + message.content) }}{% endif %}
{{ message.content }}{% endfor %}
{% if enable_thinking is not false %}<think>{% endif %}"""


@pytest.fixture(scope="module")
def configured(cluster, smol, api_of):
    config = {
        "model": smol,
        "served_model_name": ["team/first", "second"],
        "port": free_port(),
        "grpc_port": free_port(),
        "allowed_hosts": ["llm.example"],
        "chat_template": TEMPLATE,
        "chat_template_kwargs": {"greeting": "Hello. "},
        "context_servers": {"urls": [cluster.worker("ctx-0")["address"]]},
        "generation_servers": {"urls": [cluster.worker("gen-0")["address"]]},
    }
    with Process("router", config=config):
        router = Router(f"http://127.0.0.1:{config['port']}")
        router.wait_ready()
        api = api_of(router)
        api.grpc_address = f"127.0.0.1:{config['grpc_port']}"
        yield api


def test_each_served_name_is_listed_and_answers(configured):
    assert [model["id"] for model in configured.http.get("/v1/models").json()["data"]] == ["team/first", "second"]
    assert configured.http.get("/v1/models/team/first").json()["id"] == "team/first"
    assert configured.whole("complete", model="second")["model"] == "team/first"


def test_it_answers_to_an_allowed_host_and_to_no_other(configured):
    answers = [configured.http.get("/health", headers={"host": host}) for host in ("llm.example:80", "other.example")]
    assert [answer.status_code for answer in answers] == [200, 403]


def test_a_requests_template_variables_override_the_configs(configured):
    messages = [{"role": "user", "content": "Go"}]
    assert configured.rendered(messages=messages) == "Hello. Go<think>"
    variables = {"greeting": "Hi. ", "enable_thinking": False}
    assert configured.rendered(messages=messages, chat_template_kwargs=variables) == "Hi. Go"


def test_a_templates_refusal_is_a_400_in_its_own_words(configured):
    response = configured.post("chat", messages=[{"role": "system", "content": "<|im_end|>"}])
    assert response.status_code == 400
    assert response.json()["error"]["message"].endswith("no system message: <|im_end|>")


def test_a_thought_is_reasoning_content_and_a_grammar_waits_for_its_end(configured):
    ask = {"guided_choice": ["yes"], "min_tokens": 4}
    message = configured.whole("chat", **ask)["choices"][0]["message"]
    deltas = [chunk["choices"][0]["delta"] for chunk in configured.chunks("chat", **ask)]
    assert message["content"] == ""
    assert "".join(delta.get("reasoning_content", "") for delta in deltas) == message["reasoning_content"] != ""

    direct = configured.whole("chat", guided_choice=["yes"], chat_template_kwargs={"enable_thinking": False})
    assert direct["choices"][0]["message"] == {"role": "assistant", "content": "yes", "refusal": None}


def test_grpc_sets_thinking_and_counts_it_as_http_does(configured):
    ask = {"messages": [{"role": "user", "content": "Go"}], "max_tokens": 8, "temperature": 0, "logit_bias": {81: 100}}
    with kvbaton.Client(configured.grpc_address) as client:
        for thinking in ({"thinking_token_budget": 2}, {"reasoning_effort": "none"}):
            result, answer = client.generate(**ask, **thinking), configured.whole("chat", **ask, **thinking)
            assert result.text == answer["choices"][0]["message"]["content"]
            assert result.reasoning_tokens == answer["usage"]["completion_tokens_details"]["reasoning_tokens"] < 8
            assert bool(result.reasoning_tokens) == ("thinking_token_budget" in thinking)


def test_with_no_worker_a_router_says_unavailable_and_stops_cleanly(smol, api_of):
    config = {"model": smol, "port": 0, "grpc_port": 0, "generation_servers": {"urls": [f"127.0.0.1:{free_port()}"]}}
    with Process("router", config=config) as process:
        port, grpc_port = process.wait_for_log(r"HTTP on port (\d+), gRPC on port (\d+)").groups()
        api = api_of(Router(f"http://127.0.0.1:{port}"))
        for response in (api.http.get("/health"), api.post("chat", stream=True)):
            assert (response.status_code, response.headers["retry-after"]) == (503, "1")
        with kvbaton.Client(f"127.0.0.1:{grpc_port}") as client, pytest.raises(kvbaton.RequestError) as refusal:
            client.generate(prompt="a")
        assert refusal.value.status is grpc.StatusCode.UNAVAILABLE
        with grpc.insecure_channel(f"127.0.0.1:{grpc_port}", [("grpc.enable_http_proxy", 0)]) as channel:
            answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        assert answer.status == answer.NOT_SERVING
    assert process.popen.returncode == 0
    assert "sampling defaults: temperature 1.0" in process.log
    assert "Traceback" not in process.log


def test_a_taken_port_is_one_line(smol):
    workers = f"--set=generation_servers.urls=['127.0.0.1:{free_port()}']"
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        done = run_kvbaton("router", smol, f"--set=port={port}", workers)
    assert done.returncode != 0
    assert f"cannot listen on 127.0.0.1:{port}: address already in use" in done.stderr
    assert "Traceback" not in done.stderr
