"""Where the input comes from: a file, or a pipe that is kept as it is read so that it can be read again."""

import gzip
import io
import os
import stat
import sys
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any, TextIO

from ...errors import ConfigError
from ..file_names import GZIP_START


class _Pipe:
    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self._ended = False
        self._kept = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._kept.close)

    def read(self, offset: int, size: int) -> bytes:
        self._kept.seek(offset)
        data = self._kept.read(size)
        if not data and not self._ended:
            data = self._stream.read(size)
            self._kept.write(data)
            self._ended = not data
        return data


class _PipeReader(io.RawIOBase):
    def __init__(self, pipe: _Pipe) -> None:
        self._pipe = pipe
        self._offset = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._pipe.read(self._offset, len(buffer))
        buffer[: len(data)] = data
        self._offset += len(data)
        return len(data)


class Origin:
    def __init__(self, path: str) -> None:
        self._path = path
        self.name = "standard input" if path == "-" else path
        self._pipe: _Pipe | None = None
        self._version: tuple[int, int] | None = None

    @property
    def is_pipe(self) -> bool:
        return self._path == "-" or not stat.S_ISREG(os.stat(self._path).st_mode)

    def _open_bytes(self) -> io.BufferedReader:
        if self._pipe is None and self.is_pipe:
            self._pipe = _Pipe(self._open_pipe())
        if self._pipe:
            return io.BufferedReader(_PipeReader(self._pipe))
        self.require_unchanged()
        return open(self._path, "rb")

    def start(self) -> bytes:
        """Its first bytes, as far as they have come."""
        with self._open_bytes() as file:
            return file.peek(16)

    @contextmanager
    def open(self) -> Iterator[TextIO]:
        """The text from its start, unpacked if need be, with every kind of line end read as a line feed."""
        with self._open_bytes() as file:
            unpacked = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(GZIP_START) else file
            with io.TextIOWrapper(unpacked, encoding="utf-8-sig") as text:
                yield text

    def _open_pipe(self) -> IO[bytes]:
        # Unbuffered: a read returns what has come, and a thread waiting in it holds no lock at exit.
        if self._path == "-":
            return getattr(sys.stdin.buffer, "raw", sys.stdin.buffer)
        stream = open(self._path, "rb", buffering=0)  # noqa: SIM115
        weakref.finalize(self, stream.close)
        return stream

    def require_unchanged(self) -> None:
        """Rows that changed after the check could be paired with other rows' answers."""
        if self._pipe:
            return
        status = os.stat(self._path)
        version = (status.st_size, status.st_mtime_ns)
        if self._version not in (None, version):
            raise ConfigError(f"{self.name} changed while it was in use; run the command again")
        self._version = version
