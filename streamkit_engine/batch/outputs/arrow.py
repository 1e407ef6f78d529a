"""Rows as Arrow tables, for Parquet files and frames.

A column has one type, which must be known before the first row is written. It is the input's own if that had
one, else the narrowest that holds every value. A column that no type holds becomes text, with JSON in it.
"""

import io
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ...runtime.json import dumps, encodable
from ..extras import frames_library
from ..spool import Spool
from .shape import Fields, Line, Shape

_GROUP_ROWS = 20_000
_GROUP_BYTES = 2**24
_WIDEST_TYPE = 5000  # characters; objects whose keys are data would make a column of each
_ALWAYS_TEXT = ("status", "text", "reasoning", "finish_reason", "error", "model", "refusal", "endpoint")
_WHOLE_NUMBERS = ("input_tokens", "output_tokens", "estimated_tokens", "attempts", "sample")


class Tables:
    """The `columns` of the rows in a spool. `known` has the types of the input's columns."""

    def __init__(
        self, spool: Spool[Fields], shape: Shape, columns: Sequence[str], known: Mapping[str, Any]
    ) -> None:
        self._arrow = arrow = frames_library("pyarrow", "a table")
        self._refusals = (arrow.ArrowException, ValueError, TypeError, OverflowError)
        self._spool, self._shape, self._columns = spool, shape, columns
        self._as_text = {"tool_calls", "sources", "unknown_outcomes"}  # their objects differ from row to row
        self._types = {name: known[column] for column, name in shape.names.items() if column in known}
        self._types |= dict.fromkeys(_ALWAYS_TEXT, arrow.string())
        self._types |= {"cost": arrow.float64(), "stitched": arrow.bool_()}
        self._types |= {name: arrow.int64() for name in _WHOLE_NUMBERS if name in shape.ours}
        if "id" in known and "id" not in shape.names:
            self._types["id"] = known["id"]
        self._settle_types()
        self.schema = arrow.schema([(name, self._types[name]) for name in columns])

    def _values(self, columns: Sequence[str]) -> Iterator[dict[str, list[Any]]]:
        for rows in self._spool.pages() if columns else ():
            cells = [self._shape.cells(row) for row in rows]
            yield {name: [each.get(name) for each in cells] for name in columns}

    def _settle_types(self) -> None:
        arrow, given, widened = self._arrow, set(self._types), set()
        for page in self._values(self._columns):
            for name, values in page.items():
                if name in self._as_text:
                    continue
                try:
                    found = arrow.array(values, self._types[name] if name in given else None).type
                    if found != (before := self._types.setdefault(name, found)):
                        both = [arrow.schema([(name, each)]) for each in (before, found)]
                        self._types[name] = arrow.unify_schemas(both, promote_options="permissive")[0].type
                        widened.add(name)
                except self._refusals:
                    self._as_text.add(name)
        for page in self._values(sorted(widened - self._as_text)):
            for name, values in page.items():
                try:
                    arrow.array(values, self._types[name])
                except self._refusals:  # such as a huge whole number among fractions
                    self._as_text.add(name)
        for name in self._columns:
            written = str(self._types.get(name, "null"))
            is_unwritable = "struct<>" in written or len(written) > _WIDEST_TYPE
            if name in self._as_text or is_unwritable or (written == "null" and name not in given):
                self._as_text.add(name)
                self._types[name] = arrow.string()

    def __iter__(self) -> Iterator[Any]:
        for page in self._values(self._columns):
            for name in self._as_text.intersection(page):
                page[name] = [
                    encodable(each) if isinstance(each, str | None) else dumps(each) for each in page[name]
                ]
            yield self._arrow.Table.from_pydict(page, self.schema)

    def whole(self) -> Any:
        return self._arrow.concat_tables([self.schema.empty_table(), *self]).combine_chunks()


class _Collected(io.RawIOBase):
    def __init__(self) -> None:
        self.data = bytearray()

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self.data += data
        return len(data)

    def take(self) -> bytes:
        taken, self.data = bytes(self.data), bytearray()
        return taken


class Parquet:
    header = b""

    def __init__(self, shape: Shape, known: Mapping[str, Any]) -> None:
        self._shape, self._known = shape, known
        self._spool: Spool[Fields] = Spool()

    def encode(self, lines: Sequence[Line]) -> bytes:
        self._spool.add([line.fields for line in lines])
        return b""

    def ending(self) -> Iterator[bytes]:
        arrow, parquet = (frames_library(name, "a Parquet file") for name in ("pyarrow", "pyarrow.parquet"))
        shape, written = self._shape, _Collected()
        tables = Tables(self._spool, shape, ["id", *shape.carried, *shape.ours[1:]], self._known)
        with parquet.ParquetWriter(written, tables.schema) as writer:
            group, rows, size = [], 0, 0
            for table in tables:
                group.append(table)
                rows, size = rows + len(table), size + table.nbytes
                if rows >= _GROUP_ROWS or size >= _GROUP_BYTES:
                    writer.write_table(arrow.concat_tables(group))
                    group, rows, size = [], 0, 0
                yield written.take()
            if group:
                writer.write_table(arrow.concat_tables(group))
        yield written.take()
