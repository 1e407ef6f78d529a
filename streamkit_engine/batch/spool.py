"""Values kept for later, a page at a time: in memory while they are few, and then in a temporary file."""

import pickle
import tempfile
import threading
import weakref
from bisect import bisect_right
from collections.abc import Iterator
from typing import Generic, TypeVar

from ..errors import ConfigError

T = TypeVar("T")

_IN_MEMORY = 2**23


class Spool(Generic[T]):
    """The file has no name, so nothing is left of it however the process ends."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115
        self.close = weakref.finalize(self, self._file.close)
        self._lock = threading.Lock()
        self._offsets: list[int] = []
        self._starts = [0]
        self._in_hand: tuple[int, list[T]] = (-1, [])

    def __len__(self) -> int:
        return self._starts[-1]

    @property
    def page_count(self) -> int:
        return len(self._offsets)

    def _write(self, page: list[T]) -> int:
        offset = self._file.seek(0, 2)
        try:
            pickle.dump(page, self._file)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise ConfigError(f"a row holds a value that cannot be copied: {error}") from None
        return offset

    def add(self, page: list[T]) -> None:
        self._offsets.append(self._write(page))
        self._starts.append(len(self) + len(page))

    def replace(self, number: int, page: list[T]) -> None:
        """With a page of the same length."""
        self._offsets[number] = self._write(page)

    def page(self, number: int) -> list[T]:
        with self._lock:
            self._file.seek(self._offsets[number])
            page: list[T] = pickle.load(self._file)
        return page

    def pages(self) -> Iterator[list[T]]:
        return map(self.page, range(self.page_count))

    def at(self, index: int) -> T:
        number, in_hand = bisect_right(self._starts, index) - 1, self._in_hand
        if in_hand[0] != number:
            self._in_hand = in_hand = number, self.page(number)
        return in_hand[1][index - self._starts[number]]
