"""One call for all the tasks that ask at about the same time."""

from collections.abc import Awaitable, Callable, Hashable, Sequence
from itertools import islice
from typing import Generic, TypeVar

import anyio
import anyio.lowlevel

from .tasks import Signal

Question = TypeVar("Question")
Answer = TypeVar("Answer")


class _Pending(Signal, Generic[Question, Answer]):
    question: Question
    answer: Answer
    failure: Exception | None


class Batcher(Generic[Question, Answer]):
    """The call is made by `run`, in a task of its own, so an asker may be cancelled at any point.

    `answer` gives one answer for each question, in order; what it raises is raised in each asker. Once
    `run` has ended, askers get `closed`.
    """

    def __init__(
        self,
        answer: Callable[[Sequence[Question]], Awaitable[Sequence[Answer]]],
        closed: Exception,
        *,
        most: int | None = None,
    ) -> None:
        self._answer, self._closed, self._most = answer, closed, most
        self._waiting: dict[Hashable, _Pending[Question, Answer]] = {}
        self._asked = Signal()
        self._open = True

    async def ask(self, question: Question, key: Hashable = None) -> Answer:
        """Those who ask under one key (by default, the question) share the latest one's answer."""
        await anyio.lowlevel.checkpoint_if_cancelled()  # or it would displace its successor's question
        if not self._open:
            raise self._closed
        pending = self._waiting.setdefault(question if key is None else key, _Pending())
        pending.question, pending.failure = question, self._closed
        self._asked.notify()
        await pending.wait()
        if pending.failure:
            raise pending.failure
        return pending.answer

    def close(self) -> None:
        """Have `run` return once the call that is under way has."""
        self._open = False
        self._asked.notify()

    async def run(self) -> None:
        try:
            while self._open:
                await (self._answer_some() if self._waiting else self._asked.wait())
        finally:
            self._open = False
            for pending in self._waiting.values():
                pending.notify()

    async def _answer_some(self) -> None:
        await anyio.lowlevel.checkpoint()  # let them gather
        some = [self._waiting.pop(key) for key in list(islice(self._waiting, self._most))]
        try:
            answers = await self._answer([pending.question for pending in some])
            for pending, answer in zip(some, answers, strict=True):
                pending.answer, pending.failure = answer, None
        except Exception as error:
            for pending in some:
                pending.failure = error
        finally:
            for pending in some:
                pending.notify()
