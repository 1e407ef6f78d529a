"""A place in a long Gemini reply from which a new request can go on."""

from typing import Any

import msgspec


class Checkpoint(msgspec.Struct, frozen=True, omit_defaults=True):
    """A `continuationToken`, and what of the reply came before it. A journal stores it as JSON."""

    token: str
    """To send as the `continuationToken` of a request that is otherwise the same."""
    text: int = 0
    """How many characters of the text came before it."""
    reasoning: int = 0
    """How many characters of the reasoning did."""
    parts: list[dict[str, Any]] = []
    """The turn's parts up to here. Each `text` is only a length, since the stream holds the text itself."""
    sources: list[dict[str, Any]] = []
    in_call: bool = False
    """The arguments of the last function call were still arriving."""
