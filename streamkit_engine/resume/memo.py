"""A stream's memo: the notes that its source needs in order to carry on after a crash.

A journal stores the memo as JSON data under the keys' names, so the names are a stored format.
"""

from collections.abc import Mapping
from typing import Any, Generic, TypeVar

import msgspec

T = TypeVar("T")

Memo = dict[str, Any]
"""A value is of its key's type if this process remembered it, and JSON data if a journal gave it back."""


class Key(msgspec.Struct, Generic[T], frozen=True):
    """The name and the type of one note. `Sink.remember` writes it."""

    name: str
    type: type[T]

    def get(self, memo: Mapping[str, Any]) -> T | None:
        value = memo.get(self.name)
        return value if value is None or type(value) is self.type else msgspec.convert(value, self.type)
