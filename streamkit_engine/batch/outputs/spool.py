"""Rows kept for later, a page at a time: in memory while they are few, and then in a temporary file."""

import pickle
import tempfile
import threading
import weakref
from bisect import bisect_right
from collections.abc import Iterator

from .shape import Fields

_IN_MEMORY = 2**23


class Spool:
    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._lock = threading.Lock()
        self._offsets: list[int] = []
        self._starts = [0]
        self._in_hand: tuple[int, list[Fields]] = (-1, [])

    def __len__(self) -> int:
        return self._starts[-1]

    def add(self, rows: list[Fields]) -> None:
        self._offsets.append(self._file.seek(0, 2))
        pickle.dump(rows, self._file)
        self._starts.append(len(self) + len(rows))

    def _page(self, number: int) -> list[Fields]:
        with self._lock:
            self._file.seek(self._offsets[number])
            rows: list[Fields] = pickle.load(self._file)
        return rows

    def pages(self) -> Iterator[list[Fields]]:
        return map(self._page, range(len(self._offsets)))

    def row(self, index: int) -> Fields:
        number, in_hand = bisect_right(self._starts, index) - 1, self._in_hand
        if in_hand[0] != number:
            self._in_hand = in_hand = number, self._page(number)
        return in_hand[1][index - self._starts[number]]
