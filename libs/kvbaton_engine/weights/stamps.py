"""Noticing that a model's file has been replaced or written to, without reading it."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from kvbaton.model.hub import MODEL_FILES
from kvbaton.setup_error import SetupError


class FileChanged(SetupError):
    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} changed while the model was being loaded; start again once its files are in place")


@dataclass(frozen=True)
class Stamp:
    """One version of a file."""

    path: Path
    inode: int
    size: int
    modified_ns: int
    changed_ns: int  # ctime, which also catches a copy that kept its source's mtime

    @staticmethod
    def of(path: Path, file: BinaryIO | None = None) -> "Stamp":
        """The version of `file`, which was opened from `path`; without it, of whatever is at `path` now."""
        stat = os.fstat(file.fileno()) if file else path.stat()
        return Stamp(path, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """Raises `FileChanged` at the end of the `with` if the file is no longer this version."""
        try:
            with self.path.open("rb") as file:
                yield file
                if Stamp.of(self.path, file) != self:
                    raise FileChanged(self.path)
        except FileNotFoundError:
            raise FileChanged(self.path) from None
        except OSError as error:
            raise SetupError(f"cannot read {self.path}: {error.strerror}") from None

    def wait_until_distinct(self) -> None:
        """Waits until any further write would change the stamp.

        File times advance in ticks, so a quick one might not.
        """
        tick_s = 0.01 if self.changed_ns % 10**9 else 2.0  # some file systems keep only seconds
        time.sleep(min(tick_s, max(0.0, self.changed_ns / 1e9 + tick_s - time.time())))


class FolderStamp:
    """The versions of all of a model's files. Take it before the first is read, and check it after the last."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._stamps = set(self._current())

    def check_unchanged(self) -> None:
        if changed := self._stamps ^ set(self._current()):
            raise FileChanged(min(stamp.path for stamp in changed))

    def _current(self) -> Iterator[Stamp]:
        for pattern in MODEL_FILES:
            for path in self._folder.glob(pattern):
                with suppress(FileNotFoundError):  # just removed, or a link to nothing
                    yield Stamp.of(path)
