"""Tries an attention kernel on this GPU, at start-up, before any answer depends on it."""

import torch

from kvbaton_engine.backends.base import Span
from kvbaton_engine.backends.cuda.attention import MakeAttention
from kvbaton_engine.backends.cuda.batch import Batch, Room

_TOKENS = 270  # past two of any kernel's stretches
# Passes, as the (start, end) of each span: decoding alone and in company, verifying, and prefilling in odd chunks.
_PASSES = (
    ((269, 270),),
    ((0, 1), (63, 64), (64, 65), (128, 129), (200, 201)),
    ((61, 66), (254, 259)),
    ((37, 170), (268, 269)),
)
_TOLERANCE = 0.05  # against fp32, for values of about 1


def fault(make: MakeAttention, kv: torch.Tensor, heads: int) -> str | None:
    """What is wrong with the kernel, for a cache like `kv`, which is not touched. None if it is right and exact."""
    _, _, _, kv_heads, tokens_per_block, head_dim = kv.shape
    random = torch.Generator().manual_seed(0)
    queries = torch.randn(_TOKENS, heads, head_dim, generator=random).bfloat16()
    stored = torch.randn(2, kv_heads, _TOKENS, head_dim, generator=random).to(kv.dtype).float()
    scales = (1.0, 1.0) if kv.dtype == torch.bfloat16 else (0.75, 1.5)

    def attend(spans: tuple[tuple[int, int], ...], page: int, heads: int, kv_heads: int) -> torch.Tensor:
        blocks = -(-_TOKENS // page)
        padded = torch.nn.functional.pad(stored[:, :kv_heads], (0, 0, 0, blocks * page - _TOKENS), value=torch.nan)
        paged = torch.stack(padded.chunk(blocks, 2)[::-1])  # reversed, so that the table is not the identity
        cache = paged[:, None].contiguous().to(kv.dtype).to(kv.device)
        batch = Batch(cache, Room(_TOKENS, max(map(len, _PASSES)), _TOKENS))
        attention = make(batch, cache, heads)
        batch.load([Span([0] * (end - start), start, [range(blocks)[::-1]], 0) for start, end in spans], vocab_size=1)
        attention.plan()
        return attention.run(_rows(queries[:, :heads], spans).to(kv.device), 0, scales).cpu()

    whole = attend(((0, _TOKENS),), tokens_per_block, heads, kv_heads)
    expected = torch.nn.functional.scaled_dot_product_attention(
        queries.float().transpose(0, 1), stored[0] * scales[0], stored[1] * scales[1], is_causal=True, enable_gqa=True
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
