"""Keeps a verdict on disk, for every later start of the same model on the same device and build."""

import hashlib
import json
import os
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import BinaryIO

import torch

from kvbaton.setup_error import SetupError
from kvbaton_engine.backends.check import Check
from kvbaton_engine.backends.cuda.checks import Verdict
from kvbaton_engine.backends.cuda.kernels.matrix import Tile
from kvbaton_engine.backends.cuda.launcher import Choices
from kvbaton_engine.weights.disk_cache import cache_folder, entry_path, map_entry

_ENTRY_BYTES = 128 << 10
_LIMIT_BYTES = 32 << 20  # for all entries


def passing_verdict(key: object, examine: Callable[[], Verdict], card: str) -> Verdict:
    """Returns the cached verdict, or examines the GPU.

    A failure raises and is not cached, so a later start tries again.

    The `repr` of `key` must identify the device, the compilers and the model. If several workers start together, only
    one examines.
    """

    def passing() -> Verdict:
        try:
            verdict = examine()
        except OSError as error:  # such as Triton's, which `map_entry` would blame on our cache folder
            raise SetupError(f"the kernels could not be checked on {card}: {error}") from error
        if failures := verdict.failures:
            found = "; ".join(f"{check.name}: {check.detail}" for check in failures)
            raise SetupError(f"{card} failed its checks, so its answers could be wrong or vary. {found}")
        return verdict

    def write(file: BinaryIO) -> None:
        file.write(json.dumps(asdict(passing())).encode().ljust(_ENTRY_BYTES))

    path = entry_path((key, torch.__version__, _source_digest()), ".checks")
    if not path.exists() and not os.access(cache_folder(), os.W_OK):
        return passing()
    with map_entry(path, _ENTRY_BYTES, write, _LIMIT_BYTES) as memory:
        kept = json.loads(memory[:_ENTRY_BYTES])
    choices = kept["choices"]
    tiles = {name: {int(size): Tile(**tile) for size, tile in own.items()} for name, own in choices["tiles"].items()}
    return Verdict([Check(**check) for check in kept["checks"]], Choices(**choices | {"tiles": tiles}))


def _source_digest() -> str:
    """A digest of this backend's source, so that an edited kernel is checked again under the same release number."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()
