"""Decisions about retrying, timing out and pacing. Nothing here does I/O."""

from .limits import Limits
from .retry import Retry
from .timeouts import Timeouts

__all__ = ["Limits", "Retry", "Timeouts"]
