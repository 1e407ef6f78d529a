"""Streams that are submitted by id: run in this process, or by workers on many machines."""

from typing import TYPE_CHECKING

from ..runtime.lazy import lazy_names
from .service import BacklogFull, IdConflict, Job, Service, WorkerInfo

if TYPE_CHECKING:
    from .local import LocalService
    from .remote import RedisService as RedisService
    from .worker import Worker as Worker
else:  # the last two need the `workers` extra, so `import *` leaves them out
    __getattr__ = lazy_names(
        __name__, {"local": "LocalService", "remote": "RedisService", "worker": "Worker"}
    )

__all__ = ["BacklogFull", "IdConflict", "Job", "LocalService", "Service", "WorkerInfo"]
