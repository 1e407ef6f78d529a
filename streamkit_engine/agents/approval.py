"""Waiting for a person's yes or no. From anywhere, it is `tell(approval_key(id), decision(...))`."""

from collections.abc import Iterable
from typing import Any

from ..queue.approval import approval_key
from ..resume.source import Sink
from ..runtime.tasks import task_group


async def any_decision(sink: Sink, ids: Iterable[str]) -> None:
    """Wait until one of these approvals has been answered."""

    async def wait(id: str) -> None:
        await sink.receive(approval_key(id))
        group.cancel_scope.cancel()

    async with task_group() as group:
        for id in ids:
            group.start_soon(wait, id)


def denial(answer: Any) -> str | None:
    """What the model is told, unless the answer is a plain yes."""
    answer = answer if isinstance(answer, dict) else {}
    if answer.get("approved") is True:
        return None
    return "The user denied this call" + (f": {answer['reason']}" if answer.get("reason") else ".")
