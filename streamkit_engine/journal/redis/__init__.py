"""The journal on Redis or Valkey. journal.lua describes the keys."""

from .journal import RedisJournal

__all__ = ["RedisJournal"]
