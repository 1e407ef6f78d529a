"""What has been seen so far, as hashes in flat arrays: a dict of it would be most of a big job's memory."""

from array import array


class HashTable:
    """An open-addressed table from the hash of a key's text to a number. 0 marks an empty slot."""

    def __init__(self) -> None:
        self._hashes = array("q", [0]) * 1024
        self._numbers = array("I", [0]) * 1024
        self.count = 0

    def _slot(self, hashed: int) -> int:
        numbers = self._numbers
        mask = len(numbers) - 1
        slot = hashed & mask
        while numbers[slot] and self._hashes[slot] != hashed:
            slot = (slot + 1) & mask
        return slot

    def __contains__(self, key: object) -> bool:
        return bool(self._numbers[self._slot(hash(str(key)))])

    def add(self, key: object, number: int) -> int:
        """The number that `key` already has, or 0 if it is new. `7` and `"7"` are one key."""
        hashed = hash(str(key))
        slot = self._slot(hashed)
        if earlier := self._numbers[slot]:
            return earlier
        self._hashes[slot], self._numbers[slot] = hashed, number
        self.count += 1
        if self.count * 5 > len(self._numbers) * 4:
            self._grow()
        return 0

    def increment(self, key: str) -> int:
        """How often `key` has come, this time included."""
        if earlier := self.add(key, 1):
            self._numbers[self._slot(hash(key))] += 1
        return earlier + 1

    def _grow(self) -> None:
        entries = zip(self._hashes, self._numbers, strict=True)
        size = len(self._numbers) * 2
        self._hashes, self._numbers = array("q", [0]) * size, array("I", [0]) * size
        for hashed, number in entries:
            if number:
                slot = self._slot(hashed)
                self._hashes[slot], self._numbers[slot] = hashed, number
