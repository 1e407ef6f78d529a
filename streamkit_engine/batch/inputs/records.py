"""What the reader of each format yields, and the limits that they share."""

import re
from collections.abc import Iterator
from typing import Any, TextIO

MAX_ROW_CHARACTERS = 64 * 2**20
MAX_ROWS = 10_000_000
MAX_COLUMNS = 10_000
MAX_DEPTH = 100
TOO_LONG = f"the row is over the limit of {MAX_ROW_CHARACTERS // 2**20} MiB"
HAS_NUL = "a NUL character, as in UTF-16 or a binary file; save the file as UTF-8 text"


class BadRow(Exception):
    """A reader yields one in place of a record if it can go on, and raises it, with `line`, if not."""

    def __init__(self, problem: str, line: int = 0) -> None:
        super().__init__(problem)
        self.line = line


Records = Iterator[tuple[int, Any]]
"""Each record with the line that it starts on."""


def lines_of(file: TextIO) -> Iterator[str]:
    number = 0
    while line := file.readline(MAX_ROW_CHARACTERS + 1):
        number += 1
        if len(line) > MAX_ROW_CHARACTERS:
            raise BadRow(TOO_LONG, number)
        if "\0" in line:
            raise BadRow(HAS_NUL, number)
        yield line


def read_text(file: TextIO) -> Records:
    for number, line in enumerate(lines_of(file), 1):
        if prompt := line.lstrip("\ufeff").strip():
            yield number, prompt


def plain_name(column: str) -> str:
    """`Max Tokens`, `max-tokens` and `maxTokens` are all `max_tokens`."""
    return re.sub(r"[\s_-]+|(?<=[a-z])(?=[A-Z][a-z])|(?<=[a-z]{2})(?=[A-Z])", "_", column.strip()).lower()


def shown(value: object) -> str:
    """A value from the file, short enough for a message and with control characters escaped."""
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def listed(columns: list[str]) -> str:
    return ", ".join(map(shown, columns[:12])) + (", ..." if len(columns) > 12 else "") or "none"
