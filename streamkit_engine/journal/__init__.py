"""Durable records of streams, for `StreamQueue(journal=...)`."""

from typing import TYPE_CHECKING

from ..queue.journal import Claim, Entry, Journal
from ..runtime.lazy import lazy_names
from .sqlite import SQLiteJournal
from .sqlite_salvage import Salvage
from .store import Record, Store, Summary

if TYPE_CHECKING:
    from .redis import RedisJournal as RedisJournal
else:  # it needs the `workers` extra, so `import *` leaves it out
    __getattr__ = lazy_names(__name__, {"redis": "RedisJournal"})

__all__ = ["Claim", "Entry", "Journal", "Record", "SQLiteJournal", "Salvage", "Store", "Summary"]
