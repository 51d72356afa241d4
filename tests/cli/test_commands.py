"""The commands that need no cluster, and the clients against routers that misbehave."""

import subprocess
import sys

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
