"""Close whatever a source turns out to be, even while the task is being cancelled."""

from collections.abc import AsyncGenerator
from contextlib import suppress
from inspect import isawaitable
from typing import Any

import anyio

_CLOSE_SECONDS = 5


class ClosesLikeGenerator:
    """Its `aclose()` closes a generator, so it must not be shielded either."""

    __slots__ = ()


async def close_source(source: Any) -> None:
    """Call `aclose()` or `close()`, if there is one."""
    if isinstance(source, AsyncGenerator | ClosesLikeGenerator):
        # A generator may hold a cancel scope across its yield, and a new one around it would misnest.
        await source.aclose()  # type: ignore[union-attr]
    elif close := getattr(source, "aclose", None) or getattr(source, "close", None):
        # A connection that fails to close must not hide the answer, or the error that came first.
        with anyio.move_on_after(_CLOSE_SECONDS, shield=True), suppress(Exception):
            if isawaitable(closing := close()):
                await closing
