import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from kvbaton_router.request import ChatRequest, CompletionRequest
from support.manual import text

EXAMPLES = Path(__file__).parents[3] / "examples"
PRINTS = {
    "chat.py": r"Paris",
    "structured_output.py": r"City\(name='.*', country='.*'\)",
    "tools.py": r"get_temperature\('(Oslo|Cairo)'\)\n\S",
    "grpc_client.py": r"(?s)Paris.*replayed: True\ncached: 3 of 4",
}


def output_of(*command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("name", sorted(path.name for path in EXAMPLES.glob("*.py")))
def test_the_example_runs(cluster, name):
    address = cluster.grpc_address if name.startswith("grpc") else f"{cluster.url}/v1"
    assert re.search(PRINTS[name], output_of(sys.executable, EXAMPLES / name, address))


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="grpcurl is not installed")
def test_grpcurl_works_by_reflection(cluster):
    assert "Paris" in output_of(EXAMPLES / "grpcurl.sh", cluster.grpc_address)


def test_the_manual_names_every_request_field():
    manual = text("docs/api.md") + text("docs/structured-output.md")
    fields = ChatRequest.model_fields | CompletionRequest.model_fields
    assert [name for name in fields if not re.search(rf"`{name}\b", manual)] == []
