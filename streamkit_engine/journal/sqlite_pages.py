"""The rows of a damaged SQLite file, read straight from its pages (https://sqlite.org/fileformat2.html).

SQLite finds rows through its schema and its trees, so one bad bit near a root hides them all. This looks at
every page alone. Whatever it yields may be wrong, and must be checked by the caller.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Any

PAGE = 4096
_TABLE_LEAF = 13
_MOST_IN_PAGE = PAGE - 35
_LEAST_IN_PAGE = (PAGE - 12) * 32 // 255 - 23
_INTEGER_SIZES = (0, 1, 2, 3, 4, 6, 8)
_UNREADABLE = (IndexError, ValueError)


class Pages:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._count = -(-os.fstat(file.fileno()).st_size // PAGE)

    def _page(self, number: int) -> bytes:
        if not 1 <= number <= self._count:
            raise IndexError(number)
        self._file.seek((number - 1) * PAGE)
        return self._file.read(PAGE)

    def rows(self) -> Iterator[tuple[int, list[Any]]]:
        """The rowid and the values of each readable row, of whatever table."""
        free = self._free_pages()
        for number in range(2, self._count + 1):
            page = self._page(number)
            # A page whose type is the bit that flipped still has its rows.
            if number in free or (page[0] ^ _TABLE_LEAF).bit_count() > 1:
                continue
            cells = min(int.from_bytes(page[3:5]), PAGE // 4)
            for pointer in range(8, 8 + 2 * cells, 2):
                try:
                    row = self._row(page, int.from_bytes(page[pointer : pointer + 2]))
                except _UNREADABLE:
                    continue
                yield row

    def _free_pages(self) -> set[int]:
        """They may still hold rows that were replaced."""
        free: set[int] = set()
        header = self._page(1)
        trunk = int.from_bytes(header[32:36]) if any(header[36:40]) else 0
        with suppress(IndexError):
            while trunk and trunk not in free:
                page = self._page(trunk)
                leaves = page[8 : 8 + 4 * int.from_bytes(page[4:8])]
                free.update([trunk], (int.from_bytes(leaves[at : at + 4]) for at in range(0, len(leaves), 4)))
                trunk = int.from_bytes(page[:4])
        return free

    def _row(self, page: bytes, at: int) -> tuple[int, list[Any]]:
        size, at = _varint(page, at)
        rowid, at = _varint(page, at)
        if size <= _MOST_IN_PAGE:
            return rowid, _values(page[at : at + size])
        in_page = _LEAST_IN_PAGE + (size - _LEAST_IN_PAGE) % (PAGE - 4)
        end = at + (in_page if in_page <= _MOST_IN_PAGE else _LEAST_IN_PAGE)
        payload, following, seen = bytearray(page[at:end]), int.from_bytes(page[end : end + 4]), set()
        while len(payload) < size and following not in seen:
            seen.add(following)
            overflow = self._page(following)
            payload += overflow[4:]
            following = int.from_bytes(overflow[:4])
        return rowid, _values(bytes(payload[:size]))


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """A number of up to 56 bits, which is all that we store, and where it ends."""
    number = 0
    for place in range(at, at + 8):
        number = number << 7 | data[place] & 0x7F
        if data[place] < 0x80:
            return number, place + 1
    raise ValueError("too long a number")


def _values(record: bytes) -> list[Any]:
    start, at = _varint(record, 0)
    header_end = start
    values: list[Any] = []
    while at < header_end:
        kind, at = _varint(record, at)
        if kind in (8, 9):
            values.append(kind - 8)
            continue
        size = (kind - 12) // 2 if kind >= 12 else _INTEGER_SIZES[kind]
        data = record[start : start + size]
        start += size
        if kind >= 12:
            values.append(data.decode() if kind % 2 else data)
        else:
            values.append(int.from_bytes(data) if kind else None)
    return values
