"""Tries an attention kernel on a sequence of several segments, with one layer's shape."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from kvbaton.model.architecture import CacheGroup, LatentGroup
from kvbaton_engine.backends.base import Span
from kvbaton_engine.backends.cuda.attention import Attention, AttentionSpec
from kvbaton_engine.backends.cuda.batch import Batch
from kvbaton_engine.backends.cuda.checks.reference import TOLERANCE, relative_error
from kvbaton_engine.backends.cuda.checks.rig import same_bits
from kvbaton_engine.backends.cuda.kernels.attention import SEGMENT, Layer
from kvbaton_engine.backends.cuda.tables import BatchLimits

MakeAttention = Callable[[Batch, AttentionSpec], Attention]
Spans = tuple[tuple[int, int], ...]  # the start and the end of each, ascending

_TOKENS = 2 * SEGMENT + 76  # three segments, so that the order of the fold matters
_LONGEST_WINDOW = SEGMENT + 88
# Decoding alone and in company, verifying across the segments' boundaries, and prefilling in odd chunks.
_PASSES: tuple[Spans, ...] = (
    ((_TOKENS - 1, _TOKENS),),
    ((0, 1), (63, 64), (SEGMENT - 1, SEGMENT), (SEGMENT, SEGMENT + 1), (2 * SEGMENT + 6, 2 * SEGMENT + 7)),
    ((SEGMENT - 3, SEGMENT + 2), (2 * SEGMENT - 2, 2 * SEGMENT + 3)),
    ((SEGMENT - 75, SEGMENT + 60), (_TOKENS - 2, _TOKENS - 1)),
    ((2 * SEGMENT - 20, _TOKENS),),
)
# A sum in another order moves only about one bf16 result in 30,000, which so few decoded tokens could well miss.
_EVERY_DECODE: tuple[Spans, ...] = tuple(
    tuple((at, at + 1) for at in range(first, min(first + 8, _TOKENS))) for first in range(0, _TOKENS, 8)
)


class AttentionTrial:
    def __init__(self, group: CacheGroup, kv: Tensor, spec: AttentionSpec) -> None:
        """Of `kv`, only the shape and the type matter."""
        _, _, vectors, self._kv_heads, self._page, head_dim = kv.shape
        self._group = replace(group, window=group.window and min(group.window, _LONGEST_WINDOW))
        self._spec = replace(spec, group=0, scale=2.5 * head_dim**-0.5)  # sharp enough for a single key to show
        self._kv_scales = (1.0, 1.0) if kv.dtype == torch.bfloat16 else (0.75, 1.5)
        self.decodes_every_token = kv.is_cuda  # which would take Triton's interpreter minutes
        self._dtype, random = kv.dtype, torch.Generator().manual_seed(0)

        def noise(*shape: int, dtype: torch.dtype) -> Tensor:
            return torch.randn(shape, generator=random).to(kv.device).to(dtype)

        self._queries = noise(_TOKENS, spec.heads, head_dim, dtype=torch.bfloat16)
        self._stored = noise(vectors, self._kv_heads, _TOKENS, head_dim, dtype=kv.dtype).float()
        self._sinks = 8 + noise(spec.heads, dtype=torch.float32) if spec.sinks else None

    def __str__(self) -> str:
        kind = "latent" if isinstance(self._group, LatentGroup) else "sliding" if self._group.window else "full"
        return f"{kind} attention with {self._spec.heads} heads of {self._queries.shape[2]}"

    def fault(self, make: MakeAttention, like: MakeAttention) -> str:
        """Describes what is wrong with the kernel.

        Empty if it is accurate, and every pass has the bits of `like`'s prefill.
        """
        try:
            return self._fault(make, like)
        except torch.OutOfMemoryError:  # that says nothing of the kernel, and must not be kept as its result
            raise
        except Exception as error:  # its kernels are compiled here, and may not suit this GPU
            return f"it failed to run ({type(error).__name__}: {error})"

    def _fault(self, make: MakeAttention, like: MakeAttention) -> str:
        whole, sample = self._run(like, ((0, _TOKENS),)), tuple(span for spans in _PASSES for span in spans)
        if not (error := relative_error(_rows(whole, sample), self._expected(sample))) < TOLERANCE:
            return f"its results are off by {error:.1%}"
        for spans in (_PASSES + _EVERY_DECODE) if self.decodes_every_token else _PASSES:
            if not same_bits(self._run(make, spans), _rows(whole, spans)):
                return f"tokens {spans} have other bits than in one prefill"
        # Another worker may have another block size, and other ranks fewer heads.
        if not same_bits(self._run(make, _PASSES[-2], elsewhere=True), _rows(whole[:, :1], _PASSES[-2])):
            return "its bits depend on the block size or on the number of heads"
        return ""

    def _run(self, make: MakeAttention, spans: Spans, elsewhere: bool = False) -> Tensor:
        heads, kv_heads, page = self._spec.heads, self._kv_heads, self._page
        if elsewhere:
            heads, kv_heads, page = 1, 1, 16 if page == 8 else 8
        blocks = -(-_TOKENS // page)
        padded = torch.nn.functional.pad(
            self._stored[:, :kv_heads], (0, 0, 0, blocks * page - _TOKENS), value=torch.nan
        )
        if window := self._group.window:  # what lies before every span's window may hold anything
            padded[:, :, : max(0, spans[0][0] - window + 1)] = torch.nan
        # The blocks are reversed, so that the table is not the identity.
        cache = torch.stack(padded.chunk(blocks, 2)[::-1]).to(self._dtype)
        batch = Batch([(self._group, cache[:, None])], BatchLimits(_TOKENS, len(spans)))
        attention = make(batch, replace(self._spec, heads=heads))
        batch.load([Span([0] * (end - start), start, [range(blocks)[::-1]], 0) for start, end in spans], vocab_size=1)
        attention.plan()
        return attention.run(_rows(self._queries[:, :heads], spans), Layer(cache, self._kv_scales, self._sinks))

    def _expected(self, spans: Spans) -> Tensor:
        keys, values = self._stored[0] * self._kv_scales[0], self._stored[-1] * self._kv_scales[1]
        if isinstance(self._group, LatentGroup):
            values = values[..., -self._group.value_dim :]
        positions = torch.arange(_TOKENS, device=keys.device)
        behind = (_rows(positions, spans)[:, None] - positions)[:, None, None]
        queries = torch.unflatten(_rows(self._queries, spans).float(), 1, (self._kv_heads, -1))
        scores = torch.einsum("tkgd,kpd->tkgp", queries, keys) * self._spec.scale
        scores = scores.masked_fill((behind < 0) | (behind >= (self._group.window or _TOKENS)), -torch.inf)
        if self._sinks is not None:
            scores = torch.cat([scores, self._sinks.view(self._kv_heads, -1, 1).expand(len(scores), -1, -1, 1)], -1)
        return torch.einsum("tkgp,kpd->tkgd", scores.softmax(-1)[..., :_TOKENS], values)


def _rows(tensor: Tensor, spans: Spans) -> Tensor:
    return torch.cat([tensor[start:end] for start, end in spans])
