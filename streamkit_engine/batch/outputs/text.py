"""Rows as JSONL, CSV or TSV."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from ...journal.codec import decode, encode
from .shape import LATE, Line, Shape

_NUMBER = r"[+-]?(\d+([.,]\d+)?|\.\d+)([eE][+-]?\d+)?"
# Spreadsheets run such a cell, unless it is just a number.
_FORMULA = re.compile(rf"[\t\r]|\s*(?!{_NUMBER}\Z)[=+\-@\uff1d\uff0b\uff0d\uff20]")
# Legal inside a JSON string, but many readers end a line at them.
_LINE_BREAKS = {character.encode(): b"\\u%04x" % ord(character) for character in "\x85\u2028\u2029"}


def _one_line(written: bytes) -> bytes:
    if not written.isascii():
        for raw, escaped in _LINE_BREAKS.items():
            if raw[-1] in written:  # far quicker to look for than all of its bytes
                written = written.replace(raw, escaped)
    return written + b"\n"


class JsonLines:
    header = b""

    def __init__(self, rewrite: Callable[[Line], Any] | None) -> None:
        self._rewrite = rewrite

    def encode(self, lines: Sequence[Line]) -> bytes:
        rows = map(self._rewrite, lines) if self._rewrite else [line.fields for line in lines]
        return b"".join([_one_line(encode(row)) for row in rows])

    def ending(self) -> Iterator[bytes]:
        return iter(())


class Table:
    """With `open_ended`, columns that first appear after the header is written share one JSON cell."""

    def __init__(self, shape: Shape, delimiter: str, open_ended: bool) -> None:
        self._shape, self._delimiter, self._open_ended = shape, delimiter, open_ended
        self._columns = dict.fromkeys([*shape.ours, *shape.carried])
        self.header = self._written([[*self._columns, *[LATE] * open_ended]])

    def encode(self, lines: Sequence[Line]) -> bytes:
        return self._written(self._values(self._shape.cells(line.fields)) for line in lines)

    def _values(self, cells: dict[str, Any]) -> list[Any]:
        values = list(map(cells.get, self._columns))
        if self._open_ended:
            values.append({name: value for name, value in cells.items() if name not in self._columns} or None)
        return values

    def _written(self, rows: Iterable[list[Any]]) -> bytes:
        text = io.StringIO()
        # All text is quoted: where the list separator is a semicolon, one would begin a new cell.
        writer = csv.writer(text, delimiter=self._delimiter, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerows(map(_cell, row) for row in rows)
        return text.getvalue().encode(errors="replace")

    def ending(self) -> Iterator[bytes]:
        return iter(())


def _cell(value: Any) -> Any:
    if isinstance(value, str):
        return f"'{value}" if _FORMULA.match(value) else value
    if value is None or type(value) in (int, float):
        return value
    written = encode(value)
    # A date, say, is JSON text, and is wanted without its quotes.
    return _cell(decode(written)) if written.startswith(b'"') else written.decode()
