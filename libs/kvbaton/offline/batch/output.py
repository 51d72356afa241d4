"""The output file, which is also the only record of how far a batch has come."""

import fcntl
import os
import shutil
from pathlib import Path
from typing import BinaryIO

import orjson

from kvbaton.offline.batch.index import Index
from kvbaton.offline.batch.lines import ID_PREFIX
from kvbaton.offline.batch.rows import Json, fingerprint_of
from kvbaton.setup_error import SetupError

_ROW_START = b'{"id":"' + ID_PREFIX.encode()


class Output:
    """Locks the file against other runs until it is closed."""

    def __init__(self, path: Path, index: Index) -> None:
        if path.exists() and not path.is_file():
            raise SetupError(f"{path} is not a regular file; give -o the name of a file for the results")
        self.path = path
        self.kept = 0  # answers that earlier runs left
        self.fingerprints: set[str] = set()  # of all the answers in the file
        self._index = index
        self._file = self._open_locked(path)

    def close(self) -> None:
        self._file.close()

    def read_earlier_rows(self) -> None:
        """Enters the answers of earlier runs in the index. Raises if the file holds anything but this batch's rows.

        Error rows are not entered, so their lines are tried again. The user may have corrected or removed such a
        line, so error rows count as ours if any row in the file has the id or the custom_id of a line.
        """
        self._file.seek(0)
        position, matched, first_unmatched = 0, False, 0
        for place, text in enumerate(self._file, 1):
            start, position = position, position + len(text)
            if not text.strip():
                continue
            if (row := _parse_row(text)) is None:
                if text.endswith(b"\n") or not _ROW_START.startswith(text[: len(_ROW_START)]):
                    raise self._not_ours(place)
                break  # a kill cut the last row short
            number = self._index.number_of(row["id"])
            matched |= number is not None
            if row.get("error"):
                matched = matched or self._index.has_custom_id(orjson.dumps(row.get("custom_id")))
                first_unmatched = first_unmatched or (place if number is None else 0)
            elif number is None or self._index.has_row(number):
                raise self._not_ours(place)
            else:
                self._index.place_row(number, start)
                self.kept += 1
                self.fingerprints.add(fingerprint_of(row))
        if first_unmatched and not matched:
            raise self._not_ours(first_unmatched)

    def append(self, number: int, row: Json) -> None:
        self._index.place_row(number, self._file.seek(0, os.SEEK_END))
        self._file.write(orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE))
        self._file.flush()
        if not row["error"]:
            self.fingerprints.add(fingerprint_of(row))

    def rewrite(self) -> None:
        """Leaves only the rows that the index has, in the input's order. A kill leaves the old file or the new one."""
        target = self.path.resolve()
        draft = target.with_name(f".{target.name}.kvbaton-tmp")
        draft.unlink(missing_ok=True)
        old, self._file = self._file, self._open_locked(draft)
        with old:
            try:
                shutil.copymode(target, draft)
                for number, position in self._index.rows():
                    old.seek(position)
                    self._index.place_row(number, self._file.tell())
                    self._file.write(old.readline().strip() + b"\n")
                self._file.flush()
                os.fsync(self._file.fileno())
                draft.replace(target)
            finally:
                draft.unlink(missing_ok=True)

    def _open_locked(self, path: Path) -> BinaryIO:
        file = path.open("a+b")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):  # or another run has just rewritten it
                return file
        except BlockingIOError:
            pass
        file.close()
        raise SetupError(f"another run-batch is writing to {self.path}")

    def _not_ours(self, place: int) -> SetupError:
        return SetupError(
            f"{self.path}:{place} is not a result of this input with this --seed, so the file is left as it is; "
            "give -o another name, or delete the file"
        )


def _parse_row(text: bytes) -> Json | None:
    """None unless it is a row that some run-batch wrote."""
    try:
        row = orjson.loads(text)
    except orjson.JSONDecodeError:
        return None
    return row if isinstance(row, dict) and str(row.get("id")).startswith(ID_PREFIX) else None
