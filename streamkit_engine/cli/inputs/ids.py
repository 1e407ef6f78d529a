"""The ids seen so far, as hashes in flat arrays: a dict of them would be most of a big job's memory."""

from array import array


class SeenIds:
    """An open-addressed table from an id's hash to its line. Line 0 marks an empty slot."""

    def __init__(self) -> None:
        self._hashes = array("q", [0]) * 1024
        self._lines = array("I", [0]) * 1024
        self.count = 0

    def _slot(self, hashed: int) -> int:
        lines = self._lines
        mask = len(lines) - 1
        slot = hashed & mask
        while lines[slot] and self._hashes[slot] != hashed:
            slot = (slot + 1) & mask
        return slot

    def __contains__(self, id: object) -> bool:
        return bool(self._lines[self._slot(hash(str(id)))])

    def add(self, id: object, line: int) -> int:
        """The line on which `id` came before, or 0 if it is new. `7` and `"7"` are one id."""
        hashed = hash(str(id))
        slot = self._slot(hashed)
        if earlier := self._lines[slot]:
            return earlier
        self._hashes[slot], self._lines[slot] = hashed, line
        self.count += 1
        if self.count * 5 > len(self._lines) * 4:
            self._grow()
        return 0

    def _grow(self) -> None:
        entries = zip(self._hashes, self._lines, strict=True)
        size = len(self._lines) * 2
        self._hashes, self._lines = array("q", [0]) * size, array("I", [0]) * size
        for hashed, line in entries:
            if line:
                slot = self._slot(hashed)
                self._hashes[slot], self._lines[slot] = hashed, line
