"""Where a stream stands."""

from enum import StrEnum


class Status(StrEnum):
    PENDING = "pending"
    STREAMING = "streaming"
    RETRYING = "retrying"
    DONE = "done"
    ERROR = "error"
    ABORTED = "aborted"

    @property
    def finished(self) -> bool:
        return self in ("done", "error", "aborted")
