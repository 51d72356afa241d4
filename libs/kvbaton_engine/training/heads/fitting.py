"""Starting weights that are computed from the corpus, for every type of head."""

import torch
from torch import Tensor

from kvbaton_engine.training.heads.base import TorchHead


def fit_scales(head: TorchHead, states: Tensor, tokens: Tensor, counts: Tensor) -> None:
    head.state_scales.copy_(states.square().mean(0).sqrt().clamp(min=1e-6))
    head.final_scales.copy_(head.normed(states[:, -1]).square().mean(0).sqrt().clamp(min=1e-6))
    embedded, weights = head.normed(head.target.embedding[tokens].float()), (counts + 1).sqrt()
    variances, axes = torch.linalg.eigh(embedded.T * (weights / weights.sum()) @ embedded)
    head.whitening.copy_((axes * (variances + 0.01 * variances.mean()).rsqrt()).flip(1))


def vote(head: TorchHead, tokens: Tensor, values: int) -> Tensor:
    """[hidden, value]: from a token's leading components to the state that best raises its logit by about 1."""
    hidden = len(head.whitening)
    readout = head.target.lm_head[tokens].float() * head.output_scales  # [token, hidden]
    components = head.embed(tokens) @ torch.eye(hidden, values, device=tokens.device)
    return regress(readout / rms(readout), components) / rms(readout) / min(values, hidden)


def regress(inputs: Tensor, targets: Tensor, ridge: float = 0.02) -> Tensor:
    """The ridge regression of `targets` on `inputs`, which should have about unit variance."""
    moments = inputs.T @ inputs / len(inputs) + ridge * torch.eye(inputs.shape[1], device=inputs.device)
    solution: Tensor = torch.linalg.solve(moments, inputs.T @ targets / len(inputs))
    return solution


def rms(x: Tensor) -> Tensor:
    return x.square().mean().sqrt()
