"""The heads in torch: that they learn, and that the engine computes what they do."""

import re
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from kvbaton_engine.models.block_head import BlockHead
from kvbaton_engine.models.head import Head
from kvbaton_engine.training.batches import Batch
from kvbaton_engine.training.export import write_head
from kvbaton_engine.training.heads.base import DRAFTS, TargetWeights
from kvbaton_engine.training.heads.registry import HEAD_TYPES
from kvbaton_engine.training.muon import Muon
from kvbaton_engine.training.trainer import Trainer
from support.block_heads import draft_natively
from support.heads import unroll_natively
from support.tiny_tokenizer import VOCAB_SIZE

CPU = torch.device("cpu")
TOKEN_IDS = torch.arange(7, VOCAB_SIZE, 2)


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr("kvbaton_engine.training.trainer.ROWS", 256)


def trainer_of(head_type, model, corpus, folder):
    return Trainer(HEAD_TYPES[head_type], TargetWeights.load(model, CPU), corpus, folder / "trainer.pt")


@torch.no_grad()
def add_noise(module, size):
    for parameter in module.parameters():
        parameter += size * (parameter.square().mean().sqrt() or 3) * torch.randn_like(parameter)


def written_head(head_type, model, corpus, folder):
    """A head with noise on every weight, so that none is at a value that hides it."""
    module = trainer_of(head_type, model, corpus, folder).head.requires_grad_(False)
    add_noise(module, 0.3)
    write_head(folder, head_type, module, TOKEN_IDS, str(model))
    assert torch.equal(load_file(folder / "model.safetensors")["t2d"].nonzero().flatten(), TOKEN_IDS)
    return module


def drafts_in_training(module, first, sample):
    """Logits [draft, row, token] and drafts for the rows of `sample`, which follows a part of `first` in its batch."""
    batch = Batch.of([(first, 3), (sample, len(sample.output) - 1)], 64, CPU)
    drafts = module(replace(batch, states=batch.states.float()), DRAFTS)
    states = torch.stack([draft.state[3:-2] for draft in drafts])
    return module.logits(states, module.target.lm_head[TOKEN_IDS].float()), drafts


def assert_close_logits(actual, expected):
    error = (actual - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert error.mean() < 0.02
    assert error.max() < 0.1


def test_the_served_eagle3_head_gives_the_logits_that_training_saw(learnable, corpus, tmp_path):
    module = written_head("eagle3", learnable, corpus, tmp_path)
    first, sample = sorted(corpus.samples, key=lambda sample: len(sample.output))[-2:]
    expected, _ = drafts_in_training(module, first, sample)
    actual = unroll_natively(Head.load(tmp_path, learnable), sample.tokens[1:], sample.states()[:-3], steps=DRAFTS)
    assert_close_logits(actual[:, sample.prompt_length - 1 :], expected)


@pytest.mark.parametrize("head_type", ["dflash", "dspark"])
def test_a_served_block_head_attends_where_training_assumed_and_gives_its_logits(
    learnable, corpus, tmp_path, head_type
):
    module = written_head(head_type, learnable, corpus, tmp_path)
    first, sample = sorted(corpus.samples, key=lambda sample: len(sample.output))[-2:]
    expected, drafts = drafts_in_training(module, first, sample)
    head, rows = BlockHead.load(tmp_path, learnable), range(0, expected.shape[1], 4)
    anchors = [sample.prompt_length + row for row in rows]
    logits, confidences = zip(
        *(draft_natively(head, sample.tokens[at:], sample.states()[:at]) for at in anchors), strict=True
    )
    assert_close_logits(torch.stack(logits, dim=1), expected[:, rows])
    if head_type == "dspark":
        chances = torch.stack([draft.confidence[3:][rows].sigmoid() for draft in drafts])
        assert chances.std() > 0.03
        torch.testing.assert_close(torch.stack(confidences, dim=1), chances, rtol=0, atol=0.01)


@pytest.mark.parametrize("shape", [(24, 40), (40, 24)])
def test_muon_steps_as_torchs_does(shape):
    start, *gradients = torch.randn(4, *shape, generator=torch.Generator().manual_seed(0))
    ours, theirs = start.clone(), start.clone()
    torchs = torch.optim.Muon([theirs], weight_decay=0.1, momentum=0.9, ns_steps=4, adjust_lr_fn="match_rms_adamw")
    for weights, optimiser in [(ours, Muon([ours], torch.float32)), (theirs, torchs)]:
        optimiser.param_groups[0]["lr"] = 0.1
        for weights.grad in gradients:
            optimiser.step()
    assert (ours - theirs).norm() < 0.03 * (theirs - start).norm()  # torch's is in bf16


def agreement(trainer):
    """In per cent, for each draft."""
    trainer.summary()
    for _ in range(2):
        trainer.step(1.0)  # all three drafts, at a rate of 0
    return [int(share) for share in re.findall(r"(\d+)%", trainer.summary())]


def test_a_block_head_drafts_well_before_its_first_step(learnable, corpus, tmp_path):
    assert min(agreement(trainer_of("dspark", learnable, corpus, tmp_path))) > 80


@pytest.mark.parametrize("head_type", HEAD_TYPES)
def test_training_teaches_every_draft_and_resumes_where_it_was(learnable, corpus, tmp_path, monkeypatch, head_type):
    """It begins in fp32, and is resumed in bf16 as on another processor."""
    monkeypatch.setattr("kvbaton_engine.training.trainer.fastest_dtype", lambda _: torch.float32)
    trainer = trainer_of(head_type, learnable, corpus, tmp_path)
    add_noise(trainer.head, 1.5)
    before = agreement(trainer)
    for step in range(24):
        trainer.step(step / 24)
    trainer.save()

    monkeypatch.setattr("kvbaton_engine.training.trainer.fastest_dtype", lambda _: torch.bfloat16)
    resumed = trainer_of(head_type, learnable, corpus, tmp_path)
    lm_head = trainer.head.target.lm_head
    torch.testing.assert_close(resumed.head.published(lm_head), trainer.head.published(lm_head), rtol=0, atol=0)
    assert resumed.head.config() == trainer.head.config()
    assert resumed.summary().startswith("step 26,")
    after = agreement(resumed)
    assert len(after) == DRAFTS
    assert max(before) < 78
    assert min(after) > 85
