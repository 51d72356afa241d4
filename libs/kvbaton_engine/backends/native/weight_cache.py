"""Packed weights on disk: written once, and mapped by every worker on the host, which thus share one copy in memory."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, BinaryIO

from kvbaton_engine._native import PANEL
from kvbaton_engine.backends.native import packing
from kvbaton_engine.backends.native.host import HUGE_PAGE
from kvbaton_engine.backends.native.packing import Packable
from kvbaton_engine.weights.checkpoint import Checkpoint
from kvbaton_engine.weights.disk_cache import entry_path, identified, map_entry, weights_limit

_HASHING_SHARE = 0.3  # of a first load's time


def load_weights(
    checkpoint: Checkpoint, weights: Sequence[Packable], progress: Callable[[float], None]
) -> tuple[str, dict[Packable, Any]]:
    """The checkpoint's digest, and each weight packed and read-only."""
    for weight in weights:
        weight.check(checkpoint)
    # Each size is a multiple of a cache line, so each weight begins on one.
    *offsets, size = accumulate((weight.size for weight in weights), initial=0)

    def write_weights(file: BinaryIO) -> None:
        # The page cache gives huge pages only to writes that cover them whole.
        pending = bytearray()
        for weight, offset in zip(weights, offsets, strict=True):
            progress(_HASHING_SHARE + (1 - _HASHING_SHARE) * offset / size)
            for array in weight.pack(checkpoint):
                pending += array.data.cast("B")
                whole = len(pending) - len(pending) % HUGE_PAGE
                file.write(memoryview(pending)[:whole])
                pending = pending[whole:]
        file.write(pending)

    with identified(checkpoint, lambda share: progress(_HASHING_SHARE * share)) as digest:
        path = entry_path((digest, checkpoint.rules, list(weights), PANEL, packing.VERSION), ".weights")
        memory = map_entry(path, size, write_weights, weights_limit())
    progress(1.0)
    return digest, {w: w.view(memory, at) for w, at in zip(weights, offsets, strict=True)}
