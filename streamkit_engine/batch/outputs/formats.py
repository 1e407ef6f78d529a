"""The formats of an output, and which one a name means."""

import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

from ...errors import ConfigError
from ..extras import frames_library
from ..file_names import FileName
from ..inputs.datasets import Dataset
from .arrow import Parquet
from .openai_batch import batch_result
from .shape import Line, Shape
from .text import JsonLines, Table

FORMATS = ("jsonl", "csv", "tsv", "parquet", "openai-batch")


class Encoder(Protocol):
    header: bytes

    def encode(self, lines: Sequence[Line]) -> bytes: ...

    def ending(self) -> Iterator[bytes]:
        """What follows the last row. Each step may block for a while."""
        ...


class Format(NamedTuple):
    name: str
    gzipped: bool

    @classmethod
    def of(cls, path: str | None, stated: str | None) -> "Format":
        file = FileName.of(path or "")
        if stated not in (None, *FORMATS):
            raise ConfigError(f"--output-format must be one of {', '.join(FORMATS)}; got {stated!r}")
        if file.unhandled and not stated:
            raise ConfigError(
                f"{path} would be {file.unhandled}, which cannot be written. Use CSV, JSONL or Parquet"
            )
        by_name = "parquet" if file.is_parquet else file.extension if file.extension in FORMATS else "jsonl"
        name = stated or by_name
        if name == "parquet":
            frames_library("pyarrow.parquet", "a Parquet file")
            if file.gzipped:
                raise ConfigError(
                    f"Parquet is compressed already, and readers do not expect {path}; drop .gz"
                )
        return cls(name, file.gzipped)

    def encoder(self, shape: Shape, dataset: Dataset | None, *, open_ended: bool) -> Encoder:
        """With `open_ended`, rows may still bring columns that `shape` does not know."""
        encoder: Encoder
        if self.name == "parquet":
            encoder = Parquet(shape, dataset.arrow_types() if dataset else {})
        elif self.name in ("csv", "tsv"):
            encoder = Table(shape, "\t" if self.name == "tsv" else ",", open_ended)
        else:
            encoder = JsonLines(batch_result if self.name == "openai-batch" else None)
        return _Gzipped(encoder) if self.gzipped else encoder


class _Gzipped:
    def __init__(self, inner: Encoder) -> None:
        self._inner = inner
        self._packer = zlib.compressobj(wbits=16 + zlib.MAX_WBITS)
        self.header = self._packer.compress(inner.header)

    def encode(self, lines: Sequence[Line]) -> bytes:
        return self._packer.compress(self._inner.encode(lines))

    def ending(self) -> Iterator[bytes]:
        yield from map(self._packer.compress, self._inner.ending())
        yield self._packer.flush()
