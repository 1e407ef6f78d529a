"""Durable records of streams, for `StreamQueue(journal=...)`."""

from importlib import import_module
from typing import TYPE_CHECKING

from ..queue.journal import Claim, Entry, Journal
from .sqlite import SQLiteJournal
from .store import Record, Store, Summary

if TYPE_CHECKING:
    from .redis import RedisJournal as RedisJournal
else:

    def __getattr__(name):
        if name != "RedisJournal":  # which needs the `workers` extra, so `import *` leaves it out
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return import_module(".redis", __name__).RedisJournal


__all__ = ["Claim", "Entry", "Journal", "Record", "SQLiteJournal", "Store", "Summary"]
