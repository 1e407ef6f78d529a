"""`Rows`: one input, in whatever format, checked first and then read as often as needed."""

import os
import re
import zlib
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import islice
from typing import Any

import msgspec

from ...errors import ConfigError
from ..file_names import PARQUET_START, FileName, unhandled_start
from .builder import Row, RowBuilder
from .datasets import Dataset, Frame, ParquetFile
from .ids import HashTable
from .json_records import ANTHROPIC_BATCH, read_json, read_json_lines
from .layout import Uses
from .origin import Origin
from .records import MAX_COLUMNS, MAX_ROWS, BadRow, Records, read_text, shown
from .table import find_header, read_table
from .template import Template

FORMATS = ("jsonl", "json", "csv", "tsv", "text", "parquet")
_PROBLEMS_SHOWN = 10
_JSON_START = re.compile(r'\{\s*("|\'|$)|\[\s*(\{|"|\]$|$)')
_COLUMN_NAME = re.compile(r"[^\s?!]*( [^\s?!]+){0,3}")


class Summary(msgspec.Struct, frozen=True):
    """What checking an input found."""

    count: int | None
    """None for a pipe that is read as it comes."""
    columns: tuple[str, ...]
    """The carried columns, in order of first appearance."""


class Rows:
    """The rows of a file, of standard input for `-`, or of a `Dataset`. Every failure is a `ConfigError`.

    `system` and `params` are defaults, which a row's own replace. With `keep_going`, a row that cannot be
    used comes with its `problem` and is no failure. Reading blocks, and on a pipe it can block for long, so
    an event loop should do it in a thread.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | Dataset,
        *,
        format: str | None = None,
        system: str | None = None,
        template: str | None = None,
        params: Mapping[str, Any] | None = None,
        limit: int | None = None,
        send: Sequence[str] = (),
        carry: Sequence[str] = (),
        attach: Sequence[str] = (),
        keep_going: bool = False,
    ) -> None:
        if format not in (None, *FORMATS):
            raise ConfigError(f"--input-format must be one of {', '.join(FORMATS)}; got {format!r}")
        self._source = path if isinstance(path, Dataset) else Origin(os.fspath(path))
        self.params = dict(params or {})
        """Those of every row that does not set its own."""
        self.keep_going = keep_going
        self._stated_format, self._system = format, system
        self._uses = Uses(None if template is None else Template(template), send, carry, attach)
        self._limit = None if limit is None else min(limit, MAX_ROWS + 1)
        self._given_ids = HashTable()
        self._summary: Summary | None = None

    @cached_property
    def dataset(self) -> Dataset | None:
        """Set unless the rows are read from text."""
        if isinstance(self._source, Dataset):
            return self._source
        return ParquetFile(self._source.name) if self._format == "parquet" else None

    @cached_property
    def _builder(self) -> RowBuilder:
        folder = os.path.dirname(self._source.name) if isinstance(self._source, Origin) else ""
        padded = isinstance(self.dataset, Frame | ParquetFile)
        return RowBuilder(self._system, self._uses, self.params, folder, padded)

    def where(self, line: int) -> str:
        """A row's place, for a message."""
        return f"{'row' if self.dataset else 'line'} {line}"

    def check(self, now_and_then: Callable[[], object] = lambda: None) -> Summary:
        """Read every row, and report the first several bad ones together. `now_and_then` may raise.

        JSONL or text from a pipe is not read ahead: there, iterating raises when it meets a bad row.
        """
        if self._summary is None:
            with self._reading():
                is_pipe = isinstance(self._source, Origin) and self._source.is_pipe
                as_it_comes = is_pipe and self._format in ("jsonl", "text")
                self._summary = Summary(None, ()) if as_it_comes else self._check_all(now_and_then)
        return self._summary

    def __iter__(self) -> Generator[Row]:
        checked = self.check().count is not None
        seen = HashTable()
        taken = self._given_ids if checked else seen
        columns: dict[str, Any] = {}
        with self._reading():
            for number, (line, record) in self._records():
                row = self._builder.build(record, number, line)
                if not row.id_given:
                    while taken.count and row.id in taken:
                        row.id = f"row-{row.id}"
                if not checked or (row.id_given and self.keep_going):
                    self._claim_id(row, seen)
                if not checked:
                    _add_columns(row, columns)
                if row.problem and not self.keep_going:
                    raise BadRow(row.problem, line)
                yield row
        if not checked:
            self._uses.require_among([*columns, "id"])

    def _claim_id(self, row: Row, taken: HashTable) -> None:
        if (earlier := taken.add(row.id, row.line)) and not row.problem:
            advice = "If the column is only data, pass --carry id"
            row.problem = f"the id {shown(row.id)} is already that of {self.where(earlier)}. {advice}"

    def _check_all(self, now_and_then: Callable[[], object]) -> Summary:
        self._given_ids = HashTable()
        columns: dict[str, Any] = {}
        problems: list[tuple[int, str]] = []
        count = usable = 0
        try:
            for count, (line, record) in self._records():
                row = self._builder.build(record, count, line)
                if row.id_given:
                    self._claim_id(row, self._given_ids)
                _add_columns(row, columns)
                usable += not row.problem
                if row.problem and len(problems) <= _PROBLEMS_SHOWN:
                    problems.append((line, row.problem))
                if len(problems) > _PROBLEMS_SHOWN and not self.keep_going:
                    break
                if not count % 1000:
                    now_and_then()
        except BadRow as problem:  # nothing after it can be read
            raise self._report([*problems[: _PROBLEMS_SHOWN - 1], (problem.line, str(problem))]) from None
        if problems and not (self.keep_going and usable):
            raise self._report(problems, advise=bool(usable))
        if not count and isinstance(self._source, Origin):
            raise ConfigError(f"{self._source.name} has no rows")
        if count:
            self._uses.require_among([*columns, "id"] if self._given_ids.count else columns)
        return Summary(count, tuple(columns))

    def _report(self, problems: list[tuple[int, str]], *, advise: bool = False) -> ConfigError:
        lines = [f"{self._source.name}, {self.where(line)}: {problem}" for line, problem in problems]
        if len(lines) > _PROBLEMS_SHOWN:
            lines[_PROBLEMS_SHOWN:] = [f"... and more, from {self.where(problems[_PROBLEMS_SHOWN][0])} on"]
        if advise:
            lines.append("To mark such rows as failed and run the rest, pass --keep-going")
        return ConfigError("\n".join(lines))

    @contextmanager
    def _reading(self) -> Iterator[None]:
        name = self._source.name
        try:
            yield
        except BadRow as problem:
            raise self._report([(problem.line, str(problem))]) from None
        except UnicodeError:
            raise ConfigError(
                f"{name} is not UTF-8 text. Save it as UTF-8 (in Excel: Save As, CSV UTF-8), "
                "or convert it with iconv -f ITS_ENCODING -t UTF-8"
            ) from None
        except (EOFError, zlib.error) as error:
            raise ConfigError(f"cannot unpack {name}, which is damaged or cut short: {error}") from None
        except OSError as error:
            raise ConfigError(f"cannot read {name}: {error.strerror or error}") from error

    def _records(self) -> Iterator[tuple[int, tuple[int, Any]]]:
        with self._opened() as records:
            for number, record in enumerate(islice(records, self._limit), 1):
                if number > MAX_ROWS:
                    raise BadRow(f"over the limit of {MAX_ROWS:,} rows; split the file", record[0])
                yield number, record
        if isinstance(self._source, Origin):
            self._source.require_unchanged()

    @contextmanager
    def _opened(self) -> Iterator[Records]:
        if self.dataset:
            yield self.dataset.records()
            return
        assert isinstance(self._source, Origin)
        with self._source.open() as file:
            if self._format in ("csv", "tsv"):
                yield read_table(file, self._uses)
            else:
                yield {"jsonl": read_json_lines, "json": read_json, "text": read_text}[self._format](file)

    @cached_property
    def _format(self) -> str:
        assert isinstance(self._source, Origin)
        origin, stated = self._source, self._stated_format
        name, start = FileName.of(origin.name), origin.start()
        if kind := (not stated and name.unhandled) or unhandled_start(start):
            raise ConfigError(f"{origin.name} is {kind}, which cannot be read. Use CSV, JSONL or Parquet")
        if stated == "parquet" or start.startswith(PARQUET_START) or (name.is_parquet and not stated):
            if origin.is_pipe:
                raise ConfigError("Parquet is read from its end, so it must be a file and not a pipe")
            return "parquet"
        return self._text_format(origin, name.extension)

    def _text_format(self, origin: Origin, extension: str) -> str:
        if self._stated_format in ("csv", "tsv", "text"):
            return self._stated_format
        if not self._stated_format and extension in ("csv", "tsv"):
            return extension
        with origin.open() as file:
            first = next(filter(None, map(str.strip, iter(lambda: file.readline(2**16), ""))), "")
        if not first:
            return "json"  # which, unlike text, is checked at once even on a pipe
        if self._stated_format or extension in ("jsonl", "ndjson", "json") or _JSON_START.match(first):
            spans_lines = first[0] == "[" or first[-1] in "{[," or ANTHROPIC_BATCH.match(first)
            said_json = (self._stated_format or extension) == "json"  # which may still hold a row a line
            return "json" if spans_lines or (said_json and first[-1] != "}") else "jsonl"
        header = find_header([first], self._uses)
        return "csv" if header and all(map(_COLUMN_NAME.fullmatch, header[1])) else "text"


def _add_columns(row: Row, columns: dict[str, Any]) -> None:
    columns |= row.extra
    if len(columns) > MAX_COLUMNS:
        raise BadRow(f"over the limit of {MAX_COLUMNS:,} columns", row.line)
