"""The base of the trainable heads. Each is trained in a form that learns quickly, and `published` converts it.

A head's inputs are scaled to unit variance, and its output lives in the space of the target's last state, so that the
target's own LM head can read it. Those fixed scales all fold into the neighbouring weights.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, rms_norm

from kvbaton.model.architecture import Architecture
from kvbaton_engine.models.checkpoint import open_checkpoint
from kvbaton_engine.models.decoder import EMBEDDING
from kvbaton_engine.models.registry import FAMILIES, load_architecture
from kvbaton_engine.training.batches import Batch
from kvbaton_engine.training.heads.attention import Rope
from kvbaton_engine.weights.registry import read_fp32

DRAFTS = 3  # that a head is trained for, and measured with


def layers_to_capture(target: Architecture) -> tuple[int, ...]:
    """The states that a head reads: an early one, which still identifies its token, a late one, and the last.

    The last is also the teacher. Every type of head reads the same ones, so that one corpus serves them all.
    """
    return tuple(sorted({min(2, target.layers // 4), (3 * target.layers + 2) // 4, target.layers}))


@dataclass(frozen=True)
class TargetWeights:
    """All that training needs of the target's weights. Its layers run only in the engine, so any family will do."""

    architecture: Architecture
    embedding: Tensor  # bf16 [token, hidden]
    lm_head: Tensor
    norm: Tensor  # fp32 [hidden]: the final norm's gain, times the factor by which the model scales its logits

    @staticmethod
    def load(folder: Path, device: torch.device) -> "TargetWeights":
        arch = load_architecture(folder)
        checkpoint = open_checkpoint(folder, arch)

        def read(name: str) -> Tensor:
            return torch.from_numpy(read_fp32(checkpoint, f"{name}.weight")).to(device, torch.bfloat16)

        embedding = read(EMBEDDING)
        lm_head = embedding if arch.tied_embeddings else read("lm_head")
        gain = FAMILIES[arch.family].decoder.norm_offset + read("model.norm").float()
        return TargetWeights(arch, embedding, lm_head, gain * arch.logits_scale)

    def logits(self, normed: Tensor, lm_head: Tensor) -> Tensor:
        """The target's logits for some rows of its LM head, given its normalised last state."""
        logits, cap = linear(normed * self.norm, lm_head), self.architecture.soft_cap
        return cap * (logits / cap).tanh() if cap else logits


class Draft(NamedTuple):
    """A head's output for one place in a proposal."""

    state: Tensor  # [row, hidden]: a guess at the target's last state, normalised and over `final_scales`
    confidence: Tensor | None = None  # [row]: the logit of the chance that the draft is accepted


class TorchHead(nn.Module, ABC):
    # For each draft, the share of the training time after which it is trained. Each costs as much as the first, and
    # gains less.
    trained_from: tuple[float, ...]
    draft_weight: float  # of each draft's loss, against the one before
    state_weight: float  # of the state's squared error, against the distribution's cross-entropy
    rate: float  # the peak learning rate, times the root of the hidden size
    rope: Rope

    state_scales: Tensor  # [captured, hidden], the root mean square of each of the target's dimensions
    final_scales: Tensor  # [hidden], the same for its last state once that is normalised
    whitening: Tensor  # [hidden, hidden], from a normalised embedding to its principal components, largest first

    def __init__(self, target: TargetWeights) -> None:
        super().__init__()
        self.target = target
        arch = target.architecture
        hidden, captured = arch.hidden_size, len(layers_to_capture(arch))
        self.register_buffer("state_scales", torch.ones(captured, hidden))
        self.register_buffer("final_scales", torch.ones(hidden))
        self.register_buffer("whitening", torch.eye(hidden))

    @abstractmethod
    def forward(self, batch: Batch, drafts: int) -> list[Draft]:
        """The first `drafts` drafts after each row's token. Each is made as if those before it were right."""

    @abstractmethod
    def published(self, lm_head: Tensor) -> dict[str, Tensor]:
        """The weights by their names in the `speculators` layout. `lm_head` has the rows of the draft vocabulary."""

    @abstractmethod
    def config(self) -> dict[str, Any]:
        """The keys of that layout's config that depend on the type of head."""

    @property
    def output_scales(self) -> Tensor:
        """From a draft's state to the LM head's input."""
        return self.final_scales * self.target.norm

    def normed(self, x: Tensor) -> Tensor:
        return rms_norm(x, x.shape[-1:], eps=self.target.architecture.norm_eps)

    def embed(self, tokens: Tensor) -> Tensor:
        return self.normed(self.target.embedding[tokens].float()) @ self.whitening

    def logits(self, outputs: Tensor, lm_head: Tensor) -> Tensor:
        return linear(outputs * self.output_scales, lm_head)


def matrix(outputs: int, inputs: int, gain: float) -> nn.Parameter:
    return nn.Parameter(torch.randn(outputs, inputs) * gain / inputs**0.5)
