import json
from itertools import count
from unittest import mock

import pytest

from kvbaton.text.prompt_file import read_prompts
from kvbaton_engine.models.registry import load_architecture
from kvbaton_engine.training import answering
from kvbaton_engine.training.corpus import Corpus
from kvbaton_engine.training.heads.base import layers_to_capture
from kvbaton_engine.training.target import Chat
from support.training import make_learnable

RECORDS = [
    {"prompt": "Hello?"},
    {"turns": ["One.", "Two."]},
    {"messages": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]},
]


@pytest.fixture(scope="session")
def learnable(tmp_path_factory):
    return make_learnable(tmp_path_factory.mktemp("learnable"))


@pytest.fixture(scope="session")
def corpus(learnable, tmp_path_factory):
    """Answers to a prompt of each format, from a fixed count of steps."""
    folder = tmp_path_factory.mktemp("corpus")
    (folder / "prompts").write_text("\n".join(map(json.dumps, RECORDS)))
    corpus, steps = Corpus(folder / "answers"), count(120, -1)
    captured = layers_to_capture(load_architecture(learnable))
    prompts = read_prompts(folder / "prompts")
    with mock.patch.multiple(answering, BATCH=16, ANSWER_TOKENS=32, INVENTED_TOKENS=8):
        answering.answer_prompts(learnable, Chat(learnable), prompts, captured, corpus, 0, lambda _: next(steps) > 0)
    return corpus
