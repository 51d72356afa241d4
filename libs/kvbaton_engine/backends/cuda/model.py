"""A model function on the GPU: called anew for a large pass, and replayed from a graph for a small one."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvbaton_engine.backends.base import DeviceStates, Links, Pending, Span, States
from kvbaton_engine.backends.cuda.batch import Batch
from kvbaton_engine.backends.cuda.device import current, fill, wait
from kvbaton_engine.backends.cuda.graphs import Action, Capture, GraphSizes
from kvbaton_engine.backends.cuda.logits import CudaLogits
from kvbaton_engine.backends.cuda.moe import ExpertLoad
from kvbaton_engine.backends.cuda.ops import CudaOps, ModelFunction
from kvbaton_engine.backends.cuda.pending import read_pending, token_ids


class CudaModel:
    def __init__(self, function: ModelFunction, ops: CudaOps, batch: Batch, digest: str, links: Links | None) -> None:
        self.digest = digest
        self._function, self._ops, self._batch = function, ops, batch
        self._device = batch.device
        self._sizes = GraphSizes()
        self._graphs: dict[int, Action] = {}
        self._replayed: dict[str, Tensor] = {}  # where every graph leaves its results
        # This loads the weights and compiles the kernels. The other ranks take no part in it.
        batch.rehearse(1)
        ops.plan()
        self._results = ops.run(function)
        self._expert_load = ExpertLoad(list(ops.moe_layers.values()))
        self._tokens = self._logit_rows = 0
        self.writes_kv = ops.writes_kv
        ops.links = links

    def capture(self, sizes: GraphSizes, capture: Capture) -> None:
        """Captures a CUDA graph for each size. All ranks must call this together."""

        def run() -> None:
            for name, result in self._ops.run(self._function).items():
                self._replayed[name][: len(result)] = result

        most = max(sizes.rows, default=0)
        self._replayed = {name: result.new_zeros(most, result.shape[1]) for name, result in self._results.items()}
        for rows in reversed(sizes.rows):  # largest first, so that smaller graphs reuse its scratch memory
            self._batch.rehearse(rows)
            self._ops.plan()
            run()  # whatever a library sets up at its first use cannot be captured
            self._graphs[rows] = capture(run)
        self._sizes = sizes

    def forward(self, spans: Sequence[Span], **inputs: DeviceStates) -> CudaLogits:
        self.launch(spans, **inputs)
        return CudaLogits(self._results["logits"][: self._logit_rows])

    def run(self, spans: Sequence[Span], **inputs: DeviceStates) -> None:
        """Runs one pass, and returns once its KV is written."""
        self.launch(spans, **inputs)
        wait(self._device)

    def launch(self, spans: Sequence[Span], **inputs: DeviceStates) -> None:
        """Queues one pass. Each of the model's inputs is given as [token, width]."""
        tokens = sum(len(span.tokens) for span in spans)
        shapes = {name: (tokens, buffer.shape[1]) for name, buffer in self._ops.inputs.items()}
        if {name: rows.shape for name, rows in inputs.items()} != shapes:
            raise ValueError(f"the model takes the inputs {shapes}")
        size = self._sizes.for_pass(tokens)
        with current(self._device):
            self._batch.load(spans, self._ops.vocab_size, size)
            # The last pass's results give up their memory first.
            self._results = {name: torch.empty_like(result[:0]) for name, result in self._results.items()}
            if tokens:
                self._ops.plan()
                self._load_pending_tokens(spans)
                for name, rows in inputs.items():
                    fill(self._ops.inputs[name], rows)
                if size:
                    self._graphs[size]()
                self._results = self._replayed if size else self._ops.run(self._function)
                self._expert_load.queue_copy()
        self._tokens, self._logit_rows = tokens, sum(span.logit_rows for span in spans)

    def expert_load(self) -> NDArray[np.int64]:
        return self._expert_load.read()

    def states(self, *names: str) -> Tensor:
        """A copy of some of the last pass's results, side by side. Those of the logit rows may be padded past them."""
        return torch.cat([self._results[name][: self._tokens] for name in names], 1).float()

    def result(self, name: str) -> States:
        return self.states(name).cpu().numpy()

    def read(self, results: Sequence[Pending]) -> list[Any]:
        return read_pending(results)

    def _load_pending_tokens(self, spans: Sequence[Span]) -> None:
        """Fills in the tokens that are still on the GPU.

        An invalid id is clamped, since it would kill the CUDA context.
        """
        tokens = [token for span in spans for token in span.tokens]
        if not any(isinstance(token, Pending) for token in tokens):
            return
        ids = token_ids(tokens, self._device).clamp(0, self._ops.vocab_size - 1)
        if links := self._ops.links:  # only rank 0 drafts
            links.gather(ids[:, None], by_rank := ids.new_empty(len(ids), links.shard.tensor_size))
            ids = by_rank[:, 0]
        fill(self._batch.tokens, ids)
