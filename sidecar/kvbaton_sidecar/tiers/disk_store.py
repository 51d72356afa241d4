"""Records as files in a folder, which any number of one user's sidecars may share.

A file's modification time is the time of its last use. The file `usage` holds a byte count that is never less than the
total size of the records. A writer locks `usage` to create or rename a file, and adds a new file's full size to the
count before creating it. So the size limit holds at every moment, even if a writer is killed. Readers take no lock.

Nothing is synced to disk. A file that is torn by a power cut fails its checksum, like any other damaged file.
"""

import errno
import fcntl
import os
import re
import secrets
import stat
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
_PAGE_BYTES = 4096  # a file takes whole pages of a disk
_KEPT = 0.9  # the share of the bound that an eviction leaves, so that the folder is seldom listed
_OURS = re.compile(r"[0-9a-f]+\.(kv|partial)")  # no other file is ever counted or removed


class DiskStore:
    def __init__(self, parent: Path, size: int) -> None:
        # A folder of its own, since the parent may be one that others can read, such as a volume's root.
        self.folder = parent / f"kvbaton-kv-{os.geteuid()}"
        self._size = size
        self._counted = False

    def has(self, key: bytes) -> bool:
        return os.access(self._path(key), os.R_OK)

    def get(self, key: bytes) -> bytes | None:
        with suppress(OSError), self._path(key).open("rb") as file:
            if os.fstat(file.fileno()).st_uid == os.geteuid():
                return file.read()
        return None

    def touch(self, key: bytes) -> None:
        now = time.time_ns()  # finer than the file system's own clock, which would give many blocks one time
        with suppress(OSError):
            os.utime(self._path(key), ns=(now, now))

    def add(self, key: bytes, record: bytes) -> None:
        if self.has(key) or _in_pages(len(record)) + _PAGE_BYTES > self._size:
            return
        try:
            self._write(key, record)
        except OSError as error:
            if error.errno in NO_ROOM:  # the disk is smaller than the bound, and old blocks must still give way
                self._evict(int(_KEPT * sum(size for _, size, _ in self._files())))
            raise

    def remove(self, key: bytes) -> None:
        with suppress(OSError):
            self._path(key).unlink()

    def check(self) -> None:
        """Raises OSError if the folder cannot be written, or cannot be kept private."""
        self._open_usage().close()

    def _write(self, key: bytes, record: bytes) -> None:
        partial = self.folder / f"{secrets.token_hex(16)}.partial"
        with ExitStack() as stack:
            stack.callback(partial.unlink, missing_ok=True)
            with self._locked() as usage:
                self._reserve(usage, _in_pages(len(record)))
                file = stack.enter_context(_open_private(partial))
                file.truncate(len(record))
            file.write(record)
            file.close()
            with self._locked(), suppress(FileNotFoundError):  # another writer has evicted it
                if not self.has(key):
                    partial.replace(self._path(key))
        self.touch(key)

    def _reserve(self, usage: BinaryIO, size: int) -> None:
        count, room = usage.read(), self._size - _PAGE_BYTES - size  # `usage` takes a page too
        used = int(count) if self._counted and re.fullmatch(rb"\d{20}", count) else None
        if used is None or used > room:
            used = self._evict(int(_KEPT * room))
            self._counted = True
        usage.seek(0)
        usage.write(b"%020d" % (used + size))
        usage.truncate()

    def _evict(self, target: int) -> int:
        """Removes the least recently used files until `target` bytes are left at most. Returns how many are left."""
        files = sorted(self._files())
        used = sum(size for _, size, _ in files)
        for _, size, name in files:
            if used <= target:
                break
            (self.folder / name).unlink(missing_ok=True)
            used -= size
        return used

    def _files(self) -> Iterator[tuple[int, int, str]]:
        """The last use, size and name of each record's file."""
        with os.scandir(self.folder) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    if _OURS.fullmatch(entry.name):
                        status = entry.stat(follow_symlinks=False)
                        yield status.st_mtime_ns, _in_pages(status.st_size), entry.name

    @contextmanager
    def _locked(self) -> Iterator[BinaryIO]:
        with self._open_usage() as usage:
            fcntl.flock(usage, fcntl.LOCK_EX)
            yield usage

    def _open_usage(self) -> BinaryIO:
        """Opens `usage`, first creating the folder if need be, since a cache may be deleted while it is in use."""
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        status = self.folder.lstat()
        if status.st_uid != os.geteuid() or not stat.S_ISDIR(status.st_mode):
            raise PermissionError(errno.EPERM, "it is a link, or belongs to another user")
        if status.st_mode & 0o077:  # as Kubernetes leaves it, when it applies a pod's fsGroup
            self.folder.chmod(0o700)
        return _open_private(self.folder / "usage")

    def _path(self, key: bytes) -> Path:
        return self.folder / f"{key.hex()}.kv"


def _open_private(path: Path) -> BinaryIO:
    return os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b")


def _in_pages(size: int) -> int:
    return -(-size // _PAGE_BYTES) * _PAGE_BYTES
