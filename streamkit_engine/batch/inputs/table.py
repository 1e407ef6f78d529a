"""CSV and TSV. The header is the first line that, split at some separator, has the columns we need."""

import csv
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any, TextIO

from .layout import Uses
from .records import MAX_COLUMNS, MAX_ROW_CHARACTERS, BadRow, Records, lines_of, listed, plain_name, shown

_SEPARATORS = ",\t;|"
_NO_SEPARATOR = "\0"  # in a file of one column, a comma is part of the prompt
_HEADER_WITHIN = 30
_MAX_HEADER_CHARACTERS = 2**20


def _reader(lines: Iterable[str], separator: str) -> Any:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)


def _splits(lines: list[str]) -> Iterator[tuple[str, list[str]]]:
    """The first row of `lines` under each separator."""
    if len(lines[0]) <= _MAX_HEADER_CHARACTERS:
        for separator in _SEPARATORS:
            with suppress(csv.Error):
                yield separator, [cell.strip() for cell in next(_reader(lines, separator))]


def find_header(lines: list[str], uses: Uses) -> tuple[str, list[str]] | None:
    """The separator and the columns, if `lines` start with a header."""
    headers = []
    for separator, cells in _splits(lines):
        if uses.is_header(cells):
            headers.append((separator if len(cells) > 1 else _NO_SEPARATOR, cells))
    return max(headers, key=lambda header: len(header[1]), default=None)


def read_table(file: TextIO, uses: Uses) -> Records:
    lines = lines_of(file)
    head = list(islice(lines, _HEADER_WITHIN))
    for skipped in range(len(head)):
        if header := find_header(head[skipped:], uses):
            # Under a row as full as itself, it is data with a cell that happens to say "prompt".
            above = [cells for line in head[:skipped] for at, cells in _splits([line]) if at == header[0]]
            if any(_filled(cells) >= max(_filled(header[1]), 2) for cells in above):
                break
            yield from _read_body(chain(head[skipped:], lines), header[0], skipped)
            return
    if any(map(str.strip, head)):
        raise _no_header(head, uses)


def _filled(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _no_header(head: list[str], uses: Uses) -> BadRow:
    rows = [(cells, at + 1) for at, line in enumerate(head) for _, cells in _splits([line])]
    cells, line = max(rows, key=lambda row: _filled(row[0]), default=([], 1))
    if uses.template and uses.template.placeholders:
        return BadRow(uses.template.lacking(cells), line)
    if uses.template:
        return BadRow(f"no header has the columns that --attach names (found {listed(cells)})", line)
    return BadRow(
        f"no column is named prompt or messages (found {listed(cells)}). Name one so in a header row, "
        "or build the prompt with --template '{column}'",
        line,
    )


def _name_columns(header: list[str], line: int) -> list[str]:
    columns = [cell.strip() for cell in header]
    while not columns[-1]:
        columns.pop()
    if len(columns) > MAX_COLUMNS:
        raise BadRow(f"over the limit of {MAX_COLUMNS:,} columns", line)
    columns = [name or f"column {at}" for at, name in enumerate(columns, 1)]
    name, count = Counter(columns).most_common(1)[0]
    if count > 1:
        raise BadRow(f"{count} columns are named {shown(name)}; rename one", line)
    return columns


def _read_body(lines: Iterable[str], separator: str, skipped: int) -> Records:
    written: list[str] = []  # the lines of the row in hand

    def noting() -> Iterator[str]:
        for text in lines:
            written.append(text)
            yield text

    reader = _reader(noting(), separator)
    header = next(reader)
    columns = _name_columns(header, skipped + 1)
    width = len(columns)
    prompt = next((name for name in columns if plain_name(name) == "prompt"), None)
    while True:
        line = skipped + reader.line_num + 1
        written.clear()
        try:
            cells = next(reader, None)
        except csv.Error as error:
            advice = 'A cell that starts with " must end with one, and each " inside it must be doubled'
            yield line, BadRow(f"bad quoting ({error}). {advice}")
            continue
        if cells is None:
            return
        if not "".join(cells).strip():
            continue
        if cells[0].lstrip("\ufeff") == header[0] and cells[1:] == header[1:]:
            continue  # the header again, where files were joined
        if len(cells) > width and "".join(cells[width:]).strip():
            advice = f"put double quotes around a cell that holds {separator!r}"
            yield line, BadRow(f"{len(cells)} cells under {width} columns; {advice}")
        else:
            cells += [""] * (width - len(cells))
            record = dict(zip(columns, cells, strict=False))
            if prompt:
                record[prompt] = _unpadded(record[prompt], written)
            yield line, record


def _unpadded(cell: str, written: list[str]) -> str:
    """Spaces around a cell are padding, unless they are inside its quotes. `csv` does not say which."""
    stripped = cell.strip()
    if stripped == cell or '"{}"'.format(cell.replace('"', '""')) in "".join(written):
        return cell
    return stripped
