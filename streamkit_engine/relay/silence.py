"""Keep a caller from giving up on a streamed reply that is slow, held or being healed."""

import asyncio
from collections.abc import Callable

from .call import Caller

QUIET = 10.0
"""Seconds of silence after which the caller gets an empty event, or up to half as many again."""
_WHILE_REFUSED = 2  # times as long the status line is held, which covers the default number of attempts
_SHARE_OF_PATIENCE = 0.4


class Silence:
    """Calls `speak` whenever the caller has heard nothing for long, until it is stopped.

    Args:
        patience: The caller's own time limit, if it is known.
        is_refused: Whether a refusal may yet be the last word, and should keep its status.
    """

    __slots__ = ("_caller", "_is_refused", "_looks", "_patience", "_speak", "_timer")

    def __init__(
        self,
        caller: Caller,
        patience: float | None,
        speak: Callable[[], None],
        is_refused: Callable[[], bool],
    ) -> None:
        self._caller, self._patience, self._speak, self._is_refused = caller, patience, speak, is_refused
        self._looks = 0  # in a row, that found silence
        self._wait()

    @property
    def _interval(self) -> float:
        return min(QUIET, self._patience * _SHARE_OF_PATIENCE if self._patience else QUIET) / 2

    def _wait(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(self._interval, self._look)

    def _look(self) -> None:
        caller = self._caller
        self._looks = 0 if caller.spoke or caller.behind else self._looks + 1
        if self._looks >= 2 * (_WHILE_REFUSED if self._is_refused() else 1):
            self._speak()
            self._looks = 0
        caller.spoke = False
        self._wait()

    def stop(self) -> None:
        self._timer.cancel()
