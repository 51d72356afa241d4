"""The target's answers, as they are gathered, kept and batched."""

import re
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch

from kvbaton_engine.backends.base import Span
from kvbaton_engine.models.registry import load_architecture
from kvbaton_engine.training.batches import batches
from kvbaton_engine.training.corpus import Corpus, share_answers
from kvbaton_engine.training.heads.base import layers_to_capture
from kvbaton_engine.training.target import Chat
from support.native import load_model

CPU = torch.device("cpu")


def test_the_model_answers_every_format_every_turn_and_prompts_of_its_own(learnable, corpus):
    decode = Chat(learnable).vocabulary.tokenizer.decode
    asked = {decode(sample.tokens[: sample.prompt_length].tolist()) for sample in corpus.samples}
    for pattern in [
        "user\nHello\\?\nassistant\n$",
        "One.\nassistant\n.+\nuser\nTwo.\nassistant\n$",
        "brief.\nuser\nWhy",
    ]:
        assert any(re.search(pattern, text, re.DOTALL) for text in asked), pattern
    assert any(text.endswith("user\n") for text in asked)


def test_kept_states_are_the_targets_also_where_a_prefix_was_reused(learnable, corpus):
    captured = layers_to_capture(load_architecture(learnable))
    model, kv = load_model(learnable, capture=captured)
    for sample in corpus.samples[:: len(corpus.samples) // 12]:
        model.forward([Span(sample.tokens[:-1].tolist(), 0, [range(len(kv))], 0)])
        expected = torch.cat([torch.from_numpy(model.result(f"hidden.{layer}")) for layer in captured], dim=1)
        torch.testing.assert_close(sample.states().float(), expected, rtol=2**-8, atol=0)


def test_long_prompts_with_short_answers_do_not_swell_a_batch(corpus):
    brief = [replace(sample, prompt_length=len(sample.tokens) - 2) for sample in corpus.samples]
    longest = max(len(sample.tokens) for sample in brief)
    assert len(next(batches(corpus.samples, 64, 64, CPU, seed=0)).rows) == 64
    assert sum(next(batches(brief, 64, 64, CPU, seed=0)).lengths) < 4 * 64 + longest


def test_answers_are_copied_where_they_cannot_be_linked(corpus, tmp_path):
    with mock.patch.object(Path, "hardlink_to", side_effect=OSError("another file system")):
        share_answers(corpus.samples[0].path.parent, tmp_path / "answers")
    copy = Corpus(tmp_path / "answers")
    assert copy.tokens == corpus.tokens
    assert torch.equal(copy.samples[-1].states(), corpus.samples[-1].states())
