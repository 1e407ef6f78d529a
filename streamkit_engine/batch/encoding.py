"""Output rows as JSONL or as a table, with the input's other columns carried along."""

import csv
import io
import re
from collections.abc import Collection, Iterable
from typing import Any

from ..journal.codec import encode
from .result_row import output_row
from .runner import Item, Outcome

_TABLE = (
    *("id", "status", "text", "reasoning", "tool_calls", "finish_reason", "input_tokens", "output_tokens"),
    *("attempts", "error", "model", "refusal", "stitched", "sources", "unknown_outcomes"),
)
_LATE = "other_columns"
_OURS = frozenset({*_TABLE, "usage", _LATE})
_NUMBER = r"[+-]?(\d+([.,]\d+)?|\.\d+)([eE][+-]?\d+)?"
# Spreadsheets run such a cell, unless it is just a number.
_FORMULA = re.compile(rf"[\t\r]|\s*(?!{_NUMBER}\Z)[=+\-@\uff1d\uff0b\uff0d\uff20]")
# Legal inside a JSON string, but many readers end a line at them.
_LINE_BREAKS = {character.encode(): b"\\u%04x" % ord(character) for character in "\x85\u2028\u2029"}


class _Carried(dict[str, str]):
    """Each input column's name in the output: `text` becomes `input_text`, so that both are kept."""

    def __init__(self, columns: Iterable[str]) -> None:
        super().__init__({column: column for column in columns if column not in _OURS})

    def __missing__(self, column: str) -> str:
        name, taken = column, _OURS.union(self.values())
        while name in taken:
            name = f"input_{name}"
        self[column] = name
        return name


class JsonLines:
    header = b""

    def __init__(self, columns: Collection[str]) -> None:
        self._names = _Carried(columns)

    def encode(self, item: Item, outcome: Outcome) -> bytes:
        row = output_row(item.id, *outcome)
        for column, value in item.extra.items():
            row[self._names[column]] = value
        line = encode(row) + b"\n"
        if not line.isascii():
            for raw, escaped in _LINE_BREAKS.items():
                line = line.replace(raw, escaped)
        return line


class Table:
    """With `open_ended`, columns that first appear after the header is written share one JSON cell."""

    def __init__(self, columns: Collection[str], delimiter: str, open_ended: bool) -> None:
        self._columns = dict.fromkeys(columns)
        self._open_ended = open_ended
        self._line = io.StringIO()
        # All text is quoted: where the list separator is a semicolon, one would begin a new cell.
        self._writer = csv.writer(self._line, delimiter=delimiter, quoting=csv.QUOTE_NONNUMERIC)
        names = _Carried(columns)
        self.header = self._cells([*_TABLE, *(names[column] for column in columns), *[_LATE] * open_ended])

    def encode(self, item: Item, outcome: Outcome) -> bytes:
        row = output_row(item.id, *outcome)
        row |= row["usage"]
        row["error"] = row["error"] and "{type}: {message}".format_map(row["error"])
        row["tool_calls"] = row["tool_calls"] or None
        values = [*map(row.get, _TABLE), *map(item.extra.get, self._columns)]
        if self._open_ended:
            values.append({name: v for name, v in item.extra.items() if name not in self._columns} or None)
        return self._cells(values)

    def _cells(self, values: list[Any]) -> bytes:
        self._line.seek(0)
        self._line.truncate()
        self._writer.writerow(map(_cell, values))
        return self._line.getvalue().encode(errors="replace")


def _cell(value: Any) -> Any:
    if isinstance(value, str):
        return f"'{value}" if _FORMULA.match(value) else value
    return encode(value).decode() if isinstance(value, list | dict | bool) else value


def make_format(name: str, columns: Collection[str], *, open_ended: bool = False) -> JsonLines | Table:
    if name == "jsonl":
        return JsonLines(columns)
    return Table(columns, "\t" if name == "tsv" else ",", open_ended)
