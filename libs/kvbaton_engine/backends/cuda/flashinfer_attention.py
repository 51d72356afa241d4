"""FlashInfer's paged attention, held to one order of summation.

Three things would let the batch choose the order, and each is pinned:

- The kernel. Prefill, decode and verification all use FA2's prefill kernel; FA3 ignores the next setting.
- Splitting a sequence's KV among thread blocks, which is turned off.
- The query tile. FA2 picks it by the batch's mean query length, and its smallest deals the KV out to four warps.
  In graph mode it picks by the declared capacity instead, so eager passes use that mode too.

It cannot serve a sliding window exactly: there its softmax blocks start where the query tile's window does, and not at
absolute positions.
"""

import numpy as np
import torch

from kvbaton_engine.backends.cuda.batch import Batch, BlockTables
from kvbaton_engine.backends.cuda.device import staged

_LARGEST_TILE_FROM = 65  # FA2 takes its largest tile if one sequence could have this many rows
_WORKSPACE_BYTES = 1 << 20  # it holds only the partial results of split KV


class FlashInferAttention:
    def __init__(self, batch: Batch, group: BlockTables, heads: int, scale: float) -> None:
        import flashinfer  # takes seconds, and may not be installed

        self._batch, self._group, self._heads, self._scale = batch, group, heads, scale
        slots = batch.limits.spans

        def buffer(length: int) -> torch.Tensor:
            return torch.zeros(length, dtype=torch.int32, device=batch.device)

        self._wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(
            torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=batch.device),
            kv_layout="HND",
            use_cuda_graph=True,
            qo_indptr_buf=buffer(slots + 1),
            paged_kv_indptr_buf=buffer(slots + 1),
            paged_kv_indices_buf=buffer(len(group.entries)),
            paged_kv_last_page_len_buf=buffer(slots),
            backend="fa2",
            max_total_num_rows=max(batch.limits.tokens, slots - 1 + _LARGEST_TILE_FROM),
        )

    def plan(self) -> None:
        batch, group = self._batch, self._group
        _, _, _, kv_heads, page, head_dim = group.kv.shape
        # The number of sequences is fixed. Spare ones have no rows and no pages, so they are given no work.
        spare = batch.limits.spans - len(batch.spans)
        last_pages = [(span.start + len(span.tokens) - 1) % page + 1 for span in batch.spans] + [page] * spare
        row_starts, table_starts = (np.pad(s, (0, spare), "edge") for s in (batch.row_starts, group.starts))
        # The planner reads these three on the host, and would wait for the GPU if they were there.
        self._wrapper.plan(
            qo_indptr=staged(row_starts, batch.device),
            paged_kv_indptr=staged(table_starts, batch.device),
            paged_kv_last_page_len=staged(np.array(last_pages, np.int32), batch.device),
            paged_kv_indices=group.entries[: table_starts[-1]],
            num_qo_heads=self._heads,
            num_kv_heads=kv_heads,
            head_dim_qk=head_dim,
            page_size=page,
            causal=True,
            sm_scale=self._scale,
            q_data_type=torch.bfloat16,
            kv_data_type=group.kv.dtype,
            disable_split_kv=True,
        )

    def run(self, queries: torch.Tensor, layer: int, kv_scales: tuple[float, float]) -> torch.Tensor:
        keys, values = self._group.kv[:, layer].unbind(1)
        out: torch.Tensor = self._wrapper.run(queries, (keys, values), k_scale=kv_scales[0], v_scale=kv_scales[1])
        return out
