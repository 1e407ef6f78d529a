"""The simulator as its user holds it: a server on a thread of its own."""

import asyncio
import socket
import ssl
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import closing
from importlib.util import find_spec
from typing import Any, Self, TypeVar

from . import answers
from .connections import Disruption
from .options import PROFILES, Options
from .provider import Outage, Provider
from .records import RecordedRequest, Statistics
from .transport import Listener

T = TypeVar("T")

_BACKLOG = 16384


class Simulator:
    """A simulated provider on a loopback port, serving while its `with` block runs.

    It has its own thread and event loop, so it serves synchronous, asyncio and trio code alike.
    The options are the fields of `Options`, described in docs/testing.md.
    """

    def __init__(
        self, *, loop_factory: Callable[[], asyncio.AbstractEventLoop] | None = None, **options: Any
    ) -> None:
        self._options = Options(**options)
        self._provider = Provider(self._options)
        self._loop_factory = loop_factory or asyncio.SelectorEventLoop
        self._url: str | None = None
        self._thread: threading.Thread | None = None

    @classmethod
    def profile(cls, name: str, **options: Any) -> Self:
        """The simulator called `fast`, `flaky` or `slow`, with `options` overriding its own."""
        if name not in PROFILES:
            raise ValueError(f"unknown simulator profile {name!r}; choose from {', '.join(PROFILES)}")
        return cls(**{**PROFILES[name], **options})

    @property
    def url(self) -> str:
        """The address, with no version suffix."""
        if self._url is None:
            raise RuntimeError("the simulator has not started: use `with Simulator() as sim:`")
        return self._url

    @property
    def requests(self) -> list[RecordedRequest]:
        """The requests so far, oldest first. Empty with `record=False`."""
        return list(self._provider.requests)

    def answer(self, prompt: str, schema: Any = None) -> str:
        """The right text for `prompt`, unless a `reply` function says otherwise.

        Give the JSON `schema` too if the request asks for one.
        """
        return "".join(answers.answer_fitting(self._options, prompt, schema))

    def statistics(self) -> Statistics:
        """The counts so far. They can still be read after the simulator has stopped."""
        return self._call(self._provider.statistics)

    def outage(self, seconds: float, how: Outage = "503") -> None:
        """Cut the running streams and fail every request for `seconds`. Zero ends an outage.

        `503` answers with that status, `reset` drops the connection, and `cut` lets each reply start and
        resets it after its first token.
        """
        self._call(lambda: self._provider.outage(seconds, how))

    def disrupt(self, how: Disruption, connection: int | None = None, seconds: float | None = None) -> None:
        """Break the HTTP/2 connection with that number (see `requests`), or else all that are open.

        Args:
            how: `reset` resets the TCP connection. `goaway` sends GOAWAY and lets the running streams
                finish, while `goaway_and_close` cuts them. `refuse` answers new streams with
                REFUSED_STREAM. `stall` sends nothing and answers nothing, not even a PING.
            connection: A `RecordedRequest.connection`.
            seconds: How long `refuse` or `stall` lasts. By default, for ever.

        Raises:
            ValueError: No such HTTP/2 connection is open.
        """
        self._call(lambda: self._provider.connections.disrupt(how, connection, seconds))

    def __enter__(self) -> Self:
        if self._url is not None:
            raise RuntimeError("a simulator can be started only once")
        tls = self._tls_context()
        listener = socket.create_server(("127.0.0.1", self._options.port), backlog=_BACKLOG)
        self._url = f"{'https' if tls else 'http'}://127.0.0.1:{listener.getsockname()[1]}"
        started: Future[None] = Future()

        def run() -> None:
            try:
                with listener, asyncio.Runner(loop_factory=self._loop_factory) as runner:
                    runner.run(self._serve(listener, tls, started))
            except BaseException as error:
                if started.done():
                    raise
                started.set_exception(error)

        thread = threading.Thread(target=run, name="streamkit-simulator", daemon=True)
        thread.start()
        started.result()
        self._thread = thread
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self._thread:
            self._loop.call_soon_threadsafe(self._stop.set)
            self._thread.join()
            self._thread = None
        if self._provider.crash:
            raise self._provider.crash

    def _tls_context(self) -> ssl.SSLContext | None:
        if self._options.cert_file is None:
            if self._options.http2:
                raise ValueError("http2 needs cert_file, since clients ask for HTTP/2 in the TLS handshake")
            return None
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(self._options.cert_file, self._options.key_file)
        except OSError as error:  # its message names no file
            raise ValueError(
                f"cannot load the certificate {self._options.cert_file} and its key: {error}"
            ) from error
        if self._options.http2:
            if find_spec("hpack") is None:
                raise ValueError("http2 needs the hpack package: pip install hpack")
            context.set_alpn_protocols(["h2", "http/1.1"])
        return context

    async def _serve(
        self, listener: socket.socket, tls: ssl.SSLContext | None, started: Future[None]
    ) -> None:
        self._loop, self._stop = asyncio.get_running_loop(), asyncio.Event()
        with closing(Listener(listener, tls, self._provider.connections.accept)):
            started.set_result(None)
            await self._stop.wait()
        await asyncio.sleep(0)  # the connections learn that they are lost

    def _call(self, function: Callable[[], T]) -> T:
        """Run `function` where the provider's state lives."""
        if self._thread in (None, threading.current_thread()):
            return function()

        async def call() -> T:
            return function()

        return asyncio.run_coroutine_threadsafe(call(), self._loop).result()
