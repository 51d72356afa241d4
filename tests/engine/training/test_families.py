"""Every family gets a head that learns from its own logits, and that the engine then serves."""

import json
from unittest import mock

import pytest
import torch

from kvbaton.text.prompt_file import Prompt
from kvbaton_engine.models.registry import FAMILIES, load_architecture
from kvbaton_engine.training import acceptance, answering, trainer
from kvbaton_engine.training.corpus import Corpus
from kvbaton_engine.training.export import draft_vocabulary, write_head
from kvbaton_engine.training.heads.base import TargetWeights, layers_to_capture
from kvbaton_engine.training.heads.registry import HEAD_TYPES
from kvbaton_engine.training.target import Chat
from support.families import write_example
from support.family_runs import in_one_pass

PROMPTS = [Prompt((("user", text),)) for text in "ab"]


@pytest.mark.parametrize("name", [*FAMILIES, "gemma3 multimodal"])
@mock.patch.multiple(answering, BATCH=2, ANSWER_TOKENS=48)
@mock.patch.multiple(acceptance, ANSWER_TOKENS=6)
@mock.patch.multiple(trainer, ROWS=64)
def test_a_head_is_trained_against_the_targets_logits_and_served(tmp_path, name):
    model, head = write_example(tmp_path / "model", name), tmp_path / "head"
    if load_architecture(model).cache_groups[0].window:  # room for a prompt, but not for the whole of an answer
        config = json.loads((model / "config.json").read_text())
        (model / "config.json").write_text(json.dumps(config | {"sliding_window": 40}))
    (model / "chat_template.jinja").write_text("{{ messages[-1].content[:1] * 24 }}")
    arch, chat, corpus = load_architecture(model), Chat(model), Corpus(head / "answers")
    answering.answer_prompts(model, chat, PROMPTS, layers_to_capture(arch), corpus, 0, lambda begun: begun < 4)

    weights = TargetWeights.load(model, torch.device("cpu"))
    learners = {kind: trainer.Trainer(HEAD_TYPES[kind], weights, corpus, head / kind) for kind in ("eagle3", "dspark")}
    sample = max(corpus.samples, key=lambda sample: len(sample.tokens))
    last_states = learners["eagle3"].head.normed(sample.states()[:, -arch.hidden_size :].float())
    taught = weights.logits(last_states, weights.lm_head.float())
    logits = torch.from_numpy(in_one_pass(model, sample.tokens[:-1].tolist()))
    assert ((taught - logits).norm(dim=1) / logits.norm(dim=1)).max() < 0.01

    prompts = [chat.encode(PROMPTS[0].messages)]
    for kind, learner in learners.items():
        learner.step(0.5)
        write_head(head, kind, learner.head, draft_vocabulary(corpus, arch.vocab_size), name)
        assert acceptance.measure(model, HEAD_TYPES[kind].decoding_type, head, prompts, lambda: True).gains
