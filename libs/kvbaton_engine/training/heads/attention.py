"""Attention and the rotary embedding, for heads in training."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

_SLOW_DECADES = 3  # a slow pair turns by at most 10^-3 radians for each position


@dataclass(frozen=True)
class Rope:
    """A rotary embedding whose `theta` is so large that most dimensions barely turn, and so match at any distance."""

    head_dim: int
    theta: float

    def frequencies(self, device: torch.device) -> Tensor:
        frequencies: Tensor = self.theta ** -(torch.arange(0, self.head_dim, 2, device=device) / self.head_dim)
        return frequencies

    def fast_dimensions(self, device: torch.device) -> Tensor:
        """A mask of the dimensions that turn fast enough to tell positions apart."""
        pairs = self.head_dim // 2
        return torch.arange(self.head_dim, device=device) % pairs < _SLOW_DECADES * pairs / math.log10(self.theta)

    def rotated(self, x: Tensor, positions: Tensor) -> Tensor:
        """[token, heads * head_dim] to [token, heads, head_dim]."""
        angles = positions[:, None, None] * self.frequencies(x.device)
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        first, second = x.view(len(x), -1, self.head_dim).chunk(2, dim=-1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def attend(queries: Tensor, keys: list[Tensor], values: list[Tensor]) -> Tensor:
    """Attention for one sample's rows. All tensors are [token, heads, head_dim].

    The first keys and values are the sample's, which a row sees up to its own position. Each later set has one for
    each row, which that row alone sees.
    """
    rows, length = len(queries), len(keys[0])
    earlier = queries.new_ones(rows, length, dtype=torch.bool).tril(length - 1 - rows)
    mask = torch.cat([earlier, *[torch.eye(rows, dtype=torch.bool, device=queries.device)] * (len(keys) - 1)], dim=1)
    q, k, v = (tensor.transpose(0, 1)[None] for tensor in (queries, torch.cat(keys), torch.cat(values)))
    return scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)[0].transpose(0, 1).flatten(1)
