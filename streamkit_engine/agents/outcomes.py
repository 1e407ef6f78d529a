"""What became of each call, kept in its sink's memo under `call:DIGEST`.

The note is absent until the tool is about to be called. It then holds the intent, and at last the result.
A call that is refused or denied goes straight to its result.
"""

import hashlib
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from ..chunks import ToolResult
from ..messages import UNKNOWN_OUTCOME, ToolCall
from ..resume.memo import Key

NOT_RUN = "The turn ended first, so the tool was not run."


class ToolFailed(Exception):
    """Its message is the call's error, word for word."""


class OutcomeUnknown(Exception):
    """A tool cannot tell whether its call took effect. The message is the cause."""


class Outcome(msgspec.Struct, frozen=True, omit_defaults=True):
    """With `started`, the intent to run: it is stored before the tool is called, until its result is."""

    started: bool = False
    id: str = ""
    result: Any = None
    error: str | None = None
    elapsed: float | None = None


STARTED = Outcome(started=True)


class Call(NamedTuple):
    asked: ToolCall
    """As the provider sent it."""
    id: str
    """Its id in the stream."""
    key: Key[Outcome]


def digest(*parts: Any) -> str:
    return hashlib.blake2b(json.dumps(parts, sort_keys=True).encode(), digest_size=16).hexdigest()


def key_of(call: ToolCall, id: str) -> Key[Outcome]:
    return Key(f"call:{digest(id, call.name, call.args, call.raw_args)}", Outcome)


def outcome_of(result: ToolResult) -> Outcome:
    return Outcome(False, result.id, result.result, result.error, result.elapsed)


def stored_result(memo: Mapping[str, Any], key: Key[Outcome]) -> ToolResult | None:
    stored = key.get(memo) or STARTED
    return None if stored.started else ToolResult(stored.id, stored.result, stored.error, stored.elapsed)


def unknown_outcome(cause: str) -> str:
    return f"{UNKNOWN_OUTCOME}: {cause}, so it may or may not have taken effect."


def interruption(memo: Mapping[str, Any], key: Key[Outcome]) -> str:
    """The error for a call that was stopped before it had a result."""
    return unknown_outcome("the tool was interrupted") if key.name in memo else NOT_RUN
