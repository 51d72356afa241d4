"""FlashInfer's paged attention, held to one order of summation.

Three things would let the batch choose the order, and each is pinned:

- The kernel. Prefill, decode and verification all use FA2's prefill kernel; FA3 ignores the next setting.
- Splitting a sequence's KV among thread blocks, which is turned off.
- The query tile. FA2 picks it by the batch's mean query length, and its smallest deals the KV out to four warps.
  In graph mode it picks by the declared capacity instead, so eager passes use that mode too.
"""

import numpy as np
import torch

from kvbaton_engine.backends.cuda.batch import Batch
from kvbaton_engine.backends.cuda.device import staged

_LARGEST_TILE_FROM = 65  # FA2 takes its largest tile if one sequence could have this many rows
_WORKSPACE_BYTES = 1 << 20  # it holds only the partial results of split KV


class FlashInferAttention:
    def __init__(self, batch: Batch, kv: torch.Tensor, heads: int) -> None:
        import flashinfer  # takes seconds, and may not be installed

        self._batch, self._kv, self._heads = batch, kv, heads
        slots = batch.room.spans

        def buffer(length: int) -> torch.Tensor:
            return torch.zeros(length, dtype=torch.int32, device=kv.device)

        self._wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(
            torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=kv.device),
            kv_layout="HND",
            use_cuda_graph=True,
            qo_indptr_buf=buffer(slots + 1),
            paged_kv_indptr_buf=buffer(slots + 1),
            paged_kv_indices_buf=buffer(len(batch.tables)),
            paged_kv_last_page_len_buf=buffer(slots),
            backend="fa2",
            max_total_num_rows=max(batch.room.tokens, slots - 1 + _LARGEST_TILE_FROM),
        )

    def plan(self) -> None:
        batch, (_, _, _, kv_heads, page, head_dim) = self._batch, self._kv.shape
        # The number of sequences is fixed. Spare ones have no rows and no pages, so they are given no work.
        spare = batch.room.spans - len(batch.spans)
        last_pages = [(span.start + len(span.tokens) - 1) % page + 1 for span in batch.spans] + [page] * spare
        row_starts, table_starts = (np.pad(s, (0, spare), "edge") for s in (batch.row_starts, batch.table_starts))
        # The planner reads these three on the host, and would wait for the GPU if they were there.
        self._wrapper.plan(
            qo_indptr=staged(row_starts, self._kv.device),
            paged_kv_indptr=staged(table_starts, self._kv.device),
            paged_kv_last_page_len=staged(np.array(last_pages, np.int32), self._kv.device),
            paged_kv_indices=batch.tables[: table_starts[-1]],
            num_qo_heads=self._heads,
            num_kv_heads=kv_heads,
            head_dim_qk=head_dim,
            page_size=page,
            causal=True,
            q_data_type=torch.bfloat16,
            kv_data_type=self._kv.dtype,
            disable_split_kv=True,
        )

    def run(self, queries: torch.Tensor, layer: int, scales: tuple[float, float]) -> torch.Tensor:
        keys, values = self._kv[:, layer].unbind(1)
        out: torch.Tensor = self._wrapper.run(queries, (keys, values), k_scale=scales[0], v_scale=scales[1])
        return out
