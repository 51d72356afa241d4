"""A model function, recorded once and then run in one native call for each pass.

With several ranks, the pass is cut into segments wherever they exchange rows.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvbaton.model.architecture import CacheGroup
from kvbaton_engine import _native
from kvbaton_engine.backends.base import KvCache, Links, Pending, Span, at_hand
from kvbaton_engine.backends.native.logits import NativeLogits
from kvbaton_engine.backends.native.recorder import Recorder
from kvbaton_engine.backends.native.steps import Exchange, Value, build
from kvbaton_engine.backends.native.weight_cache import load_weights
from kvbaton_engine.models.ops import Ops
from kvbaton_engine.weights.checkpoint import Checkpoint
from kvbaton_engine.weights.kv_scales import kv_scales

ModelFunction = Callable[[Ops[Value]], Mapping[str, Value]]


class NativeModel:
    def __init__(
        self,
        pool: _native.Pool,
        function: ModelFunction,
        checkpoint: Checkpoint,
        kv: Sequence[KvCache],
        groups: Sequence[CacheGroup],
        max_tokens: int,
        progress: Callable[[float], None],
        links: Links | None = None,
    ) -> None:
        """`groups` say which layers and how many heads each region of `kv` holds."""
        if len(kv) != len(groups):
            raise ValueError(f"the model has {len(groups)} cache groups, not {len(kv)}")
        self._pool = pool
        recorder = Recorder(groups, checkpoint, links)
        self._results = {name: recorder.widened(value) for name, value in function(recorder).items()}
        self._routings = recorder.routings
        self.digest, packed = load_weights(checkpoint, recorder.weights(), progress)
        caches = [_cache_group(region, group, checkpoint) for region, group in zip(kv, groups, strict=True)]
        new_program = partial(_native.Program, pool, caches, max_tokens)
        self._segments, self._buffers = build(
            recorder.steps, new_program, packed, recorder.inputs.values(), self._results.values(), max_tokens
        )
        self._inputs = {name: self._buffers[value].array() for name, value in recorder.inputs.items()}
        self._tokens = self._logit_rows = 0

    def forward(self, spans: Sequence[Span], **inputs: NDArray[np.float32]) -> NativeLogits:
        self.run(spans, **inputs)
        logits = self._results["logits"]
        return NativeLogits(self._pool, self._buffers[logits], self._rows(logits))

    def run(self, spans: Sequence[Span], **inputs: NDArray[np.float32]) -> None:
        """One pass. Each of the model's inputs is given as [token, width]."""
        tokens = sum(len(span.tokens) for span in spans)
        if inputs.keys() != self._inputs.keys():
            raise ValueError(f"the model takes the inputs {sorted(self._inputs)}, not {sorted(inputs)}")
        for name, rows in inputs.items():
            target = self._inputs[name][:tokens]
            if rows.shape != target.shape:
                raise ValueError(f"input {name} has shape {rows.shape}, not {target.shape}")
            target[:] = rows
        batch = [(at_hand(span.tokens), span.start, span.blocks, span.logit_rows) for span in spans]
        self._tokens, self._logit_rows = tokens, sum(span.logit_rows for span in spans)
        for segment in self._segments:
            if isinstance(segment, Exchange):
                segment.call(*(array[: self._rows(segment.rows)] for array in segment.arrays))
            else:
                segment.run(batch)

    launch = run

    def expert_load(self) -> NDArray[np.int64]:
        """Tokens routed so far, as [this stage's layer of experts, expert]. Any thread may ask."""
        if not self._routings:
            return np.zeros((0, 0), np.int64)
        return np.array([routing.load() for routing in self._routings], np.int64)

    def states(self, *names: str) -> NDArray[np.float32]:
        """A copy of some of the last pass's results, side by side, as [row, width]."""
        values = [self._results[name] for name in names]
        return np.concatenate([self._buffers[value].array()[: self._rows(value)] for value in values], axis=1)

    def result(self, name: str) -> NDArray[np.float32]:
        return self.states(name)

    def read(self, results: Sequence[Pending]) -> list[Any]:
        assert not results, "this backend leaves nothing pending"
        return []

    def _rows(self, value: Value) -> int:
        return (self._logit_rows if value.selected else self._tokens) * value.rows_per_token


def _cache_group(region: KvCache, group: CacheGroup, checkpoint: Checkpoint) -> _native.CacheGroup:
    block = (len(group.layers), group.vectors, group.kv_heads, group.head_dim)
    if region.shape[1:4] + region.shape[5:] != block:
        raise ValueError(f"a cache of shape {region.shape} does not fit (layers, vectors, heads, head_dim) = {block}")
    scaled = group.layers if region.dtype == np.uint8 else ()
    scales = [scale for layer in scaled for scale in kv_scales(checkpoint, layer)[: group.vectors]]
    return _native.CacheGroup(region, group.window, scales)
