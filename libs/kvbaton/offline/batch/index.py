"""A batch's lines, and where their rows are in the output. They are kept on disk, so that memory stays flat."""

import sqlite3
from collections.abc import Iterable, Iterator

from kvbaton.offline.batch.lines import NOT_JSON, Line

_TABLES = """
CREATE TABLE lines (
    number INTEGER PRIMARY KEY, id UNIQUE, custom_id, url, body, prefix_key, error_code, error_message
);
CREATE INDEX requests ON lines (custom_id, error_code);
CREATE TABLE rows (number INTEGER PRIMARY KEY, position);
"""


class Index:
    def __init__(self) -> None:
        self._db = sqlite3.connect("")  # a temporary file, which the system deletes however this process ends
        self._db.executescript(_TABLES)
        self.lines = 0

    def close(self) -> None:
        self._db.close()

    def add_lines(self, lines: Iterable[Line]) -> None:
        for line in lines:
            same = "SELECT number FROM lines WHERE custom_id = ? AND error_code = ''"
            if not line.error_code and (first := self._db.execute(same, [line.custom_id]).fetchone()):
                line = line.refused("duplicate_custom_id", f"line {first[0]} has the same custom_id")
            self._db.execute("INSERT INTO lines VALUES (?, ?, ?, ?, ?, ?, ?, ?)", tuple(vars(line).values()))
            self.lines += 1

    def has_json(self) -> bool:
        """Whether any line is a JSON object."""
        return bool(self._db.execute("SELECT 1 FROM lines WHERE error_code != ?", [NOT_JSON]).fetchone())

    def number_of(self, row_id: str) -> int | None:
        """The line that a row with this id belongs to."""
        found = self._db.execute("SELECT number FROM lines WHERE id = ?", [row_id]).fetchone()
        return found[0] if found else None

    def has_custom_id(self, custom_id: bytes) -> bool:
        return bool(self._db.execute("SELECT 1 FROM lines WHERE custom_id = ?", [custom_id]).fetchone())

    def place_row(self, number: int, position: int) -> None:
        """Notes that this line's row begins at this byte of the output."""
        self._db.execute("INSERT OR REPLACE INTO rows VALUES (?, ?)", [number, position])

    def has_row(self, number: int) -> bool:
        return bool(self._db.execute("SELECT 1 FROM rows WHERE number = ?", [number]).fetchone())

    def rows(self) -> Iterator[tuple[int, int]]:
        """Each row's line number and position, in the input's order. The caller may move the row that it was given."""
        number, following = 0, "SELECT number, position FROM rows WHERE number > ? ORDER BY number LIMIT 1"
        while row := self._db.execute(following, [number]).fetchone():
            number = row[0]
            yield row

    def unanswered(self) -> Iterator[Line]:
        """The lines that have no row yet, with those that share a prefix next to each other."""
        numbers = "SELECT number FROM lines WHERE number NOT IN (SELECT number FROM rows) ORDER BY prefix_key, number"
        for (number,) in self._db.execute(numbers):
            yield Line(*self._db.execute("SELECT * FROM lines WHERE number = ?", [number]).fetchone())
