"""schemathesis's judgement of /openapi.json, and of the server that it describes. `make test-openapi` installs it."""

import os
import subprocess
from pathlib import Path

import pytest

from support.cluster import Cluster

ROOT = Path(__file__).parents[2]
KEY = "of-the-test"
# Every check is on. A request can fit the schema and still deserve a 400, as when its prompt is too long.
SETTINGS = """\
request-timeout = 120  # for a request of 128 choices on a busy machine

[checks.positive_data_acceptance]
expected-statuses = [200, 400]
"""


@pytest.fixture(scope="module")
def server(tiny):
    with Cluster(tiny, {"served_model_name": "tiny", "max_seq_len": 256}, env={"KVBATON_API_KEY": KEY}) as cluster:
        yield cluster


@pytest.fixture
def schemathesis(server, tmp_path):
    def run(*options, **env):
        (tmp_path / "schemathesis.toml").write_text(SETTINGS)
        command = [ROOT / ".venv/schemathesis/bin/schemathesis", "run", f"{server.url}/openapi.json", *options]
        command += [f"--header=Authorization: Bearer {KEY}", "--checks=all", "--seed=1", "--continue-on-failure"]
        return subprocess.run(command, cwd=tmp_path, env=os.environ | env).returncode

    return run


def test_no_request_finds_a_failure_or_a_breach(schemathesis):
    assert schemathesis("--max-examples=50") == 0


def test_nor_does_one_that_reaches_the_workers(schemathesis, server):
    def generated():
        info = server.http.get("/cluster_info", headers={"x-api-key": KEY}).json()
        return sum(worker["tokens_generated"] for worker in info["workers"])

    before = generated()
    options = ["--include-path-regex=(completions|responses|messages)$", "--phases=fuzzing", "--mode=positive"]
    hooks = str(ROOT / "tests/support/fewer_fields.py")
    assert schemathesis(*options, "--max-examples=50", SCHEMATHESIS_HOOKS=hooks) == 0
    assert generated() - before > 1000
