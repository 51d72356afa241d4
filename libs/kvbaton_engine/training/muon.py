"""Muon (Jordan et al.), which steps each matrix along its momentum with the singular values evened out.

torch's own always multiplies in bf16, which takes four times as long as fp32 on a CPU that has no instructions for it.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

MOMENTUM, WEIGHT_DECAY = 0.9, 0.1
UPDATE_SIZE = 0.2  # the root mean square of a step at a rate of 1: about AdamW's, so that one rate suits both
NEWTON_SCHULZ_STEPS = 4
_QUINTIC = 3.4445, -4.775, 2.0315  # the coefficients of s, s^3 and s^5, for each singular value s


class Muon(torch.optim.Optimizer):
    def __init__(self, matrices: Iterable[Tensor], dtype: torch.dtype) -> None:
        super().__init__(matrices, {"lr": 0.0})
        self._dtype = dtype

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        for matrix in group["params"]:
            momentum = self.state[matrix].setdefault("momentum_buffer", torch.zeros_like(matrix))
            momentum.lerp_(matrix.grad, 1 - MOMENTUM)
            update = _orthogonalised(matrix.grad.lerp(momentum, MOMENTUM).to(self._dtype))  # Nesterov's
            matrix.mul_(1 - group["lr"] * WEIGHT_DECAY)
            matrix.sub_(update, alpha=group["lr"] * UPDATE_SIZE * max(matrix.shape) ** 0.5)


def _orthogonalised(x: Tensor) -> Tensor:
    if len(x) > x.shape[1]:  # the Gram matrix of the shorter side is the cheaper
        return _orthogonalised(x.T).T
    first, third, fifth = _QUINTIC
    x = x / x.norm().clamp(min=1e-7)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.T
        x = first * x + (third * gram + fifth * gram @ gram) @ x
    return x
