"""Runs what the manual tells a reader to send to a server. Only the server's address and model name are changed."""

import json
import subprocess

import pytest

from support.cluster import PATIENCE_S, run_kvbaton
from support.manual import blocks, commands

# `make test` does not install these clients. `make test-clients` has tests of its own for them.
OTHER_CLIENTS = ("from agents ", "from anthropic ", "from pydantic_ai ", "from langchain")


def on(cluster, code):
    code = code.replace("http://127.0.0.1:8000", cluster.url).replace("127.0.0.1:50051", cluster.grpc_address)
    return code.replace('"local"', repr(cluster.model))


@pytest.mark.parametrize(
    ("page", "printed"),
    [("getting-started", "blue"), ("agents", "Paris"), ("structured-output", "country="), ("api", "Paris")],
)
def test_the_python_runs(cluster, page, printed, capsys, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{cluster.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    program = "\n".join(block for block in blocks(f"docs/{page}.md", "python") if not block.startswith(OTHER_CLIENTS))
    exec(on(cluster, program), {"__name__": "example"})
    assert printed in capsys.readouterr().out


@pytest.mark.parametrize("page", ["README.md", "docs/api.md"])
def test_curl_gets_an_answer(cluster, page):
    [curl] = [words for words in commands(page) if words[0] == "curl"]
    done = subprocess.run([on(cluster, word) for word in curl], capture_output=True, check=True, timeout=PATIENCE_S)
    assert json.loads(done.stdout)["usage"]["completion_tokens"] > 0


@pytest.mark.parametrize(("command", "printed"), [("chat", "Paris"), ("status", "gen-0")])
def test_the_commands_that_call_the_server_run(cluster, command, printed):
    [words] = [words for words in commands("docs/getting-started.md") if words[:2] == ["kvbaton", command]]
    done = run_kvbaton(*words[1:], "--url", cluster.url)
    assert done.returncode == 0, done.stderr
    assert printed in done.stdout
