import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
# The tools are beside this interpreter, whether or not its environment is activated.
ENV = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}


def stubs(folder):
    return {path.name: path.read_text() for path in (folder / "kvbaton/v1").glob("*_pb2*.py*")}


def test_the_committed_stubs_are_current(tmp_path):
    subprocess.run([ROOT / "protos/generate.sh", tmp_path], env=ENV, check=True)
    fresh, committed = stubs(tmp_path), stubs(ROOT / "libs")
    assert fresh
    stale = sorted(name for name in fresh | committed if fresh.get(name) != committed.get(name))
    assert not stale, "run `make protos`"


def test_the_protos_pass_buf_lint():
    lint = subprocess.run(["buf", "lint"], cwd=ROOT / "protos", env=ENV, capture_output=True, text=True)
    assert lint.returncode == 0, lint.stdout + lint.stderr
