"""Where rows go: a file that is replaced whole, or a stream that is only ever added to."""

import hashlib
import os
import stat
import sys
import tempfile
from collections.abc import AsyncIterable, Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

import anyio
import anyio.to_thread

from ...errors import ConfigError
from ...journal import SQLiteJournal
from ...runtime.files import replacing
from ...runtime.tasks import Signal
from ..file_names import FileName

_WRITTEN_NOTE = "run/outputs"
_DONE_NOTE = "run/outputs-done"
_BACKLOG_BYTES = 2**22


def default_journal(output: str) -> str:
    return f"{output}.journal"


def _is(path: str, other: str | int) -> bool:
    try:
        return os.path.samestat(os.stat(path), os.stat(other))
    except OSError:
        return isinstance(other, str) and os.path.realpath(path) == os.path.realpath(other)


@contextmanager
def _writing(name: str) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise ConfigError(f"cannot write {name}: {error.strerror or error}") from error


class OutputStream:
    """Writes in a thread, so that a slow reader never stalls the streams that are running."""

    def __init__(self, name: str, file: IO[bytes], *, in_order: bool = True) -> None:
        self.name = name
        self.in_order = in_order
        """Rows are written at the end, in the input's order, and not as they finish."""
        self.is_terminal = file.isatty()
        self._file = file
        self._backlog = bytearray()
        self._closing = False
        self._changed = Signal()

    def add(self, data: bytes) -> None:
        self._backlog += data
        self._changed.notify()

    async def room(self) -> None:
        while len(self._backlog) > _BACKLOG_BYTES:
            await self._changed.wait()

    def close(self) -> None:
        """Have `run` write what is left and return."""
        self._closing = True
        self._changed.notify()

    async def run(self, show: Callable[[str], None]) -> None:
        """Rows for a terminal go to `show`."""
        while self._backlog or not self._closing:
            if not self._backlog:
                await self._changed.wait()
                continue
            data, self._backlog = self._backlog, bytearray()
            self._changed.notify()
            if self.is_terminal:
                show(data.decode())
            else:
                await anyio.to_thread.run_sync(self._write, memoryview(data), abandon_on_cancel=True)

    def _write(self, data: memoryview) -> None:
        with _writing(self.name):
            while data:
                data = data[self._file.write(data) or 0 :]


class OutputFile:
    """The journal keeps the digest of what was written, to tell our own file from anyone else's."""

    def __init__(self, name: str, journal_path: str, overwrite: bool) -> None:
        self.name = name
        self._path = Path(name).resolve()  # a symbolic link stays one
        self._journal_path, self._overwrite = journal_path, overwrite
        # The same name each time, so that what a killed run leaves is cleared by the next.
        job = hashlib.sha256(os.fsencode(os.path.realpath(journal_path) + str(self._path))).hexdigest()
        self._draft_tag = job[:12]
        if not self._path.parent.is_dir():
            raise ConfigError(f"cannot write {name}: there is no folder {self._path.parent}")

    def check_before_journal(self) -> None:
        """What can be refused before a journal is made."""
        if not os.path.exists(self._journal_path):
            self._require_ours([])

    def partial(self) -> "OutputFile":
        """Where a run's rows go if they must not replace this file: `out.partial.csv` for `out.csv`."""
        stem = FileName.of(self.name).stem
        return OutputFile(f"{stem}.partial{self.name[len(stem) :]}", self._journal_path, False)

    def digest(self) -> str | None:
        """None if the file is absent or empty."""
        with _writing(self.name):
            if not (self._path.exists() and self._path.stat().st_size):
                return None
            with self._path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()

    def _require_ours(self, written: list[str]) -> list[str]:
        """The digest of the file, if there is one and it is ours."""
        if (digest := self.digest()) is None:
            return []
        if digest not in written and not self._overwrite:
            why = (
                "has changed since this job wrote it" if written else "exists, and this job did not write it"
            )
            raise ConfigError(f"{self.name} {why}. Move it, name another output, or pass --overwrite")
        return [digest] if digest in written else []

    async def check(self, journal: SQLiteJournal) -> None:
        written = await journal.note(_WRITTEN_NOTE) or {}
        self._require_ours(written.get(self._path.name, []))
        if self._path.exists() and not os.access(self._path, os.W_OK):
            raise ConfigError(f"cannot write {self.name}: it is read-only")
        with _writing(self.name):
            tempfile.TemporaryFile(dir=self._path.parent).close()

    async def holds_more(self, done: int, journal: SQLiteJournal) -> bool:
        """It has more finished rows than that, or may have, and the user has not said to overwrite it."""
        if self._overwrite or (digest := self.digest()) is None:
            return False
        counts = await journal.note(_DONE_NOTE) or {}
        return bool(counts.get(self._path.name, {}).get(digest, done + 1) > done)

    async def remove_if_ours(self, journal: SQLiteJournal) -> None:
        written = (await journal.note(_WRITTEN_NOTE) or {}).get(self._path.name)
        with suppress(OSError, ConfigError):
            if written and self.digest() in written:
                os.unlink(self.name)

    async def replace(self, pages: AsyncIterable[bytes], done: int, journal: SQLiteJournal) -> str:
        """`done` is how many of the rows are. Returns the new digest."""
        digest, name = hashlib.sha256(), self._path.name
        with _writing(self.name), replacing(self._path, tag=self._draft_tag) as draft:
            async for page in pages:
                digest.update(page)
                draft.write(page)
            written = await journal.note(_WRITTEN_NOTE) or {}
            # Both the old and the new are ours, since a crash may come on either side of the rename.
            ours = [*self._require_ours(written.get(name, [])), digest.hexdigest()]
            counts = await journal.note(_DONE_NOTE) or {}
            known = {each: count for each, count in counts.get(name, {}).items() if each in ours}
            counts[name] = known | {ours[-1]: done}
            await journal.write_notes({_WRITTEN_NOTE: written | {name: ours}, _DONE_NOTE: counts})
        return digest.hexdigest()


def open_output(
    name: str | None, input: str | None, store: str | None, overwrite: bool, stack: ExitStack
) -> OutputFile | OutputStream:
    if name is None or _is(name, 1):
        sys.stdout.flush()
        raw = getattr(sys.stdout.buffer, "raw", sys.stdout.buffer)
        return OutputStream("standard output", raw, in_order=name is not None)
    if os.path.isdir(name) or not os.path.basename(name):
        raise ConfigError(f"cannot write {name!r}: the output must be a file, not a folder")
    is_descriptor = _is(name, 2) or _is(os.path.dirname(name), "/dev/fd")
    if is_descriptor or (os.path.exists(name) and not stat.S_ISREG(os.stat(name).st_mode)):
        with _writing(name):
            return OutputStream(name, stack.enter_context(open(name, "ab", buffering=0)))
    if input and _is(name, 0 if input == "-" else input):
        raise ConfigError(f"{name} is the input, which is never replaced. Name another file")
    if store and _is(name, store):
        raise ConfigError(f"{name} cannot be both the output and the journal")
    return OutputFile(name, store or default_journal(name), overwrite)
