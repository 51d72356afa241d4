"""The commands that need no cluster, and the clients against routers that misbehave."""

import math
import subprocess
import sys
from collections import Counter

import pytest

from support.cluster import free_port, run_kvbaton
from support.mock_server import mock_server


@pytest.mark.parametrize("module", ["kvbaton", "kvbaton_router", "kvbaton_ctx", "kvbaton_gen", "kvbaton_sidecar"])
def test_help_imports_nothing_slow(module):
    done = subprocess.run([sys.executable, "-X", "importtime", "-m", module, "--help"], capture_output=True, text=True)
    assert done.stdout.startswith("Usage: kvbaton")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert not imported & {"torch", "numpy", "grpc", "pydantic", "huggingface_hub", "rich", "asyncio"}


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["check", "-c", "/absent.yaml"], "cannot read /absent.yaml"),
        (["serve", "--set", "prot=1"], "prot: unknown key; the nearest known one is port"),
        (["gen"], "generation_servers.urls has no entry 0"),
        (["ctx", "--listen", "8001"], "--listen should be host:port"),
        (["bench", "--url", "http://me:secret@127.0.0.1:1"], "may not hold a user or password"),
        (["status", "--url", f"127.0.0.1:{free_port()}"], "start `kvbaton serve`, or give --url"),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_a_mistake_is_one_line(arguments, expected):
    done = run_kvbaton(*arguments)
    assert (done.returncode, done.stdout) == (1, "")
    [line] = done.stderr.splitlines()
    assert line.startswith("kvbaton: error: ")
    assert expected in line


def flipping(field, when):
    """A router whose third token's `field` is off by its last bit `when(the request, how often it has been asked)`."""
    asked = Counter()

    def answer(request, body):
        if request.path == "/v1/models":
            return 200, {}, {"data": [{"id": "mock", "max_model_len": 4096}]}
        asked[body["prompt"]] += 1
        values = {"token": -0.5, "top": -0.5}
        if when(body, asked[body["prompt"]]):
            values[field] = math.nextafter(-0.5, 0)
        scores = {
            "tokens": ["a", "b", "c"],
            "token_logprobs": [-1.0, -2.0, values["token"]],
            "top_logprobs": [{"a": -1.0}, {"b": -2.0}, {"z": values["top"]}],
        }
        return 200, {}, {"choices": [{"text": "abc", "finish_reason": "length", "logprobs": scores}]}

    return mock_server(answer)


@pytest.mark.parametrize(
    ("field", "when", "status", "expected"),
    [
        ("token", lambda body, times: False, 0, "Every token and every logprob bit is the same"),
        ("token", lambda body, times: times == 2 and "seed" not in body, 1, "then warm: 4 of 8 probes differ"),
        ("top", lambda body, times: times == 3 and "seed" in body, 1, "alone, then in a crowd of 40: 4 of 8 probes"),
    ],
    ids=["exact", "greedy when warm", "seeded in a crowd"],
)
def test_verify_fails_on_one_flipped_bit(field, when, status, expected):
    with flipping(field, when) as url:
        done = run_kvbaton("verify", "--url", url)
    assert expected in done.stdout
    assert done.returncode == status
    assert ("at token 2" in done.stdout) == bool(status)


def test_verify_does_not_pass_a_server_that_sends_no_logprobs():
    reply = {"data": [{"id": "mock"}], "choices": [{"text": "", "finish_reason": "stop", "logprobs": None}]}
    with mock_server(lambda *_: (200, {}, reply)) as url:
        done = run_kvbaton("verify", "--url", url)
    assert done.returncode == 1
    assert "no bits to compare" in done.stderr


def test_chat_reports_an_answer_that_was_cut_off():
    def answer(request, _):
        if request.path == "/v1/models":
            return 200, {}, {"data": [{"id": "mock"}]}
        return 200, {}, b'data: {"choices": [{"delta": {"reasoning_content": "[/hm]", "content": "[b]Par"}}]}\n\n'

    with mock_server(answer) as url:
        done = run_kvbaton("chat", "Capital?", "--url", url)
    assert (done.returncode, done.stdout) == (1, "[b]Par")
    assert done.stderr.startswith("[/hm]")
    assert "hung up in the middle of an answer" in done.stderr
