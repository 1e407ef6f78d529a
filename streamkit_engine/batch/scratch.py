"""The journal of a job that was given no `store`. It lasts until the job's rows have been handed over.

Its name is a digest of all that is asked, so after an interrupt or a crash the same call finds it again.
It may be left behind for good, so it holds no prompts.
"""

import hashlib
import os
import stat
import tempfile
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ..errors import JournalError
from ..journal.sqlite_file import has_writer
from .items import Model

_taken: set[Path] = set()
_taking = threading.Lock()


def _folder() -> Path:
    user = os.getuid() if hasattr(os, "getuid") else None  # on Windows, each user has a temporary folder
    folder = Path(tempfile.gettempdir(), f"streamkit-{'jobs' if user is None else user}")
    folder.mkdir(0o700, exist_ok=True)
    status = folder.lstat()
    if user is not None and (status.st_uid != user or stat.S_IMODE(status.st_mode) & 0o077):
        raise JournalError(
            f"others can reach {folder}, so no journal is kept there. Remove it, or pass store="
        )
    return folder


class Scratch:
    def __init__(self, models: Sequence[Model]) -> None:
        self._models = models
        self.path: Path | None = None

    def take(self, requests: str) -> str:
        """Equal jobs that run at the same time are separate samples, and get a journal each."""
        name = hashlib.sha256(f"{requests}{self._models}".encode()).hexdigest()[:24]
        with _taking:
            number = 1
            while (path := _folder() / f"{name}-{number}.journal") in _taken or has_writer(str(path)):
                number += 1
            _taken.add(path)
        self.path = path
        return str(path)

    def release(self, *, keep: bool) -> None:
        if self.path:
            with suppress(OSError):
                if not keep:
                    self.path.unlink()
            _taken.discard(self.path)
