"""The examples of docs/evaluate.md that need no server."""

import re
import shlex
import subprocess
from pathlib import Path

from kvbaton.cli import app
from support.private_clusters import forking

PAGE = Path(__file__).parents[2] / "docs/evaluate.md"


def test_the_examples_run(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = PAGE.read_text().partition("## Generate from Python")[2]
    text = text.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(tiny))
    names = {}
    with forking():
        for language, code in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
            if language == "python":
                exec(code, names)
            else:
                preparation, _, arguments = code.rpartition("\nkvbaton ")
                subprocess.run(["sh", "-c", preparation], check=True)
                app(shlex.split(arguments), standalone_mode=False)
    assert len(names["answer"].choices) == 2
    assert (names["row"]["custom_id"], names["row"]["error"]) == ("capital", None)
