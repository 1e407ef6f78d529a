"""Streams that are submitted by id: run in this process, or by workers on many machines."""

from importlib import import_module
from typing import TYPE_CHECKING

from .service import IdConflict, Job, Service, WorkerInfo

# The last two need the `workers` extra, so `import *` leaves them out.
_LAZY = {"LocalService": "local", "RedisService": "remote", "Worker": "worker"}

if TYPE_CHECKING:
    from .local import LocalService
    from .remote import RedisService as RedisService
    from .worker import Worker as Worker
else:

    def __getattr__(name):
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f".{_LAZY[name]}", __name__), name)


__all__ = ["IdConflict", "Job", "LocalService", "Service", "WorkerInfo"]
