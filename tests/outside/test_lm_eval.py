"""lm-eval, run as docs/evaluate.md says, writes the same samples at any concurrency and with a drafter.

`make test-lm-eval` installs it, in an environment of its own.
"""

import json
import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest
import yaml

from support.answers import total
from support.cluster import PATIENCE_S, SELF_TUNING, Cluster
from support.drafts import ngram

ROOT = Path(__file__).parents[2]
RECIPE = re.search(r"^lm_eval .*?\n(?=```)", (ROOT / "docs/evaluate.md").read_text(), re.MULTILINE | re.DOTALL)[0]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# The model is to go on counting. Each run of numbers is shown once before, so that a drafter has something to copy.
WORDS = "one two three four five six seven eight nine ten".split()  # noqa: SIM905
QUESTIONS = [
    {"text": " ".join([*WORDS[first:], *WORDS[first : first + shown]]), "options": WORDS[first + shown :][:2]}
    for first in range(6)
    for shown in range(1, 9 - first)
]
GENERATE = {"output_type": "generate_until", "doc_to_target": "{{' ' + options[0]}}"}
LENGTH = {"until": ["\n"], "max_gen_toks": 5}
TASKS = {
    "choose": {"output_type": "multiple_choice", "doc_to_choice": "options", "doc_to_target": 0},
    "greedy": GENERATE | {"generation_kwargs": LENGTH},
    "sampled": GENERATE | {"generation_kwargs": LENGTH | {"do_sample": True, "temperature": 0.9}},
}


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    (questions := folder / "questions.jsonl").write_text("".join(json.dumps(each) + "\n" for each in QUESTIONS))
    common = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(questions)}}, "test_split": "test"}
    for name, task in TASKS.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump({"task": name, "doc_to_text": "text"} | common | task))
    return folder


def samples(cluster, tasks, concurrency, folder):
    """Each task's file of samples."""
    recipe = RECIPE.replace("\\\n", "").replace("TASKS", ",".join(TASKS)).replace("http://127.0.0.1:8000", cluster.url)
    program, *arguments = shlex.split(recipe.replace("num_concurrent=32", f"num_concurrent={concurrency}"))
    command = [ROOT / ".venv/lm-eval/bin" / program, *arguments, "--include_path", tasks]
    env = os.environ | {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(tasks / "cache"), "no_proxy": "127.0.0.1"}
    folder.mkdir()
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=PATIENCE_S)
    assert done.returncode == 0, done.stderr
    return {name: next(folder.glob(f"results/*/samples_{name}_*.jsonl")).read_bytes() for name in TASKS}


def test_samples_are_the_same_bytes_at_any_concurrency_and_with_a_drafter(tasks, tmp_path):
    with Cluster(MODEL, SELF_TUNING) as cluster:
        alone = samples(cluster, tasks, 1, tmp_path / "alone")
        assert samples(cluster, tasks, 32, tmp_path / "together") == alone
    with Cluster(MODEL, ngram()) as cluster:
        assert samples(cluster, tasks, 32, tmp_path / "drafted") == alone
        assert total(cluster, "draft_tokens_accepted") > 0

    rows = {name: [json.loads(line) for line in file.splitlines()] for name, file in alone.items()}
    assert {len(each) for each in rows.values()} == {len(QUESTIONS)}
    assert sum(row["acc"] for row in rows["choose"]) > len(QUESTIONS) / 2
    assert [row["resps"] for row in rows["greedy"]] != [row["resps"] for row in rows["sampled"]]
