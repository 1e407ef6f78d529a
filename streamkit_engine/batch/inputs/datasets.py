"""Rows that are Python values and not text: from an iterable, a frame, or a Parquet file."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any

from ...errors import ConfigError
from ..extras import frames_library
from .records import MAX_ROWS, Records, listed

_AT_ONCE = 1000
_PARQUET_AT_ONCE = 128  # a row may hold an image
_FRAME_LIBRARIES = {"pandas", "polars", "pyarrow", "modin", "cudf"}
_PLAIN = (str, int, bool, bytes, type(None))


class Dataset:
    name = "the input"

    def records(self) -> Records:
        """Numbered from 1."""
        raise NotImplementedError

    def arrow_types(self) -> dict[str, Any]:
        """The Arrow type of each column, where that is known."""
        return {}


def as_dataset(rows: Any, limit: int | None, template: str | None) -> Dataset:
    """An iterable is read now, up to `limit`, in the caller's thread."""
    libraries = {kind.__module__.partition(".")[0] for kind in type(rows).__mro__}
    if isinstance(rows, Mapping):
        keys = ", ".join(map(repr, list(rows)[:5]))
        raise ConfigError(f"the rows must be a list or a frame, not a mapping; pick one of its keys ({keys})")
    if "datasets" in libraries and hasattr(rows, "__len__") and hasattr(rows, "features"):
        return Frame(rows.with_format("arrow")[:], hugging_face=rows)
    if libraries & _FRAME_LIBRARIES and (
        hasattr(rows, "collect_schema") or len(getattr(rows, "shape", ())) == 2
    ):
        return Frame(rows)
    is_series = libraries & _FRAME_LIBRARIES and hasattr(rows, "to_frame")
    if is_series and not any(isinstance(each, Mapping) for each in rows):
        is_named = rows.name and f"{{{rows.name}" in (template or "")
        return Frame(rows.to_frame(rows.name if is_named else "prompt"))
    if not isinstance(rows, Iterable) or isinstance(rows, bytes):
        raise ConfigError(f"the rows must be an iterable, a frame or a path, not {type(rows).__name__}")
    return _Listed(islice(rows.to_pylist() if hasattr(rows, "to_pylist") else rows, limit or MAX_ROWS + 1))


def _plain(value: Any) -> Any:
    """Without NumPy's types, and with None for NaN, which is how pandas writes a missing value."""
    kind = type(value)
    if kind in _PLAIN:
        return value
    if kind is float:
        return value if value == value else None
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items()}
    if kind is list:
        return [_plain(each) for each in value]
    if kind.__module__.startswith("pandas") and kind.__name__ in ("NAType", "NaTType"):
        return None
    return _plain(value.tolist()) if kind.__module__ == "numpy" and kind.__name__ != "longdouble" else value


class _Listed(Dataset):
    def __init__(self, rows: Iterable[Any]) -> None:
        self._records = [self._record(_plain(row)) for row in rows]

    @staticmethod
    def _record(row: Any) -> Any:
        if type(row) is dict:
            return {str(column): value for column, value in row.items()}
        return {"messages": row} if type(row) is list else {"prompt": None} if row is None else row

    def records(self) -> Records:
        return enumerate(self._records, 1)


class Frame(Dataset):
    def __init__(self, native: Any, hugging_face: Any = None) -> None:
        narwhals = frames_library("narwhals", "a data frame")
        try:
            frame = narwhals.from_native(native)
        except (TypeError, ValueError) as error:
            raise ConfigError(f"the frame cannot be read: {error}") from None
        self.frame = frame.collect() if hasattr(frame, "collect") else frame.clone()
        """As narwhals wraps it. A copy, or sorting the user's in place would pair rows with wrong answers."""
        self.hugging_face = hugging_face
        """The data set that it came from."""
        self._with_index = self.frame
        if frame.implementation.is_pandas_like():
            own = self.frame.to_native()
            if levels := [name for name in own.index.names if name is not None and name not in own.columns]:
                self._with_index = narwhals.from_native(own.reset_index(levels))
        self.names = [str(name) for name in self._with_index.columns]
        """Of its columns. An index that has a name counts as one."""
        if len(set(self.names)) < len(self.names):
            raise ConfigError(f"two of the frame's columns have the same name as text: {listed(self.names)}")

    def records(self) -> Records:
        for start in range(0, len(self.frame), _AT_ONCE):
            columns = self._with_index[start : start + _AT_ONCE].iter_columns()
            cells = [_plain(column.to_list()) for column in columns]
            for number, row in enumerate(zip(*cells, strict=True), start + 1):
                yield number, dict(zip(self.names, row, strict=True))

    def arrow_types(self) -> dict[str, Any]:
        types = {}
        for column in self._with_index.iter_columns():
            with suppress(TypeError, ValueError, OverflowError, NotImplementedError):  # of mixed objects
                types[str(column.name)] = column.to_arrow().type
        return types


class ParquetFile(Dataset):
    def __init__(self, path: str) -> None:
        self.name = path
        self._parquet = frames_library("pyarrow.parquet", "a Parquet file")

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        arrow_error = frames_library("pyarrow", "a Parquet file").ArrowException
        try:
            # Opened here, or pyarrow would take a name with a colon for a URL.
            with open(self.name, "rb") as file:
                yield self._parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        except (arrow_error, ValueError, OverflowError) as error:
            raise ConfigError(f"cannot read {self.name} as Parquet: {error}") from None

    def records(self) -> Records:
        number = 0
        with self._opened() as file:
            names = file.schema_arrow.names
            if len(set(names)) < len(names):
                raise ValueError("two columns have the same name")
            for batch in file.iter_batches(_PARQUET_AT_ONCE, use_threads=False):
                for record in batch.to_pylist():
                    number += 1
                    yield number, record

    def arrow_types(self) -> dict[str, Any]:
        with self._opened() as file:
            return {field.name: field.type for field in file.schema_arrow}
