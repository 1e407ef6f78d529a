"""Replace a file whole or not at all."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO


@contextmanager
def replacing(path: Path, *, tag: str | None = None, private: bool = False) -> Iterator[IO[bytes]]:
    """A draft that takes the place of `path` if the block ends well. A symbolic link stays one.

    Writers with the same `tag` use the same draft, so each clears what a killed one has left. The new file
    has the old one's permissions or, if `private`, only its owner's.
    """
    path = path.resolve()
    draft = path.with_name(f".streamkit-{tag or os.urandom(6).hex()}.tmp")
    mode = 0o600 if private else 0o666
    try:
        draft.unlink(missing_ok=True)
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            if not private:
                with suppress(OSError):
                    shutil.copymode(path, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    finally:
        with suppress(OSError):
            draft.unlink()
