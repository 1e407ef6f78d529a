"""`StreamQueue`, `Stream` and the shared tick."""

from ..resume.ledger import AttemptRecord
from .budget import Budget
from .queue import StreamQueue, open_stream
from .statistics import Percentiles, Statistics
from .stream import Result, Stream, Update

__all__ = [
    "AttemptRecord",
    "Budget",
    "Percentiles",
    "Result",
    "Statistics",
    "Stream",
    "StreamQueue",
    "Update",
    "open_stream",
]
