"""A disk cache of what is slow to compute from a checkpoint, shared by the host's workers and by later starts.

An entry is its bytes and then a checksum of them and of its name, which is verified each time that it is mapped.
Whoever maps an entry holds a shared `flock` on it, which the kernel releases when the mapping or the process ends.
Whoever writes or removes an entry holds its `.lock` file.
"""

import fcntl
import hashlib
import logging
import math
import mmap
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from xxhash import xxh3_128_digest

from kvbaton.setup_error import SetupError
from kvbaton_engine.weights.checkpoint import Checkpoint, Contents
from kvbaton_engine.weights.stamps import FileChanged
from kvbaton_engine.weights.stored import PIECE

log = logging.getLogger(__name__)

_DEFAULT_LIMIT_GB = 50
_CONTENTS_LIMIT = 256 << 20  # bytes, for all the `.contents` entries; a checkpoint of 1 TB takes about 17 MB
_CHECKSUM_BYTES = 16
_THREAD_BYTES = 32 << 20  # bytes that one thread verifies at a time
# The folder may hold other people's files too, so only names of these two forms are ever removed.
_ENTRY = re.compile(r"[0-9a-f]{32}\.(weights|contents|checks)")
# What a killed writer leaves, and the entries of version 0.1, which have no checksum.
_LEFTOVER = re.compile(r"[0-9a-f]{32}(\.(lock|partial|digest)|-[0-9a-f]{16}-v1\.(lock|partial|weights))")


class _Damaged(Exception):
    pass


def cache_folder() -> Path:
    if named := os.environ.get("KVBATON_CACHE"):
        return Path(named).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "kvbaton"


def weights_limit() -> float:
    """The bytes that packed weights may take."""
    text = os.environ.get("KVBATON_CACHE_GB", "").strip()
    with suppress(ValueError):
        if 0 <= (gigabytes := float(text or _DEFAULT_LIMIT_GB)) < math.inf:
            return gigabytes * 1e9
    raise SetupError(f"KVBATON_CACHE_GB must be a number of gigabytes, not {text!r}")


def check_cache() -> None:
    weights_limit()
    with _writing():
        if not any(cache_folder().glob("*.contents")):  # or else it may have all that is needed, and be read-only
            tempfile.TemporaryFile(dir=cache_folder()).close()


@contextmanager
def _writing(size: int = 0) -> Iterator[None]:
    """Makes the folder, and turns a failure to write `size` bytes there into advice."""
    try:
        cache_folder().mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        room = f" with {size / 1e9:.1f} GB free" if size >= 1e8 else ""
        advice = f"set KVBATON_CACHE to a writable folder{room}"
        raise SetupError(f"cannot write to {cache_folder()} ({error.strerror}); {advice}") from None


@contextmanager
def identified(checkpoint: Checkpoint, progress: Callable[[float], None]) -> Iterator[str]:
    """Gives the checkpoint's digest, and makes each later read prove that its bytes are the ones that were digested.

    The digest is worked out once for each version of the checkpoint's files, and each set of tensors taken from them.
    """

    def write(file: BinaryIO) -> None:
        file.write(checkpoint.contents(progress).to_bytes())

    progress(0.0)  # another worker may be doing the work, and then this one only waits
    path = entry_path((checkpoint.stamps, sorted(checkpoint.tensors), PIECE), ".contents")
    size = Contents.size(checkpoint)
    with map_entry(path, size, write, _CONTENTS_LIMIT) as memory:
        contents = Contents.from_bytes(memory[:size])
    checkpoint.expect(contents)
    try:
        yield contents.digest
    except FileChanged:
        with suppress(OSError):  # the files' stamps may be unchanged, and this entry would then fail every later start
            path.unlink()
        raise


def entry_path(key: object, suffix: str) -> Path:
    """The path of the entry for `key`, whose `repr` must include everything that decides the entry's bytes."""
    return cache_folder() / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}{suffix}"


