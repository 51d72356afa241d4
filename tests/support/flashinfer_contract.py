"""Stands in for FlashInfer's paged prefill wrapper: its documented contract, in plain torch, with each call noted."""

from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import torch


def stand_in(spoil=lambda out, rows: out):
    """A module. `spoil` is given each sequence's result and its number of rows."""
    calls = []

    class Wrapper:
        def __init__(self, *arguments, **keywords):
            calls.append(("__init__", arguments, keywords))
            self.made = SimpleNamespace(**keywords)
            assert (self.made.kv_layout, self.made.use_cuda_graph) == ("HND", True)

        def plan(self, **keywords):
            calls.append(("plan", (), keywords))
            self.planned = plan = SimpleNamespace(**keywords)
            for name in ("qo_indptr", "paged_kv_indptr", "paged_kv_last_page_len", "paged_kv_indices"):
                given, buffer = keywords[name], getattr(self.made, f"{name}_buf")
                assert given.dtype == buffer.dtype == torch.int32
                assert len(given) <= len(buffer) if name == "paged_kv_indices" else len(given) == len(buffer)
            assert plan.qo_indptr[-1] <= self.made.max_total_num_rows
            assert ((plan.paged_kv_last_page_len >= 1) & (plan.paged_kv_last_page_len <= plan.page_size)).all()

        def run(self, queries, cache, **scales):
            calls.append(("run", (queries, cache), scales))
            plan, out = self.planned, torch.full_like(queries, torch.nan)
            assert (queries.dtype, queries.shape[1:]) == (plan.q_data_type, (plan.num_qo_heads, plan.head_dim_qk))
            for part in cache:
                assert part.dtype == plan.kv_data_type
                assert part.shape[1:] == (plan.num_kv_heads, plan.page_size, plan.head_dim_qk)
            for index, last in enumerate(plan.paged_kv_last_page_len.tolist()):
                rows = slice(*plan.qo_indptr[index : index + 2].tolist())
                pages = plan.paged_kv_indices[slice(*plan.paged_kv_indptr[index : index + 2].tolist())]
                if count := rows.stop - rows.start:
                    length = (len(pages) - 1) * plan.page_size + last
                    keys, values = (part.double()[pages].transpose(0, 1).flatten(1, 2)[:, :length] for part in cache)
                    seen = torch.ones(count, length, dtype=torch.bool, device=out.device)
                    result = torch.nn.functional.scaled_dot_product_attention(
                        queries[rows].double().transpose(0, 1),
                        keys * scales["k_scale"],
                        values * scales["v_scale"],
                        seen.tril(length - count) if plan.causal else seen,
                        scale=plan.sm_scale,
                        enable_gqa=True,
                    )
                    out[rows] = spoil(result.transpose(0, 1), count)
            return out

    return SimpleNamespace(
        BatchPrefillWithPagedKVCacheWrapper=Wrapper,
        calls=calls,
        __version__="stand-in",
        __spec__=ModuleSpec("flashinfer", None),
    )
