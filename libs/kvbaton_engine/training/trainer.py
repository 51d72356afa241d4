"""Teaches a head the target's next distribution and next state, for each of several drafts."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from kvbaton_engine.training.batches import Batch, batches
from kvbaton_engine.training.corpus import Corpus
from kvbaton_engine.training.heads.base import DRAFTS, TargetWeights
from kvbaton_engine.training.heads.registry import HeadType
from kvbaton_engine.training.muon import Muon

ROWS = 2048  # trained on in one step
FITTING_STEPS = 8  # starting weights are computed from the rows of this many
WARM_UP, COOL_DOWN = 0.02, 0.7  # shares of the time
CONFIDENCE_WEIGHT = 0.3  # small, so that its gradient does not set the clipping for the rest
# The two distributions are compared over some of the tokens: the commonest, the batch's own, and a few others.
COMMONEST, CANDIDATES, POOL = 1024, 2560, 16384
SAMPLED = 4  # one row in this many trains the confidence, and counts in the summary


def fastest_dtype(device: torch.device) -> torch.dtype:
    """The fastest type for matrix products.

    A CPU without bf16 instructions runs bf16 4 or more times slower than fp32.
    """
    emulated = device.type == "cpu" and not torch.cpu._is_avx512_bf16_supported()
    return torch.float32 if emulated else torch.bfloat16


class Trainer:
    """Trains one head. It resumes from the file at `path`, if there is one."""

    def __init__(self, head_type: HeadType, target: TargetWeights, corpus: Corpus, path: Path) -> None:
        arch, device = target.architecture, target.embedding.device
        self._path = path
        self._dtype = fastest_dtype(device)
        self._corpus_tokens = corpus.tokens
        counts, self._ranked = (t[:POOL].to(device) for t in corpus.ranked_tokens(arch.vocab_size))
        torch.manual_seed(0)
        self.head = head_type.build(target).to(device)
        matrices = [parameter for parameter in self.head.parameters() if parameter.ndim == 2]
        vectors = [parameter for parameter in self.head.parameters() if parameter.ndim == 1]
        self._optimisers: tuple[torch.optim.Optimizer, ...] = (
            Muon(matrices, self._dtype),
            torch.optim.AdamW(vectors, weight_decay=0),
        )
        self.steps = self._rows = 0
        self._agreement: list[list[float]] = [[] for _ in range(DRAFTS)]  # since the last summary
        if path.is_file():
            saved = torch.load(path, map_location=device, weights_only=True)
            self.steps, self._rows = saved["done"]
            self.head.load_state_dict(saved["head"])
            for optimiser, state in zip(self._optimisers, saved["optimisers"], strict=True):
                optimiser.load_state_dict(state)
        else:
            sample = next(batches(corpus.samples, FITTING_STEPS * ROWS, arch.hidden_size, device, seed=-1))
            head_type.initialise(self.head, sample, self._ranked, counts)
        self._batches = batches(corpus.samples, ROWS, arch.hidden_size, device, seed=self.steps)

    def step(self, progress: float) -> None:
        """Trains on one batch. `progress` is the share of the training time that has been spent."""
        batch = next(self._batches)
        batch = replace(batch, states=batch.states.to(self._dtype))
        with torch.autocast(batch.tokens.device.type, torch.bfloat16, enabled=self._dtype == torch.bfloat16):
            loss = self._loss(batch, sum(progress >= share for share in self.head.trained_from))
        loss.backward()  # type: ignore[no-untyped-call]
        torch.nn.utils.clip_grad_norm_(self.head.parameters(), 1, error_if_nonfinite=True)
        peak = self.head.rate / self.head.target.architecture.hidden_size**0.5
        rate = peak * min(0.1 + progress / WARM_UP, 1, (1 - progress) / COOL_DOWN)
        for optimiser in self._optimisers:
            optimiser.param_groups[0]["lr"] = rate
            optimiser.step()
            optimiser.zero_grad()
        self.steps += 1
        self._rows += len(batch.rows)

    def summary(self) -> str:
        shares = [f"{sum(values) / len(values):.0%}" for values in self._agreement if values]
        self._agreement = [[] for _ in range(DRAFTS)]
        epochs = self._rows / self._corpus_tokens
        agreement = f", drafts agree with the target {', '.join(shares)}" if shares else ""
        return f"step {self.steps}, epoch {epochs:.1f}{agreement}"

    def save(self) -> None:
        optimisers = [optimiser.state_dict() for optimiser in self._optimisers]
        partial = self._path.with_suffix(".partial")
        with partial.open("wb") as file:
            torch.save(
                {"done": (self.steps, self._rows), "head": self.head.state_dict(), "optimisers": optimisers}, file
            )
        partial.replace(self._path)

    def _loss(self, batch: Batch, drafts: int) -> Tensor:
        head = self.head
        lm_head = head.target.lm_head[self._candidates(batch)].to(self._dtype)
        with torch.no_grad():
            final = head.normed(batch.states[batch.rows + 1, -1].float())
            teacher = head.target.logits(final, lm_head).softmax(-1)  # [row, candidate]
            wanted = final / head.final_scales
        losses = []
        for place, draft in enumerate(head(batch, drafts)):
            # A sample's rows are consecutive, so this draft's teacher is that of a later row.
            real = (batch.ahead > place) / (batch.ahead > place).sum().clamp(min=1)
            logits = head.logits(draft.state, lm_head)
            if place:
                teacher, wanted = teacher.roll(-1, 0), wanted.roll(-1, 0)
            cross_entropy = -(logits.log_softmax(-1) * teacher).sum(-1)
            error = (draft.state - wanted).square().mean(-1)
            losses.append(head.draft_weight**place * ((cross_entropy + head.state_weight * error) * real).sum())
            ours, theirs = logits.detach()[::SAMPLED], teacher[::SAMPLED]
            if draft.confidence is not None:
                overlap = ours.softmax(-1).minimum(theirs).float().sum(-1)  # the chance that a sampled draft is kept
                surprise = binary_cross_entropy_with_logits(draft.confidence[::SAMPLED], overlap, reduction="none")
                losses.append(CONFIDENCE_WEIGHT * (surprise * real[::SAMPLED]).sum())
            self._agreement[place].append(float((ours.argmax(-1) == theirs.argmax(-1)).float().mean()))
        return torch.stack(losses).sum()

    def _candidates(self, batch: Batch) -> Tensor:
        priority = torch.zeros(len(self.head.target.lm_head), device=batch.tokens.device)
        priority[self._ranked] = torch.rand(len(self._ranked), device=priority.device)
        priority[batch.tokens[batch.rows + 1]] = 2
        priority[self._ranked[:COMMONEST]] = 3
        return priority.topk(min(CANDIDATES, len(priority))).indices
