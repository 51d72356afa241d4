"""The `moe` op on one rank.

Every rank routes every token, and multiplies those that picked its own experts. The ranks then swap the results of
single picks, never partial sums, so one rank adds up a token's experts in the same order under any split.
"""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvbaton.model.sharding import Columns, Shard
from kvbaton_engine.backends.cuda.kernels.matmul import matmul
from kvbaton_engine.backends.cuda.kernels.matrix import Matrix
from kvbaton_engine.backends.cuda.kernels.moe import combine, grouped_matmul
from kvbaton_engine.backends.cuda.kernels.routing import Router, Routing, route
from kvbaton_engine.backends.cuda.launcher import Launcher
from kvbaton_engine.backends.cuda.weights import Weights
from kvbaton_engine.models.ops import Experts

Gather = Callable[[Tensor, int], Tensor]  # as in `Ops`

_GATHERED_PICKS = 2048  # at a time, since a gather brings a row from every group of ranks and only one is kept


class MoeLayer:
    def __init__(
        self, experts: Experts, hidden_size: int, weights: Weights, shard: Shard, gather: Gather, launcher: Launcher
    ) -> None:
        self._experts, self._weights, self._shard = experts, weights, shard
        self._gather, self._launcher = gather, launcher
        self._held = held = shard.experts(experts.count)
        name, inner, outer = experts.name, shard.expert_columns(experts.width), shard.expert_columns(hidden_size)
        gate_up = (("gate_proj", inner), ("up_proj", inner))
        self._gate_up = weights.experts(name, held, gate_up, hidden_size, experts.bias, experts.activation)
        self._down = weights.experts(name, held, (("down_proj", outer),), experts.width, experts.bias, None)
        scales = weights.vector(experts.scales) if experts.scales else None
        self._router = Router(experts.top_k, experts.renormalise, scales)
        if rule := experts.routing:
            bias = weights.vector(rule.bias)
            self._router = self._router._replace(bias=bias, groups=rule.groups, top_groups=rule.top_groups)

        firsts = range(0, shard.tensor_size, shard.expert_tensor_size)  # a rank of each group
        runs = [Shard(shard.tensor_size, 1, rank, shard.expert_size).experts(experts.count) for rank in firsts]
        owners = [group for group, run in enumerate(runs) for _ in run]
        self._owners = torch.tensor(owners, device=self._down.weight.device)  # each expert's group of ranks
        self.load = torch.zeros_like(self._owners)  # tokens routed to each expert so far

    def __call__(self, x: Tensor, logits: Tensor | None, real: Tensor) -> Tensor:
        """From bf16 [token, hidden] to fp32 [token, this rank's columns]. `real` is 0 for each row of padding."""
        experts, shard, launcher = self._experts, self._shard, self._launcher
        if logits is None:
            router = self._weights.matrix(((f"{experts.name}.router", Columns.of(experts.count)),), x.shape[1])
            logits = launcher.multiply(matmul, len(x), x, router, None)
        routing = launcher.run(route, logits.float(), self._router, real, self.load)
        gated = self._multiply(x, self._gate_up, routing)  # [pick, own columns of the width]
        if shard.expert_tensor_size > 1:
            gated = self._from_owners(gated, routing, Columns.of(experts.width))
        results = self._multiply(gated, self._down, routing)  # [pick, own columns of hidden]
        if shard.expert_size > 1:
            results = self._from_owners(results, routing, shard.columns(x.shape[1]))
        return launcher.run(combine, results, routing.weights)

    def _multiply(self, x: Tensor, stack: Matrix, routing: Routing) -> Tensor:
        each = -(-routing.experts.numel() // self._experts.count)  # picks of an expert, on average
        return self._launcher.multiply(grouped_matmul, each, x, stack, routing, self._held.start)

    def _from_owners(self, part: Tensor, routing: Routing, wanted: Columns) -> Tensor:
        """Each pick's `wanted` columns, from the ranks that hold its expert. `part` is this rank's own columns."""
        shard, out = self._shard, part.new_empty(len(part), wanted.width)
        each = -(-wanted.total // shard.expert_tensor_size)
        owners = self._owners[routing.experts.flatten()]
        for start in range(0, len(part), _GATHERED_PICKS):
            picks = slice(start, start + _GATHERED_PICKS)
            padded = torch.nn.functional.pad(part[picks], (0, each - part.shape[1]))
            gathered = self._gather(padded, each * shard.tensor_size).view(len(padded), shard.expert_size, -1)
            choices = gathered[:, :, wanted.start : wanted.stop]  # [pick, group, column]
            out[picks] = choices.take_along_dim(owners[picks, None, None], 1)[:, 0]
        return out


class ExpertLoad:
    """The layers' counts, copied to the host behind each pass, so that any thread can read them without waiting."""

    def __init__(self, layers: list[MoeLayer]) -> None:
        self._counts = [layer.load for layer in layers]
        shape = (len(layers), len(layers[0].load) if layers else 0)
        self._host = torch.zeros(shape, dtype=torch.int64, pin_memory=any(counts.is_cuda for counts in self._counts))

    def queue_copy(self) -> None:
        if self._counts:
            self._host.copy_(torch.stack(self._counts), non_blocking=True)

    def read(self) -> NDArray[np.int64]:
        return self._host.numpy().copy()
