"""A conversation: turns in order, one running at a time."""

import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, nullcontext
from pathlib import Path
from typing import Any, Literal, Self

import anyio
import msgspec

from ..chunks import Done
from ..errors import ConfigError
from ..messages import Message
from ..queue import Stream, StreamQueue, Update
from ..resume.source import Sink, Source
from ..runtime.files import replacing
from ..runtime.json import encodable, snapshot
from ..state import StreamState
from .agent import Agent
from .history import sendable
from .run import Model
from .steps import transcript


class _Turn(msgspec.Struct):
    prompt: str
    replies: list[Message] = []


class _File(msgspec.Struct):
    version: Literal[1]
    turns: list[_Turn]


class _Reply(Source):
    """Keeps hold of its run's sink, where a tool that returns after an abort still leaves its result."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self.model = source.model
        self.sink: Sink | None = None

    async def run(self, sink: Sink) -> None:
        self.sink = sink
        await self._source.run(sink)

    def message(self, state: StreamState) -> Message:
        return self._source.message(state)

    def output(self, done: Done) -> Any:
        return self._source.output(done)


class Chat(anyio.AsyncContextManagerMixin):
    """A conversation that keeps its history. Use it with `async with`; leaving waits for the running turn.

    Args:
        llm: A `Client` or an `Agent`. An agent's MCP servers are started, unless it has been entered.
        on_flush: Called once a tick with what the running turn has gained, as for a `StreamQueue`.
        params: Go into each request, as for `Agent.source`.
    """

    def __init__(
        self, llm: Model, *, on_flush: Callable[[list[Update]], object] | None = None, **params: Any
    ) -> None:
        self._agent = llm if isinstance(llm, Agent) else Agent(llm)
        self._params = snapshot(params)
        self._queue = StreamQueue(None, on_flush=on_flush)
        self._turns: list[tuple[_Turn, _Reply | None]] = []
        self.stream: Stream | None = None
        """The latest turn's stream."""

    @asynccontextmanager
    async def __asynccontextmanager__(self) -> AsyncIterator[Self]:
        async with nullcontext() if self._agent.ready else self._agent, self._queue:
            yield self

    @property
    def messages(self) -> list[Message]:
        """The history as it stands, with the text of aborted and running turns."""
        return _messages(self._snapshot())

    def _snapshot(self) -> list[_Turn]:
        return [
            _Turn(turn.prompt, transcript(reply.sink)) if reply and reply.sink else turn
            for turn, reply in self._turns
        ]

    def send(self, text: str) -> Stream:
        """Start a turn. One that is running is aborted, and keeps what it has so far."""
        if not (isinstance(text, str) and text.strip()):
            raise ConfigError("a message must be some text")
        return self._start(_Turn(encodable(text)), kept=len(self._turns))

    def _start(self, turn: _Turn, *, kept: int) -> Stream:
        self.abort()
        messages = sendable(_messages([*self._snapshot()[:kept], turn]))
        reply = _Reply(self._agent.source(messages, **self._params))
        self.stream = self._queue.enqueue(reply)
        self._turns[kept:] = [(turn, reply)]
        return self.stream

    def abort(self) -> None:
        """Stop the running turn, if there is one. Its text so far stays in the history."""
        if self.stream:
            self.stream.abort()

    def regenerate(self) -> Stream:
        """Drop the last answer and ask again. It is a new run, so the model may call its tools again."""
        if not self._turns:
            raise ConfigError("there is no message to answer again")
        turn, _ = self._turns[-1]
        return self._start(_Turn(turn.prompt), kept=len(self._turns) - 1)

    def reset(self) -> None:
        """Stop the running turn, and clear the history."""
        self.abort()
        self._turns, self.stream = [], None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the history as JSON. The file is replaced whole or not at all, and is private."""
        with replacing(Path(path), private=True) as file:
            file.write(msgspec.json.format(msgspec.json.encode(_File(1, self._snapshot()))))

    def load(self, path: str | os.PathLike[str]) -> None:
        """Replace the history with a saved one."""
        try:
            saved = msgspec.json.decode(Path(path).read_text("utf-8-sig"), type=_File)
        except ValueError as error:
            raise ConfigError(f"{path} is not a chat that this version can read: {error}") from None
        self.reset()
        self._turns = [(turn, None) for turn in saved.turns]


def _messages(turns: list[_Turn]) -> list[Message]:
    return [message for turn in turns for message in (Message("user", turn.prompt), *turn.replies)]
