"""`Rows`: one input, in whatever format, checked first and then read as often as needed."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from itertools import islice
from typing import Any

import msgspec

from ...errors import ConfigError
from .builder import Row, RowBuilder
from .ids import HashTable
from .json_records import ANTHROPIC_BATCH, read_json, read_json_lines
from .origin import Origin
from .records import MAX_COLUMNS, MAX_ROWS, BadRow, Records, read_text, shown
from .table import find_header, read_table
from .template import Template

FORMATS = ("jsonl", "json", "csv", "tsv", "text")
_PROBLEMS_SHOWN = 10
_JSON_START = re.compile(r'\{\s*("|\'|$)|\[\s*(\{|"|\]$|$)')
_COLUMN_NAME = re.compile(r"[^\s?!]*( [^\s?!]+){0,3}")


class Summary(msgspec.Struct, frozen=True):
    count: int | None
    """None for a pipe that is read as it comes."""
    columns: tuple[str, ...]
    """The carried columns, in order of first appearance."""


class Rows:
    """The rows of the file at `path`, or of standard input for `-`. Every failure is a `ConfigError`.

    `system` and `params` are defaults, which a row's own replace. Reading blocks, and on a pipe it can
    block for long, so an event loop should do it in a thread.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        format: str | None = None,
        system: str | None = None,
        template: str | None = None,
        params: Mapping[str, Any] | None = None,
        limit: int | None = None,
    ) -> None:
        self._origin = Origin(os.fspath(path))
        self._stated_format = format
        self._template = None if template is None else Template(template)
        self._builder = RowBuilder(system, self._template, params or {})
        self._limit = None if limit is None else min(limit, MAX_ROWS + 1)
        self._given_ids = HashTable()
        self._summary: Summary | None = None

    def check(self) -> Summary:
        """Read every row, and report the first several bad ones together.

        JSONL or text from a pipe is not read ahead: there, iterating raises when it meets a bad row.
        """
        if self._summary is None:
            with self._reading():
                as_it_comes = self._origin.is_pipe and self._format in ("jsonl", "text")
                self._summary = Summary(None, ()) if as_it_comes else self._check_all()
        return self._summary

    def __iter__(self) -> Iterator[Row]:
        checked = self.check().count is not None
        taken = self._given_ids if checked else HashTable()
        columns: dict[str, Any] = {}
        with self._reading():
            for number, (line, record) in self._records():
                try:
                    row = self._builder.build(record, number, line)
                    if not row.id_given:
                        while taken.count and row.id in taken:
                            row.id = f"row-{row.id}"
                    if not checked:
                        _claim_id(row, taken)
                        _add_columns(row, columns)
                except BadRow as problem:
                    raise BadRow(str(problem), line) from None
                yield row

    def _check_all(self) -> Summary:
        self._given_ids = HashTable()
        columns: dict[str, Any] = {}
        problems: list[tuple[int, str]] = []
        count = 0
        try:
            for count, (line, record) in self._records():
                try:
                    row = self._builder.build(record, count, line)
                    if row.id_given:
                        _claim_id(row, self._given_ids)
                except BadRow as problem:
                    problems.append((line, str(problem)))
                    if len(problems) > _PROBLEMS_SHOWN:
                        break
                else:
                    _add_columns(row, columns)
        except BadRow as problem:
            problems.append((problem.line, str(problem)))
        if problems:
            raise self._report(problems)
        if not count:
            raise ConfigError(f"{self._origin.name} has no rows")
        return Summary(count, tuple(columns))

    def _report(self, problems: list[tuple[int, str]]) -> ConfigError:
        lines = [f"{self._origin.name}, line {line}: {problem}" for line, problem in problems]
        if len(lines) > _PROBLEMS_SHOWN:
            lines[_PROBLEMS_SHOWN:] = [f"... and more, from line {problems[_PROBLEMS_SHOWN][0]} on"]
        return ConfigError("\n".join(lines))

    @contextmanager
    def _reading(self) -> Iterator[None]:
        name = self._origin.name
        try:
            yield
        except BadRow as problem:
            raise self._report([(problem.line, str(problem))]) from None
        except UnicodeError:
            raise ConfigError(
                f"{name} is not UTF-8 text. Save it as UTF-8 (in Excel: Save As, CSV UTF-8), "
                "or convert it with iconv -f ITS_ENCODING -t UTF-8"
            ) from None
        except OSError as error:
            raise ConfigError(f"cannot read {name}: {error.strerror or error}") from error

    def _records(self) -> Iterator[tuple[int, tuple[int, Any]]]:
        format = self._format
        with self._origin.open() as file:
            records: Records
            if format in ("csv", "tsv"):
                records = read_table(file, self._template)
            else:
                records = {"jsonl": read_json_lines, "json": read_json, "text": read_text}[format](file)
            for number, record in enumerate(islice(records, self._limit), 1):
                if number > MAX_ROWS:
                    raise BadRow(f"over the limit of {MAX_ROWS:,} rows; split the file", record[0])
                yield number, record
        self._origin.require_unchanged()

    @cached_property
    def _format(self) -> str:
        extension = os.path.splitext(self._origin.name)[1][1:].lower()
        if self._stated_format in ("csv", "tsv", "text"):
            return self._stated_format
        if not self._stated_format and extension in ("csv", "tsv"):
            return extension
        with self._origin.open() as file:
            first = next(filter(None, map(str.strip, iter(lambda: file.readline(2**16), ""))), "")
        if not first:
            return "json"  # which, unlike text, is checked at once even on a pipe
        if self._stated_format or extension in ("jsonl", "ndjson", "json") or _JSON_START.match(first):
            spans_lines = first[0] == "[" or first[-1] in "{[," or ANTHROPIC_BATCH.match(first)
            said_json = (self._stated_format or extension) == "json"  # which may still hold a row a line
            return "json" if spans_lines or (said_json and first[-1] != "}") else "jsonl"
        header = find_header([first], self._template)
        return "csv" if header and all(map(_COLUMN_NAME.fullmatch, header[1])) else "text"


def _add_columns(row: Row, columns: dict[str, Any]) -> None:
    columns |= row.extra
    if len(columns) > MAX_COLUMNS:
        raise BadRow(f"over the limit of {MAX_COLUMNS:,} columns", row.line)


def _claim_id(row: Row, taken: HashTable) -> None:
    if earlier := taken.add(row.id, row.line):
        raise BadRow(f"the id {shown(row.id)} is already that of line {earlier}")
