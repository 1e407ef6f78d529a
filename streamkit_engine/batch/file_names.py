"""What a file's name, or its first bytes, say about its format."""

import os
from typing import NamedTuple

_UNHANDLED = {
    "an Excel workbook": "xlsx xlsm xlsb xls",
    "an OpenDocument spreadsheet": "ods",
    "a Numbers spreadsheet": "numbers",
    "a Word document": "docx doc",
    "a PDF": "pdf",
    "an Arrow file": "arrow feather ipc",
    "an Avro file": "avro",
    "an ORC file": "orc",
    "an HDF5 file": "h5 hdf5",
    "a NumPy file": "npy npz",
    "a pickle": "pkl pickle",
    "a database": "sqlite sqlite3 db duckdb",
    "a YAML file": "yaml yml",
    "an XML file": "xml",
    "an archive": "zip tar tgz 7z rar",
    "a Zstandard file": "zst zstd",
    "a bzip2 file": "bz2",
    "an xz file": "xz lzma",
    "an LZ4 file": "lz4",
}
_BY_EXTENSION = {
    extension: kind for kind, extensions in _UNHANDLED.items() for extension in extensions.split()
}
# Each has a byte that text does not.
_BY_START = {
    b"PK\3\4": "a ZIP archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook or a Word document",
    b"ARROW1\0": "an Arrow file",
    b"Obj\1": "an Avro file",
    b"\x89HDF": "an HDF5 file",
    b"SQLite format 3\0": "a database",
    b"\x28\xb5\x2f\xfd": "a Zstandard file",
    b"\xfd7zXZ": "an xz file",
}
GZIP_START = b"\x1f\x8b"
PARQUET_START = b"PAR1\x15"


class FileName(NamedTuple):
    stem: str
    extension: str
    """In lower case, without its dot or a `.gz` after it."""
    gzipped: bool

    @classmethod
    def of(cls, path: str) -> "FileName":
        gzipped = path.lower().endswith(".gz")
        stem, extension = os.path.splitext(path[:-3] if gzipped else path)
        return cls(stem, extension[1:].lower(), gzipped)

    @property
    def unhandled(self) -> str | None:
        """What it is, if that is a format that we know and neither read nor write."""
        return _BY_EXTENSION.get(self.extension)

    @property
    def is_parquet(self) -> bool:
        return self.extension in ("parquet", "pq")


def unhandled_start(start: bytes) -> str | None:
    return next((kind for mark, kind in _BY_START.items() if start.startswith(mark)), None)
