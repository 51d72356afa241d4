"""FlashInfer's paged attention, in its `batch_invariant` mode.

That mode runs only on sm_100, sm_103 and sm_107. A graph cannot replay it for another batch, so a model that uses it
has no graphs. It counts positions from the first page that it is given, so it cannot serve a window whose earlier
blocks have been freed.
"""

from importlib.metadata import PackageNotFoundError, version

import numpy as np
import torch

from kvbaton.model.architecture import LatentGroup
from kvbaton.setup_error import SetupError
from kvbaton_engine.backends.cuda.attention import AttentionSpec, block_tables
from kvbaton_engine.backends.cuda.batch import Batch
from kvbaton_engine.backends.cuda.device import staged
from kvbaton_engine.backends.cuda.kernels.attention import Layer

HEAD_DIMS = (64, 128, 256)
_WORKSPACE_BYTES = 128 << 20  # for split KV. With too little it splits less, and gives the same bits.


def flashinfer_release() -> str:
    """The versions of FlashInfer and of its kernels' compiler, for the fingerprint."""
    try:
        return f"flashinfer {version('flashinfer-python')} (cutlass-dsl {version('nvidia-cutlass-dsl')})"
    except PackageNotFoundError as error:
        raise SetupError(f"KVBATON_ATTENTION is flashinfer, but {error.name} is not installed") from None


class FlashInferAttention:
    def __init__(self, batch: Batch, spec: AttentionSpec) -> None:
        import flashinfer  # takes seconds, and may not be installed

        self._batch, self._spec, self._tables = batch, spec, block_tables(batch, spec)
        workspace = torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=batch.device)
        self._wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, kv_layout="HND", batch_invariant=True)

    @staticmethod
    def serves(batch: Batch, spec: AttentionSpec) -> bool:
        """Whether FlashInfer can run these layers. The answer is the same on all workers with one fingerprint."""
        tables = block_tables(batch, spec)
        unusual = spec.sinks or spec.shared or not spec.causal or tables.window or isinstance(tables.group, LatentGroup)
        return not unusual and tables.kv.dtype == torch.bfloat16 and tables.kv.shape[5] in HEAD_DIMS

    def plan(self) -> None:
        batch, tables = self._batch, self._tables
        _, _, _, kv_heads, page, head_dim = tables.kv.shape
        last_pages = np.array([(span.start + len(span.tokens) - 1) % page + 1 for span in batch.spans], np.int32)
        # The planner reads these four on the host, and would wait for the GPU if they were there.
        self._wrapper.plan(
            qo_indptr=staged(batch.row_starts, batch.device),
            paged_kv_indptr=staged(tables.starts, batch.device),
            paged_kv_indices=staged(tables.host_entries, batch.device),
            paged_kv_last_page_len=staged(last_pages, batch.device),
            num_qo_heads=self._spec.heads,
            num_kv_heads=kv_heads,
            head_dim_qk=head_dim,
            page_size=page,
            causal=True,
            sm_scale=self._spec.scale,
            q_data_type=torch.bfloat16,
            kv_data_type=torch.bfloat16,
        )

    def run(self, queries: torch.Tensor, layer: Layer) -> torch.Tensor:
        out: torch.Tensor = self._wrapper.run(queries, layer.cache.unbind(1))
        return out
