"""The faults that the simulator can commit, by name."""

from dataclasses import KW_ONLY, dataclass
from enum import StrEnum, auto
from typing import TypeAlias


class FaultKind(StrEnum):
    """The name of a fault. Its lower-case string will do as well; docs/testing.md describes each."""

    # Part of the reply, then:
    RESET = auto()
    CLOSE = auto()
    EOF = auto()
    EOF_IN_EVENT = auto()
    BARE_DONE = auto()
    CUT_TOOL_CALL = auto()
    STALL = auto()
    SILENT_STALL = auto()
    LATE_ERROR = auto()
    DIFFERENT_RETRY = auto()
    SHORTER_RETRY = auto()

    # Instead of a stream:
    HTML_BODY = auto()
    EMPTY_BODY = auto()
    ERROR_BODY = auto()
    NOT_STREAMED = auto()
    STALE_CONNECTION = auto()
    REDIRECT = auto()
    STATUS = auto()
    QUOTA = auto()

    # The whole reply, oddly delivered:
    LINGER = auto()
    LINGER_WITHOUT_DONE = auto()
    CR = auto()
    CRLF = auto()
    BOM = auto()
    NO_SPACE = auto()
    MULTILINE_DATA = auto()
    COMMENTS = auto()
    UNKNOWN_EVENTS = auto()
    GZIP = auto()
    SPLIT_BYTES = auto()
    SPLIT_SURROGATES = auto()

    # The whole reply, with odd tool fragments (OpenAI Chat only):
    TOOL_NO_INDEX = auto()
    TOOL_INDEX_ZERO = auto()
    TOOL_INDEX_TWICE = auto()
    TOOL_INDEX_FROM_ONE = auto()
    TOOL_NO_ID = auto()
    TOOL_EMPTY_ID = auto()
    TOOL_REPEATED_NAME = auto()
    TOOL_FINISH_STOP = auto()
    TOOL_NULL_ARGUMENTS = auto()
    TOOL_EMPTY_ARGUMENTS = auto()

    @classmethod
    def _missing_(cls, value: object) -> None:
        raise ValueError(f"unknown fault {value!r}; choose from {', '.join(cls)}")


_KINDS = list(FaultKind)
CUTS = frozenset(_KINDS[: _KINDS.index(FaultKind.HTML_BODY)])
QUIRKS = frozenset(_KINDS[_KINDS.index(FaultKind.LINGER) :])


@dataclass(frozen=True)
class Fault:
    """A fault with its details."""

    kind: FaultKind | str
    _: KW_ONLY
    after: int | None = None
    """Tokens that this attempt sends before a cut, stall or late error. By default, half."""
    status: int | None = None
    retry_after: float | None = None
    seconds: float | None = None
    """How long a stall lasts before the reply goes on. By default, for ever."""
    location: str | None = None
    """Where a redirect points. By default, at the same URL."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "kind", FaultKind(self.kind))
        if self.status is not None and not 300 <= self.status <= 599:
            raise ValueError(f"a fault's status must be from 300 to 599, not {self.status}")
        for name in ("after", "retry_after", "seconds"):
            if (getattr(self, name) or 0) < 0:
                raise ValueError(f"a fault's {name} must not be negative")


FaultLike: TypeAlias = Fault | str | int
"""A fault, the name of one, or an HTTP status."""


def as_fault(fault: FaultLike) -> Fault:
    if isinstance(fault, Fault):
        return fault
    if isinstance(fault, int) or (isinstance(fault, str) and fault.isdecimal()):
        return Fault(FaultKind.STATUS, status=int(fault))
    return Fault(fault)


RETRYABLE: tuple[FaultLike, ...] = (
    FaultKind.RESET,
    FaultKind.CLOSE,
    FaultKind.EOF,
    FaultKind.EOF_IN_EVENT,
    FaultKind.BARE_DONE,
    FaultKind.LATE_ERROR,
    FaultKind.STALE_CONNECTION,
    Fault(FaultKind.STATUS, status=429, retry_after=0.2),
    Fault(FaultKind.STATUS, status=500),
    Fault(FaultKind.STATUS, status=503, retry_after=0.2),
)
"""Faults that a client notices at once and that a retry mends."""
