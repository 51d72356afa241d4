"""A drafter's head on the GPU."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from kvbaton_engine.backends.base import HeadFunction
from kvbaton_engine.backends.cuda.device import current, upload
from kvbaton_engine.backends.cuda.logits import CudaLogits
from kvbaton_engine.backends.cuda.model import CudaModel
from kvbaton_engine.models.head_files import ABSENT, HeadFiles


class CudaHead:
    def __init__(
        self, head: HeadFiles, programs: Mapping[HeadFunction, CudaModel], digest: str, device: torch.device
    ) -> None:
        self.programs, self.digest = programs, digest
        self._vocab_size, self._device = head.architecture.vocab_size, device
        whole = np.array_equal(head.token_ids, np.arange(self._vocab_size))
        self._token_ids = None if whole else torch.from_numpy(head.token_ids).to(device)

    def spread(self, logits: CudaLogits, rows: Sequence[int], bias: CudaLogits | None = None) -> CudaLogits:
        with current(self._device):
            picked = logits.tensor.index_select(0, upload(np.array(rows, np.int64), self._device))
            if bias:
                picked += bias.tensor
            if self._token_ids is None:
                return CudaLogits(picked)
            spread = picked.new_full((len(rows), self._vocab_size), ABSENT)
            return CudaLogits(spread.index_copy_(1, self._token_ids, picked))

    def join(self, parts: Sequence[torch.Tensor]) -> torch.Tensor:
        return torch.cat(list(parts))
