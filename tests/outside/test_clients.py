"""Real agents run a tool loop on SmolLM3-3B. `make test-clients` installs them, in an environment of their own."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import pytest

from support.cluster import Cluster, wait_until
from support.mock_server import mock_server
from support.telemetry import records

MODEL = "HuggingFaceTB/SmolLM3-3B"
PROGRAMS = Path(__file__).parent / "clients"
VENV = Path(__file__).parents[2] / ".venv/clients"
CLIENTS = [
    "openai-chat",
    "openai-responses",
    "agents_sdk-responses",
    "anthropic-messages",
    *(f"{name}-{api}" for name in ("pydantic_ai", "langchain") for api in ("chat", "responses", "messages")),
]
CODEX_CONFIG = """
model = "{model}"
model_provider = "kvbaton"
model_reasoning_effort = "none"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
features.apps = false
features.plugins = false
model_providers.kvbaton = {{ name = "kvbaton", base_url = "{url}/v1", env_key = "OPENAI_API_KEY" }}
"""
# Codex's own instructions and tools would take a CPU minutes to read.
BRIEF_CODEX = """
instructions = "Use exec_command to run the user's command. Then say what it printed."
include_environment_context = false
include_permissions_instructions = false
skills.include_instructions = false
agents.enabled = false
features.goals = false
features.view_image = false
"""

pytestmark = pytest.mark.timeout(1800)


@pytest.fixture(scope="module")
def served():
    """Each client has a key, and so a cache, of its own."""
    config = {"quantization": "int8", "max_seq_len": 4096}
    env = {"KVBATON_API_KEY": ",".join([*CLIENTS, "codex"]), "KVBATON_LOG_FORMAT": "json"}
    with Cluster(MODEL, config, env) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def run(served):
    """Runs a client with none of the user's settings. What it sends beyond loopback meets a proxy that refuses it."""
    strays = []

    def refuse(request, _):
        strays.append(request.path)
        return 403, {}, b""

    def run(key, command, home):
        env = {
            "HOME": str(home),
            "PATH": "/usr/bin:/bin",
            "OPENAI_BASE_URL": f"{served.url}/v1",
            "OPENAI_API_KEY": key,
            "ANTHROPIC_BASE_URL": served.url,
            "ANTHROPIC_API_KEY": key,
            "OPENAI_AGENTS_DISABLE_TRACING": "1",
            "LANGSMITH_TRACING": "false",
            "NO_PROXY": "127.0.0.1",
        } | dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY"), proxy)
        done = subprocess.run(command, env=env, cwd=home, input="", capture_output=True, text=True, timeout=1500)
        assert strays == []
        return done

    with mock_server(refuse) as proxy:
        yield run


@pytest.fixture(scope="module")
def runs(request, run, tmp_path_factory):
    """The clients that were selected run side by side, since a batch decodes almost as fast as one stream."""
    chosen = [client for client in CLIENTS if any(item.name.endswith(f"[{client}]") for item in request.session.items)]
    home = tmp_path_factory.mktemp("home")

    def start(client):
        name, api = client.split("-")
        return run(client, [VENV / "bin/python", PROGRAMS / f"with_{name}.py", MODEL, api], home)

    with ThreadPoolExecutor(len(chosen)) as threads:
        return dict(zip(chosen, threads.map(start, chosen), strict=True))


@pytest.fixture
def report(runs, client):
    assert runs[client].returncode == 0, runs[client].stderr
    return json.loads(runs[client].stdout)


@pytest.fixture
def codex(served, run, tmp_path):
    def codex(prompt, config=""):
        """The events of `codex exec`, whose commands run in its read-only sandbox."""
        (tmp_path / ".codex").mkdir()
        (tmp_path / ".codex/config.toml").write_text(CODEX_CONFIG.format(model=MODEL, url=served.url) + config)
        [program] = VENV.glob("lib/*/site-packages/codex_cli_bin/bin/codex")
        done = run("codex", [program, "exec", "--json", "--strict-config", "--skip-git-repo-check", prompt], tmp_path)
        assert done.stdout, done.stderr
        return [json.loads(line) for line in done.stdout.splitlines()]

    return codex


def assert_each_prompt_is_cached_for_the_next(usage):
    assert usage[0][1] == 0
    for (earlier, _), (prompt, cached) in pairwise(usage):
        assert earlier <= cached < prompt, usage


@pytest.mark.parametrize("client", CLIENTS)
def test_a_tool_loop_ends_in_right_answers_and_reuses_each_prompt(report):
    assert report["cities"] == ["Paris", "Oslo"], report
    assert "19" in report["answers"][0] and "7" in report["answers"][1], report
    assert len(report["usage"]) == 4
    assert_each_prompt_is_cached_for_the_next(report["usage"])


@pytest.mark.parametrize("client", ["anthropic-messages"])
def test_anthropics_client_gets_a_thought_within_its_budget_and_exact_counts(report):
    blocks, tokens = report["thought"]
    assert blocks == ["thinking", "text"] and 12 <= tokens <= 13, report  # the budget, and perhaps a newline
    assert report["counted"] == [prompt for prompt, _ in report["usage"]]


@pytest.mark.parametrize("client", ["anthropic-messages"])
def test_anthropics_tool_runner_does_without_a_thread(report):
    assert report["runner"] == ["tool_use", "tool_use"]


@pytest.mark.parametrize("client", [client for client in CLIENTS if "langchain" in client])
def test_langchain_knows_an_overflow_streamed_or_not(report):
    assert report["overflows"] == 2


def test_codex_runs_a_command_and_reads_its_output(served, codex, tmp_path):
    (tmp_path / "note.txt").write_text("marmalade")
    before = len(records(served))
    events = codex("Run this command: cat note.txt", BRIEF_CODEX)
    items = {event["item"]["type"]: event["item"] for event in events if event["type"] == "item.completed"}
    assert events[-1]["type"] == "turn.completed", events
    assert "marmalade" in items["command_execution"]["aggregated_output"], events
    assert "marmalade" in items["agent_message"]["text"], events

    def usage():
        counts = [(record["prompt_tokens"], record["cached_tokens"]) for record in records(served)[before:]]
        return sum(prompt for prompt, _ in counts) == events[-1]["usage"]["input_tokens"] and counts

    assert_each_prompt_is_cached_for_the_next(wait_until(usage))


def test_codex_knows_an_overflow(codex):
    """Its whole prompt is longer than this cluster's context."""
    assert "context window" in codex("Hello")[-1]["error"]["message"]
