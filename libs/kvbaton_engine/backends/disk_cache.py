"""What is slow to work out from a checkpoint, kept on disk for every worker on the host and every later start."""

import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from kvbaton_engine.models.checkpoint import Checkpoint


def cache_folder() -> Path:
    if named := os.environ.get("KVBATON_CACHE"):
        return Path(named).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "kvbaton"


def kept_digest(checkpoint: Checkpoint, progress: Callable[[float], None]) -> str:
    def write(file: BinaryIO) -> None:
        file.write(checkpoint.digest(progress).encode())

    return ensure(cache_folder() / f"{checkpoint.stamp()}.digest", 32, write).read_text()


def ensure(path: Path, size: int, write: Callable[[BinaryIO], None]) -> Path:
    """Writes the file unless it is there. Of workers that start together one writes, and none sees a part of it."""

    def present() -> bool:
        return path.is_file() and path.stat().st_size == size

    if not present():
        with _locked(path.with_suffix(".lock")):
            if not present():
                partial = path.with_suffix(".partial")
                try:
                    with partial.open("wb") as file:
                        write(file)
                        file.flush()
                        os.fsync(file.fileno())
                    partial.replace(path)
                finally:
                    partial.unlink(missing_ok=True)
    return path


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield
