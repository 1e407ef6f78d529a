"""`Dialect`: what the relay must know of a wire format, beyond what its decoder tells.

A decoder says what a reply means and whether it is whole. The relay passes the provider's own events on, so
it must also know what each one shows the caller, and how to write a few events of its own.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from enum import Enum, auto
from typing import Any, ClassVar, Literal, NamedTuple

import msgspec

from ...runtime.json import encode
from .format import Body, Format

Event = dict[str, Any]
"""The JSON data of one event."""

Skimmer = Callable[[bytes], list[str]]
"""From lines of JSON to their texts. It raises `ValueError` unless each is a plain delta of one place."""


class Role(Enum):
    """What an event is to the caller."""

    IDLE = auto()
    """It says nothing, as a keep-alive does."""
    FRAME = auto()
    """It opens or closes something."""
    CONTENT = auto()
    CALL = auto()
    """It is part of a tool call that the caller would run."""


class Place(NamedTuple):
    """A text that grows by deltas."""

    kind: Literal["text", "reasoning", "refusal"]
    where: Hashable


class Piece(NamedTuple):
    """One delta, and where it stands in its event, so that it can be cut shorter."""

    place: Place
    holder: dict[str, Any]
    key: str

    @property
    def text(self) -> str:
        text: str = self.holder[self.key]
        return text


class Reading(msgspec.Struct):
    """What one event shows."""

    role: Role
    pieces: list[Piece] = []
    facts: list[Any] = []
    """All else that it shows, as values. They are the same for any two replies that the caller cannot tell
    apart, once `Rewriter.align` has seen to the ids."""
    choices: dict[Any, bool] = {}
    """The choices that it speaks of, and whether it ends them. A format with no choices has just 0."""

    def add_piece(self, place: Place, holder: dict[str, Any], key: str) -> None:
        if holder.get(key):
            self.pieces.append(Piece(place, holder, key))
            self.raise_to(Role.CONTENT)

    def add_content(self, fact: Any) -> None:
        self.facts.append(fact)
        self.raise_to(Role.CONTENT)

    def raise_to(self, role: Role) -> None:
        if self.role is not Role.CALL:
            self.role = role

    @property
    def ends(self) -> bool:
        return any(self.choices.values())


class Failure(NamedTuple):
    """An error, to be written in a format's own shape."""

    status: int
    message: str
    code: str | None = None


class Rewriter:
    """Makes the events of a later reply those of the reply that the caller has the start of.

    Args:
        shown: The events shown so far that have facts.
        last: The last event shown, keep-alives aside.
        carried: If the later reply continues the text, the tokens that it was given. None if it starts over.
    """

    def __init__(self, shown: Sequence[Event], last: Event, carried: int | None) -> None:
        self.shown, self.last, self.carried = shown, last, carried
        self.renamed: dict[str, str] = {}
        """For each id that the caller may send back, the id under which the provider has stored it."""

    def align(self, event: Event) -> list[Event]:
        """The event, changed in place to have the first reply's ids, after any that must go before it."""
        raise NotImplementedError

    def number(self, event: Event) -> None:
        """The event is the next that the caller gets."""


class Dialect(ABC):
    """One for each format, in the `relay.py` of its package."""

    format: ClassVar[Format]
    path: ClassVar[re.Pattern[str]]
    """Finds the end of a path that asks for an answer."""
    rewriter: ClassVar[type[Rewriter]]
    names_events: ClassVar[bool] = False
    opens_first: ClassVar[bool] = False
    """Its clients take no event, not even an empty one, before the one that opens the reply."""
    closing: ClassVar[bytes] = b""
    """The event that follows a whole reply, and says nothing else."""
    needs_closing: ClassVar[bool] = False
    """Its clients take a reply without that event for a failure."""

    # Requests. A body is the caller's, so any field may hold anything.

    def model(self, path: str, body: Body) -> str:
        return str(body.get("model") or "")

    def is_streamed(self, path: str, query: str, body: Body) -> bool:
        return bool(body.get("stream"))

    def choices(self, body: Body) -> object:
        """How many answers the request asks for, if it says."""
        return None

    def is_repeatable(self, body: Body) -> bool:
        """Whether asking again may well give the same answer."""
        return body.get("temperature") == 0 or any(body.get(name) is not None for name in _SEEDS)

    @abstractmethod
    def has_effects(self, body: Body) -> bool:
        """Whether the provider does more than answer. A hosted tool that we do not know counts as acting."""

    # Replies.

    @abstractmethod
    def read(self, event: Event) -> Reading:
        """For an event that the decoder has accepted."""

    @abstractmethod
    def skimmer(self, place: Place) -> Skimmer | None:
        """The quick way to read more deltas of `place`, if there is one."""

    def advance(self, event: Event, count: int) -> None:
        """Number a delta as the one that comes `count` events after it."""
        add_to(event, "sequence_number", count)

    def is_plain(self, facts: Sequence[Any]) -> bool:
        """Whether a reply that has shown these facts holds nothing but what a prefill can carry."""
        return not facts

    @abstractmethod
    def events_of(self, whole: Event) -> Iterator[Event]:
        """The stream for a reply that came as one object."""

    # Events of our own. `first` and `last` are the events that the caller has had, if any.

    def write(self, event: Event) -> bytes:
        name = event.get("type") if self.names_events else None
        line = f"event: {name}\n".encode() if isinstance(name, str) and name.isprintable() else b""
        return b"%bdata: %b\n\n" % (line, encode(event))

    @abstractmethod
    def empty_event(self, model: str, last: Event | None) -> Event:
        """One that changes nothing, but that clients count as a sign of life."""

    @abstractmethod
    def error_body(self, failure: Failure) -> Event: ...

    def error_events(self, failure: Failure, first: Event | None, last: Event | None) -> list[Event]:
        return [self.error_body(failure)]


_SEEDS = "seed", "random_seed"


def objects(value: Any) -> list[dict[str, Any]]:
    """The objects in what should be a list of them."""
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def add_to(counts: Any, name: str, amount: int) -> None:
    """Correct a count in a usage report, if it is there."""
    if isinstance(counts, dict) and type(counts.get(name)) is int:
        counts[name] = max(counts[name] + amount, 0)
