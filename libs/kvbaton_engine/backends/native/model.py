"""A model function, recorded once and then run in one native call for each pass.

On one of several ranks, the pass is broken wherever they exchange rows.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from kvbaton_engine import _native
from kvbaton_engine.backends.base import KvCache, Links, Span
from kvbaton_engine.backends.native.logits import NativeLogits
from kvbaton_engine.backends.native.recorder import Exchange, Recorder, Value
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
        kv: KvCache,
        max_tokens: int,
        progress: Callable[[float], None],
        links: Links | None = None,
        first_layer: int = 0,
    ) -> None:
        self._pool = pool
        recorder = Recorder(kv.shape[3] * kv.shape[5], links, first_layer, checkpoint)
        self._results = {name: recorder.widened(value) for name, value in function(recorder).items()}
        self.digest, arrays = load_weights(checkpoint, recorder.weights(), progress)
        scaled = range(first_layer, first_layer + kv.shape[1]) if kv.dtype == np.uint8 else ()
        scales = [scale for layer in scaled for scale in kv_scales(checkpoint, layer)]
        new_program = partial(_native.Program, pool, kv, max_tokens, scales)
        self._legs, self._buffers = recorder.build(new_program, arrays, self._results.values(), max_tokens)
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
        batch = [(span.tokens, span.start, span.blocks[0], span.logit_rows) for span in spans]
        logit_rows = sum(span.logit_rows for span in spans)
        for leg in self._legs:
            if isinstance(leg, Exchange):
                rows_in_use = logit_rows if leg.selected else tokens
                leg.call(*(array[:rows_in_use] for array in leg.arrays))
            else:
                leg.run(batch)
        self._tokens, self._logit_rows = tokens, logit_rows

    def result(self, name: str) -> NDArray[np.float32]:
        """A copy of one of the last pass's results, as [row, width]."""
        value = self._results[name]
        return self._buffers[value].array()[: self._rows(value)].copy()

    def _rows(self, value: Value) -> int:
        return self._logit_rows if value.selected else self._tokens
