"""`SyncClient`: a `Client` on an event loop in a background thread."""

import threading
import weakref
from collections import deque
from collections.abc import Awaitable, Callable, Generator, Iterable, Sequence
from contextlib import AsyncExitStack
from queue import Empty, SimpleQueue
from types import TracebackType
from typing import Any, Literal, Self, TypeVar, overload

from ..agents import Agent
from ..agents.agent import Prompt
from ..agents.output import checked_source
from ..agents.toolbox import marked_for_approval
from ..batch.api import Call
from ..batch.estimate import Estimate
from ..batch.report import Progress
from ..batch.results import Batch
from ..chunks import Chunk
from ..errors import ConfigError
from ..providers import Client
from ..queue import Result, open_stream
from ..runtime.loop import POLL, Loop
from .progress import Bar, choose_bar

T = TypeVar("T")


class SyncClient:
    """A model to ask from ordinary code. Any number of threads may use it at once, and so may a notebook.

    `close` it, or use it with `with`. If you do neither, it closes when it is collected or Python exits.

    Args:
        model: `preset:name`, such as `openai:gpt-6.1-sol`, `vllm:my-model` or `sim:flaky`.
        options: Any that `Client` takes, such as `base_url`, `api_key`, `rpm` and `fallback`.
    """

    def __init__(self, model: str, **options: Any) -> None:
        self.model = model
        """The `preset:name` that it asks."""
        self._options = options
        self._client = Client(model, **options)
        self._loop: Loop | None = None
        self._starting = threading.Lock()
        self._closed = False

    def __repr__(self) -> str:
        return f"SyncClient({self.model!r})"

    def __enter__(self) -> Self:
        self._running()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()

    def close(self) -> None:
        """Close its connections and end its thread. Calls that other threads are making raise `Aborted`."""
        with self._starting:
            self._closed = True
        if self._loop:
            self._loop.close()

    def _running(self) -> Loop:
        with self._starting:
            if self._closed:
                raise RuntimeError("the SyncClient has been closed")
            if self._loop and self._loop.is_inherited:
                self._client, self._loop = Client(self.model, **self._options), None
            if self._loop is None:
                self._loop = Loop(self._client)
                weakref.finalize(self, self._loop.close)
            return self._loop

    def ask(
        self, prompt: Prompt, /, *, output_type: Any = None, tools: Iterable[Any] = (), **params: Any
    ) -> Result:
        """The whole answer to a prompt or a list of messages. Raises the stream's error if there is none.

        Args:
            output_type: A Python type, or a JSON Schema as a dict. The valid answer is then `Result.output`.
            tools: Functions that the model may call.
            params: They go into the request, such as `max_tokens` or `system`.
        """
        loop, client = self._running(), self._client
        if offered := list(tools):
            params["tools"] = offered
        return loop.start(lambda: client.ask(prompt, output_type=output_type, **params)).result()

    def stream(
        self, prompt: Prompt, /, *, output_type: Any = None, tools: Iterable[Any] = (), **params: Any
    ) -> Generator[Chunk]:
        """The answer's chunks as they come, ending with `Done`. It takes what `ask` does.

        Handle `Rewind`, which takes text back when a retry words it differently. Leaving the loop early
        closes the connection, once the generator is dropped or closed. A stream that fails raises its error.
        """
        loop, client = self._running(), self._client
        chunks: SimpleQueue[Chunk | None] = SimpleQueue()
        given = list(tools)
        functions = [each for each in given if not isinstance(each, dict)]
        if declared := [each for each in given if isinstance(each, dict)]:
            params["tools"] = declared
        if marked := marked_for_approval(functions):
            raise ConfigError(f"these tools need approval, so use `ask` with approve=: {', '.join(marked)}")

        async def read() -> None:
            async with AsyncExitStack() as stack:
                if functions or output_type is not None:
                    agent = await stack.enter_async_context(Agent(client, functions, output_type=output_type))
                    source = agent.source(prompt, **params)
                else:
                    source = checked_source(client, prompt, params)
                async for chunk in await stack.enter_async_context(open_stream(source)):
                    chunks.put(chunk)

        running = loop.start(read)
        running.future.add_done_callback(lambda _: chunks.put(None))
        try:
            while loop.is_alive or not chunks.empty():
                try:
                    chunk = chunks.get(timeout=POLL)
                except Empty:
                    continue
                if chunk is None:
                    break
                yield chunk
            running.result()
        finally:
            running.cancel()

    @overload
    def map(
        self,
        rows: Any,
        /,
        *,
        compare: "Sequence[str | SyncClient]" = (),
        progress: bool | None = None,
        dry_run: Literal[False] = False,
        **options: Any,
    ) -> Batch: ...
    @overload
    def map(
        self,
        rows: Any,
        /,
        *,
        compare: "Sequence[str | SyncClient]" = (),
        progress: bool | None = None,
        dry_run: Literal[True],
        **options: Any,
    ) -> Estimate: ...
    def map(
        self,
        rows: Any,
        /,
        *,
        compare: "Sequence[str | SyncClient]" = (),
        progress: bool | None = None,
        dry_run: bool = False,
        **options: Any,
    ) -> Batch | Estimate:
        """Run every row through the model, and return the results in the input's order.

        A row that fails is marked in the results, and a warning says how many did. After Ctrl-C or an error,
        the same call carries on from the rows that were finished.

        Args:
            rows: An iterable of prompts or dicts, a pandas, polars or Arrow frame, a Hugging Face data set,
                or the path of a file that `streamkit run` reads.
            compare: More models to ask for each row. A name with this client's preset has its options too.
            progress: Whether to show progress. By default it is shown on a terminal and in a notebook.
            dry_run: Send nothing, and return an `Estimate`.
            options: Those of `run_batch`, such as `template="Label: {note}"`, `output_type=`, `samples=`,
                `store=` (a journal's path), `output=`, `concurrency=` and `max_cost=`. Any other keyword,
                such as `max_tokens`, goes into each request.
        """
        compare = [compare] if isinstance(compare, str | SyncClient) else compare

        async def run() -> Batch | Estimate:
            async with AsyncExitStack() as stack:
                entered = [await stack.enter_async_context(each) for each in others]
                return await call.run([client, *entered], dry_run=dry_run)

        with Call(rows, options) as call:
            loop, client = self._running(), self._client
            others = [self._another(each) for each in compare]
            return _watch(loop, call, run, None if dry_run else choose_bar(progress))

    def _another(self, other: "str | SyncClient") -> Client:
        """A client belongs to one event loop, so another `SyncClient` lends only its options."""
        if isinstance(other, SyncClient):
            return Client(other.model, **other._options)
        if other.partition(":")[0] != self.model.partition(":")[0]:
            return Client(other)
        return Client(other, **{name: value for name, value in self._options.items() if name != "limits"})


def _watch(loop: Loop, call: Call, run: Callable[[], Awaitable[T]], bar: Bar | None) -> T:
    """Draw in the caller's thread, which is how a notebook knows the cell, and take its Ctrl-C."""
    latest: deque[Progress] = deque(maxlen=1)
    own = call.on_progress

    def note(progress: Progress) -> None:
        latest.append(progress)
        if own:
            own(progress)

    def draw() -> None:
        if bar and latest:
            bar.show(latest.pop())

    call.on_progress = note if bar else own
    running = loop.start(run)
    try:
        running.wait(draw)
    except BaseException as interrupt:
        try:
            loop.soon(call.abandon)
            running.wait()
        finally:
            running.cancel()  # after a second interrupt, running tools are not waited for
        interrupt.add_note(call.how_to_carry_on())
        raise
    finally:
        if bar:
            bar.close(call.report.summary() if call.report and not call.report.cut_short else [])
    return running.result()
