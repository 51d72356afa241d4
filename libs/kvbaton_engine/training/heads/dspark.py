"""A DSpark head: a DFlash head, with a Markov head and a confidence head."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, silu

from kvbaton_engine.training.batches import Batch
from kvbaton_engine.training.heads.base import Draft, TargetWeights, matrix
from kvbaton_engine.training.heads.dflash import DFlashHead

MOST_MARKOV_RANK = 256
CONFIDENCE_SCALE = 0.1  # of its weights, which would otherwise learn too fast at the rate of the rest
_TOKENS_AT_ONCE = 8192


class DSparkHead(DFlashHead):
    """A short run sees most tokens once or never, so the Markov head's two tables are not learned row by row.

    The first is the leading components of the target's embedding plus a small network of it, which is evaluated for
    every token when it is published. The second is the LM head times a projection.
    """

    def __init__(self, target: TargetWeights) -> None:
        super().__init__(target)
        hidden = target.architecture.hidden_size
        self.rank = min(MOST_MARKOV_RANK, hidden)
        self.markov_gate = matrix(2 * self.rank, hidden, 1)
        self.markov_up = matrix(2 * self.rank, hidden, 1)
        self.markov_down = matrix(self.rank, 2 * self.rank, 0.5)
        self.markov_out = matrix(hidden, self.rank, 0.05)
        self.confidence = nn.Parameter(torch.zeros(hidden + self.rank))
        self.confidence_bias = nn.Parameter(torch.zeros(1))

    def forward(self, batch: Batch, drafts: int) -> list[Draft]:
        ahead = torch.arange(drafts, device=batch.rows.device)[:, None]
        previous = batch.tokens[(batch.rows + ahead).clamp(max=len(batch.tokens) - 1)]  # [draft, row]
        tokens, of_draft = torch.unique(previous, return_inverse=True)
        codes = self.markov_codes(tokens)
        biases = linear(codes, self.markov_out).float()
        outputs = []
        for draft, indexes in zip(super().forward(batch, drafts), of_draft, strict=True):
            # Detached, so that the confidence's loss does not change the drafts.
            inputs = torch.cat([draft.state.detach(), codes.detach()[indexes].float()], dim=1)
            confidence = CONFIDENCE_SCALE * (inputs @ self.confidence).float() + self.confidence_bias
            outputs.append(Draft(draft.state + biases.index_select(0, indexes), confidence))
        return outputs

    def published(self, lm_head: Tensor) -> dict[str, Tensor]:
        tokens = torch.split(torch.arange(len(self.target.embedding), device=lm_head.device), _TOKENS_AT_ONCE)
        # Where the target's norm has a gain of 0, the published output is 0, and its weight does not matter.
        unscale = torch.where(self.output_scales == 0, 0, 1 / self.output_scales)
        confidence = CONFIDENCE_SCALE * self.confidence * torch.cat([unscale, unscale.new_ones(self.rank)])
        return super().published(lm_head) | {
            "markov_head.markov_w1.weight": torch.cat([self.markov_codes(some) for some in tokens]),
            "markov_head.markov_w2.weight": (lm_head * self.output_scales) @ self.markov_out,
            "confidence_head.proj.weight": confidence[None],
            "confidence_head.proj.bias": self.confidence_bias,
        }

    def config(self) -> dict[str, Any]:
        return super().config() | {
            "architectures": ["DSparkSpeculator"],
            "markov_rank": self.rank,
            "markov_head_type": "vanilla",
            "enable_confidence_head": True,
            "confidence_head_with_markov": True,
        }

    def markov_codes(self, tokens: Tensor) -> Tensor:
        x = self.normed(self.embed(tokens))  # rare tokens are larger once whitened
        features = silu(linear(x, self.markov_gate)) * linear(x, self.markov_up)
        return x[:, : self.rank] + linear(features, self.markov_down)
