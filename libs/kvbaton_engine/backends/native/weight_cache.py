"""Packed weights on disk: written once, and mapped by every worker on the host, which thus share one copy in memory."""

import hashlib
import mmap
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, BinaryIO

import numpy as np

from kvbaton.setup_error import SetupError
from kvbaton_engine.backends.disk_cache import cache_folder, ensure, kept_digest
from kvbaton_engine.backends.native import packing
from kvbaton_engine.backends.native.host import HUGE_PAGE, prefer_huge_pages
from kvbaton_engine.backends.native.packing import Weight
from kvbaton_engine.models.checkpoint import Checkpoint

_HASHING_SHARE = 0.3  # of a first load's time


def load_weights(
    checkpoint: Checkpoint, weights: Sequence[Weight], progress: Callable[[float], None]
) -> tuple[str, dict[Weight, Any]]:
    """The checkpoint's digest, and each weight packed and read-only."""
    for weight in weights:
        weight.check(checkpoint)
    # Each size is a multiple of a cache line, so each weight begins on one.
    *offsets, size = accumulate((weight.size for weight in weights), initial=0)
    layout = hashlib.sha256(repr(list(weights)).encode()).hexdigest()[:16]
    folder = cache_folder()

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

    try:
        digest = kept_digest(checkpoint, lambda share: progress(_HASHING_SHARE * share))
        with ensure(folder / f"{digest}-{layout}-v{packing.VERSION}.weights", size, write_weights).open("rb") as file:
            memory = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ) if size else b""
    except OSError as error:
        raise SetupError(
            f"cannot keep packed weights in {folder} ({error}); "
            f"set KVBATON_CACHE to a writable folder with {size / 1e9:.1f} GB free"
        ) from None
    if isinstance(memory, mmap.mmap):
        prefer_huge_pages(memory)
    # Touching each page now spares the first request the faults.
    np.frombuffer(memory, np.uint8)[:: mmap.PAGESIZE].sum()
    progress(1.0)
    return digest, {w: w.view(memory, at) for w, at in zip(weights, offsets, strict=True)}
