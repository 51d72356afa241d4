"""`kvbaton train-draft`, on tiny models and for seconds."""

import json
import re
from dataclasses import replace
from itertools import count
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from kvbaton.setup_error import SetupError
from kvbaton.text.prompt_file import read_prompts
from kvbaton_engine.backends.base import Span
from kvbaton_engine.models.head import Head
from kvbaton_engine.models.registry import load_architecture
from kvbaton_engine.training import answering
from kvbaton_engine.training.batches import Batch, batches
from kvbaton_engine.training.corpus import Corpus
from kvbaton_engine.training.export import write_head
from kvbaton_engine.training.module import TargetWeights, layers_to_capture
from kvbaton_engine.training.run import train_draft
from kvbaton_engine.training.target import Chat
from kvbaton_engine.training.trainer import Trainer
from support.cluster import run_kvbaton
from support.heads import unroll_natively
from support.native import load_model
from support.tiny_tokenizer import VOCAB_SIZE

CPU = torch.device("cpu")
RECORDS = [
    {"prompt": "Hello?"},
    {"turns": ["One.", "Two."]},
    {"messages": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]},
]


@pytest.fixture(scope="module")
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


def test_the_native_head_gives_the_logits_that_training_saw(learnable, corpus, tmp_path):
    target = TargetWeights.load(learnable, CPU)
    module = Trainer(target, corpus, tmp_path / "trainer.pt").head
    with torch.no_grad():
        for parameter in module.parameters():
            parameter += 0.3 * parameter.square().mean().sqrt() * torch.randn_like(parameter)
    token_ids = torch.arange(7, VOCAB_SIZE, 2)
    write_head(tmp_path, module, token_ids, str(learnable))

    first, sample = sorted(corpus.samples, key=lambda sample: len(sample.output))[-2:]
    rows = len(sample.output) - 1
    batch = Batch.of([(first, 3), (sample, rows)], 64, CPU)
    with torch.no_grad():
        outputs = module(replace(batch, states=batch.states.float()), steps=3)
        expected = module.logits(torch.stack(outputs), target.lm_head[token_ids].float())[:, 3:-2]
    actual = unroll_natively(Head.load(tmp_path, learnable), sample.tokens[1:], sample.states()[:-3], steps=3)
    error = (actual[:, sample.prompt_length - 1 :] - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert error.mean() < 0.02
    assert error.max() < 0.1


def test_training_raises_agreement_at_every_step_and_resumes_where_it_was(learnable, corpus, tmp_path, monkeypatch):
    monkeypatch.setattr("kvbaton_engine.training.trainer.ROWS", 256)

    def agreement(trainer):
        trainer.summary()
        for _ in range(5):
            trainer.step(1.0)  # all three steps, at a rate of 0
        return [int(share) for share in re.findall(r"(\d+)%", trainer.summary())]

    arguments = TargetWeights.load(learnable, CPU), corpus, tmp_path / "trainer.pt"
    trainer = Trainer(*arguments)
    before = agreement(trainer)
    for step in range(40):
        trainer.step(step / 40)
    assert all(now > then + 5 for now, then in zip(agreement(trainer), before, strict=True))
    trainer.save()
    resumed = Trainer(*arguments)
    torch.testing.assert_close(resumed.head.published(), trainer.head.published(), rtol=0, atol=0)
    assert resumed.summary().startswith("step 50,")


def test_a_run_that_was_stopped_is_resumed_and_gives_a_head_that_serves(trained):
    model, folder, result = trained
    assert "resuming, with" in result.stderr
    assert re.search(r"training \d:\d\d of \d:\d\d: step \d+", result.stderr)
    assert float(re.search(r"On 10 held-out prompts.* ([\d.]+) tokens a step", result.stdout)[1]) >= 1
    assert f"speculative_model={folder}" in result.stdout
    head = Head.load(folder, model)
    assert (head.first_layer, head.captured, len(head.token_ids)) == ("layers.0", (1, 5, 6), VOCAB_SIZE)
    assert load_file(folder / "model.safetensors")["t2d"].nonzero().flatten().tolist() == head.token_ids.tolist()


def test_nothing_is_overwritten_that_is_not_this_runs(trained, tiny, tmp_path):
    model, folder, _ = trained
    prompts, others = folder.parent / "prompts.txt", tmp_path / "others.txt"
    others.write_text("a\nb\n")
    for arguments, message in [
        ((model, others, 1, folder), "differs in its prompts"),
        ((tiny, prompts, 1, folder), "differs in its model"),
        ((model, prompts, 1, model), "is not empty"),
        ((model, prompts, 1, others), "cannot write to"),
    ]:
        with pytest.raises(SetupError, match=message):
            train_draft(str(arguments[0]), *arguments[1:], None)


def test_bad_arguments_are_refused_in_a_line(tiny, tmp_path):
    (tmp_path / "long.txt").write_text("a " * 3000 + "\n" + "b " * 3000)
    with pytest.raises(SetupError, match="shorter than 2046 tokens"):
        train_draft(str(tiny), tmp_path / "long.txt", 1, tmp_path / "out", None)
    with pytest.raises(SetupError, match="--device is tpu"):
        train_draft(str(tiny), tmp_path / "long.txt", 1, tmp_path / "out", "tpu")
    result = run_kvbaton("train-draft", tiny, "--prompts", "x", "--minutes", "nan", "--out", tmp_path / "out")
    assert (result.returncode, result.stderr) == (1, "kvbaton: error: --minutes must be a number above 0, not nan\n")
    assert not (tmp_path / "out").exists()
