"""Tries an attention kernel on this GPU, at start-up, before any answer depends on it."""

import torch

from kvbaton.model.architecture import CacheGroup
from kvbaton_engine.backends.base import Span
from kvbaton_engine.backends.cuda.attention import MakeAttention
from kvbaton_engine.backends.cuda.batch import Batch, BatchLimits

_TOKENS = 270  # more than two of any kernel's softmax blocks
_WINDOW = 100  # in place of a model's own, which is usually longer than that
# Passes, as the (start, end) of each span: decoding alone and in company, verifying, and prefilling in odd chunks.
_PASSES = (
    ((269, 270),),
    ((0, 1), (63, 64), (64, 65), (128, 129), (200, 201)),
    ((61, 66), (254, 259)),
    ((37, 170), (268, 269)),
)
_TOLERANCE = 0.05  # against fp32, for values of about 1


def fault(make: MakeAttention, kv: torch.Tensor, heads: int, windowed: bool = False) -> str | None:
    """What is wrong with the kernel, for a cache like `kv`, which is not touched. None if it is right and exact."""
    _, _, _, kv_heads, tokens_per_block, head_dim = kv.shape
    random = torch.Generator().manual_seed(0)
    queries = torch.randn(_TOKENS, heads, head_dim, generator=random).bfloat16()
    stored = torch.randn(2, kv_heads, _TOKENS, head_dim, generator=random).to(kv.dtype).float()
    kv_scales = (1.0, 1.0) if kv.dtype == torch.bfloat16 else (0.75, 1.5)
    scale = 0.8 * head_dim**-0.5  # not the usual one, which a kernel might assume
    group = CacheGroup((0,), _WINDOW if windowed else None)

    def attend(spans: tuple[tuple[int, int], ...], page: int, heads: int, kv_heads: int) -> torch.Tensor:
        blocks = -(-_TOKENS // page)
        padded = torch.nn.functional.pad(stored[:, :kv_heads], (0, 0, 0, blocks * page - _TOKENS), value=torch.nan)
        if windowed:  # what lies before every span's window may hold anything
            padded[:, :, : max(0, spans[0][0] - _WINDOW + 1)] = torch.nan
        paged = torch.stack(padded.chunk(blocks, 2)[::-1])  # reversed, so that the table is not the identity
        cache = paged[:, None].contiguous().to(kv.dtype).to(kv.device)
        batch = Batch([(group, cache)], BatchLimits(_TOKENS, max(map(len, _PASSES))))
        attention = make(batch, batch.groups[0], heads, scale)
        batch.load([Span([0] * (end - start), start, [range(blocks)[::-1]], 0) for start, end in spans], vocab_size=1)
        attention.plan()
        return attention.run(_rows(queries[:, :heads], spans).to(kv.device), 0, kv_scales).cpu()

    whole = attend(((0, _TOKENS),), tokens_per_block, heads, kv_heads)
    visible = torch.ones(_TOKENS, _TOKENS, dtype=torch.bool).tril().triu(1 - (group.window or _TOKENS))
    keys, values = stored[0] * kv_scales[0], stored[1] * kv_scales[1]
    expected = torch.nn.functional.scaled_dot_product_attention(
        queries.float().transpose(0, 1), keys, values, visible, scale=scale, enable_gqa=True
    )
    if not (error := float((whole.float() - expected.transpose(0, 1)).abs().max())) < _TOLERANCE:
        return f"its results are off by {error:.2g}"
    for spans in _PASSES:
        if not torch.equal(attend(spans, tokens_per_block, heads, kv_heads), _rows(whole, spans)):
            return f"tokens {spans} have other bits than in one prefill"
    # Another worker may have another block size, and other ranks fewer heads.
    if not torch.equal(attend(_PASSES[-1], 7, 1, 1), _rows(whole[:, :1], _PASSES[-1])):
        return "its bits depend on the block size or on the number of heads"
    return None


def _rows(tensor: torch.Tensor, spans: tuple[tuple[int, int], ...]) -> torch.Tensor:
    return torch.cat([tensor[start:end] for start, end in spans])
