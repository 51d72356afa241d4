"""Stands in for FlashInfer's batch-invariant paged prefill: its contract in plain torch, with each call noted."""

import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import torch

from kvbaton_engine.backends.cuda import flashinfer_attention


def install_stand_in(monkeypatch, spoil=lambda out, rows: out):
    """Gives the list of its calls. `spoil` is given each sequence's result and its number of rows."""
    calls = []

    class Wrapper:
        def __init__(self, *arguments, **keywords):
            calls.append(("__init__", arguments, keywords))
            assert keywords == {"kv_layout": "HND", "batch_invariant": True}

        def plan(self, **keywords):
            calls.append(("plan", (), keywords))
            self.planned = plan = SimpleNamespace(**keywords)
            for name in ("qo_indptr", "paged_kv_indptr", "paged_kv_last_page_len", "paged_kv_indices"):
                assert (keywords[name].dtype, keywords[name].device.type) == (torch.int32, "cpu")
            assert ((plan.paged_kv_last_page_len >= 1) & (plan.paged_kv_last_page_len <= plan.page_size)).all()
            assert plan.page_size in (1, 2, 4, 8, 16, 32, 64, 128)
            assert plan.causal

        def run(self, queries, cache):
            calls.append(("run", (queries, cache), {}))
            plan, out = self.planned, torch.empty_like(queries)
            assert queries.shape == (plan.qo_indptr[-1], plan.num_qo_heads, plan.head_dim_qk)
            for part in cache:
                assert queries.dtype == part.dtype == torch.bfloat16
                assert part.shape[1:] == (plan.num_kv_heads, plan.page_size, plan.head_dim_qk)
            for index, last in enumerate(plan.paged_kv_last_page_len.tolist()):
                rows = slice(*plan.qo_indptr[index : index + 2].tolist())
                pages = plan.paged_kv_indices[slice(*plan.paged_kv_indptr[index : index + 2].tolist())]
                count, length = rows.stop - rows.start, (len(pages) - 1) * plan.page_size + last
                keys, values = (part.double()[pages].transpose(0, 1).flatten(1, 2)[:, :length] for part in cache)
                result = torch.nn.functional.scaled_dot_product_attention(
                    queries[rows].double().transpose(0, 1),
                    keys,
                    values,
                    torch.ones(count, length, dtype=torch.bool, device=out.device).tril(length - count),
                    scale=plan.sm_scale,
                    enable_gqa=True,
                )
                out[rows] = spoil(result.transpose(0, 1), count)
            return out

    module = SimpleNamespace(BatchPrefillWithPagedKVCacheWrapper=Wrapper, __spec__=ModuleSpec("flashinfer", None))
    monkeypatch.setitem(sys.modules, "flashinfer", module)
    monkeypatch.setattr(flashinfer_attention, "version", lambda package: "stand-in")
    return calls
