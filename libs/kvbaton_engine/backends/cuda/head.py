"""An EAGLE-3 head on the GPU."""

from collections.abc import Sequence

import numpy as np
import torch

from kvbaton_engine.backends.base import Span, States
from kvbaton_engine.backends.cuda.logits import CudaLogits
from kvbaton_engine.backends.cuda.model import CudaModel
from kvbaton_engine.models.head import Head
from kvbaton_engine.models.head_files import ABSENT


class CudaHead:
    def __init__(self, head: Head, fuse: CudaModel, layer: CudaModel, device: torch.device) -> None:
        self._head, self._fuse, self._layer = head, fuse, layer
        self._token_ids = torch.from_numpy(head.token_ids).to(device)
        self.digest = layer.digest

    def fuse(self, spans: Sequence[Span], hidden: States) -> States:
        parts = np.split(hidden, len(self._head.captured), axis=1)
        self._fuse.launch(spans, **{f"hidden.{n}": part for n, part in zip(self._head.captured, parts, strict=True)})
        return self._fuse.result("state")

    def forward(self, spans: Sequence[Span], states: States) -> tuple[CudaLogits, States]:
        logits = self._layer.forward(spans, state=states).tensor
        spread = logits.new_full((len(logits), self._head.architecture.vocab_size), ABSENT)
        return CudaLogits(spread.index_copy_(1, self._token_ids, logits)), self._layer.result("state")[: len(logits)]