def map_entry(path: Path, size: int, write: Callable[[BinaryIO], None], limit: float) -> mmap.mmap:
    """Maps an entry of `size` bytes, after writing it if it is missing or damaged.

    If several workers start together, only one writes, and none sees a partly written entry. To keep the entries with
    this suffix within `limit` bytes, the writer first removes the least recently used ones that nobody has mapped.
    """
    _remove_leftovers(path.parent)
    with suppress(OSError, _Damaged):
        return _map_verified(path, size)
    with _writing(size), _locked(path):
        try:
            return _map_verified(path, size)  # another worker may have written it while this one waited
        except _Damaged as damage:
            log.warning("rebuilding %s, because %s", path, damage)
            path.unlink(missing_ok=True)
        except FileNotFoundError:
            pass
        _make_room(path, size + _CHECKSUM_BYTES, limit)
        return _write(path, size, write)


def _map_verified(path: Path, size: int) -> mmap.mmap:
    with path.open("rb") as file:
        if (found := os.fstat(file.fileno()).st_size) != size + _CHECKSUM_BYTES:
            raise _Damaged(f"it has {found} bytes instead of {size + _CHECKSUM_BYTES}")
        memory = _map(file)
    if memory[size:] != _checksum(path, memory):
        memory.close()
        raise _Damaged("its checksum is wrong")
    with suppress(OSError):  # a full cache may be read-only
        os.utime(path)  # the time of its last use
    return memory


def _write(path: Path, size: int, write: Callable[[BinaryIO], None]) -> mmap.mmap:
    partial = path.with_suffix(".partial")
    try:
        with partial.open("w+b") as file:
            write(file)
            assert file.tell() == size
            file.write(bytes(_CHECKSUM_BYTES))
            file.flush()
            memory = _map(file)
            os.pwrite(file.fileno(), _checksum(path, memory), size)
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    return memory


def _map(file: BinaryIO) -> mmap.mmap:
    fcntl.flock(file, fcntl.LOCK_SH)  # the mapping keeps a copy of the descriptor, and so the lock
    memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    if sys.platform == "linux":
        with suppress(OSError):  # a kernel built without huge pages
            memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def _checksum(path: Path, memory: mmap.mmap) -> bytes:
    """Computes an entry's checksum. Reading through the mapping also spares the first request the page faults."""
    with memoryview(memory)[:-_CHECKSUM_BYTES] as body, ThreadPoolExecutor() as threads:
        pieces = threads.map(
            lambda start: xxh3_128_digest(body[start : start + _THREAD_BYTES]), range(0, len(body), _THREAD_BYTES)
        )
        return xxh3_128_digest(path.name.encode() + b"".join(pieces))


def _make_room(new: Path, size: int, limit: float) -> None:
    entries = []
    for path in new.parent.glob(f"*{new.suffix}"):
        with suppress(FileNotFoundError):  # another worker has just removed it
            if _ENTRY.fullmatch(path.name):
                stat = path.stat()
                entries.append((stat.st_mtime_ns, stat.st_size, path))
    shortfall = size - shutil.disk_usage(new.parent).free
    if shortfall > 0:
        removable = 0
        for _, taken, path in entries:
            with suppress(OSError), _claimed(path):
                removable += taken
        if removable < shortfall:  # the write will fail in any case, so the other models keep their entries
            return
    excess = max(shortfall, size + sum(taken for _, taken, _ in entries) - limit)
    for _, taken, path in sorted(entries):
        if excess <= 0:
            return
        with suppress(OSError), _claimed(path):
            path.unlink()
            excess -= taken


@contextmanager
def _claimed(entry: Path) -> Iterator[None]:
    """Locks an entry for removal. Raises `OSError` if it is mapped, is being rebuilt, or is another user's."""
    with _locked(entry, wait=False), entry.open("r+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield


def _remove_leftovers(folder: Path) -> None:
    for path in folder.glob("*"):
        if _LEFTOVER.fullmatch(path.name):
            with suppress(OSError), _locked(path, wait=False):  # which fails if its writer is alive
                if path.suffix != ".lock":  # that one goes as it is released
                    path.unlink()


@contextmanager
def _locked(entry: Path, wait: bool = True) -> Iterator[None]:
    """Holds an entry's lock. The holder removes the lock file at the end, so a waiter must retry on a new file."""
    path = entry.with_suffix(".lock")
    while True:
        with path.open("a") as file:
            fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
            if _is_at(file.fileno(), path):
                try:
                    yield
                finally:
                    path.unlink(missing_ok=True)
                return


def _is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False
