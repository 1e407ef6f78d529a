"""`SSEClient`: sources for any server-sent-events endpoint, re-attached by `Last-Event-ID`."""

from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from functools import partial
from hashlib import sha256
from typing import Any, Self
from urllib.parse import urlsplit

import anyio
from msgspec.structs import replace

from ..adapters import SSEDecoder
from ..policies import Limits, Retry, Timeouts
from ..resume.attempt import Attempt, LiveAttempt
from ..resume.joins import JoinKind
from ..resume.resumable import Resumable
from ..resume.route import Plan, Route, make_policy
from ..resume.source import Sink, Source
from ..runtime.json import snapshot
from . import exchange
from .credentials import Credentials
from .curl.transfer import Connection, Request
from .curl.transport import Transport
from .writer import encode


class SSEClient(anyio.AsyncContextManagerMixin):
    """Streams from any server-sent-events endpoint, such as a gateway of your own. Use it with `async with`.

    Events are read as `from_sse` reads them. If the server sends ids, a cut stream is re-attached with
    `Last-Event-ID`. The options are those of `Client`.
    """

    def __init__(
        self,
        base_url: str,
        *,
        headers: Mapping[str, str] | None = None,
        retry: Retry | None = None,
        timeouts: Timeouts | None = None,
        limits: Limits | None = None,
        on_retry: Callable[[Attempt], object] | None = None,
    ) -> None:
        exchange.check_url(base_url, "the base URL")
        self._base = urlsplit(base_url)
        self._headers = dict(headers or {})
        self._credentials(base_url)  # checks the headers
        self._limits = limits or Limits()
        self._policy = make_policy(retry, timeouts, None, on_retry)
        self._connection = Connection(timeout=self._policy.timeouts.connect)
        self._transport = Transport()

    def _credentials(self, url: str) -> Credentials:
        return Credentials(url, self._headers, {"Accept": "text/event-stream"})

    @asynccontextmanager
    async def __asynccontextmanager__(self) -> AsyncIterator[Self]:
        async with self._transport:
            yield self

    def source(self, path: str = "", *, json: Any = None, **reading: Any) -> Source:
        """A GET of `path`, or a POST of `json` to it. `reading` takes the options of `from_sse`."""
        base, (under, _, query) = self._base, path.partition("?")
        url = base._replace(
            path=f"{base.path.rstrip('/')}/{under.lstrip('/')}" if path else base.path,
            query="&".join(filter(None, (base.query, query))),
        ).geturl()
        exchange.check_url(url, "the path")
        request = Request(url, None if json is None else encode(json), self._connection)
        # A journal stores this, and a query may hold a key.
        asked = {
            "path": f"{under}?{sha256(query.encode()).hexdigest()}" if query else under,
            "json": snapshot(json),
        }
        return _SSESource(self, request, asked, partial(SSEDecoder, **reading))


class _SSESource(Resumable):
    def __init__(
        self, client: SSEClient, http: Request, asked: Any, decoder: Callable[[], SSEDecoder]
    ) -> None:
        self.client, self.http, self.new_decoder, self._asked = client, http, decoder, asked

    @property
    def request(self) -> Any:
        return self._asked

    def routes(self, sink: Sink) -> Sequence[Route]:
        return [_SSERoute(self)]


class _SSERoute(Route):
    may_race = False  # its requests share one decoder

    def __init__(self, source: _SSESource) -> None:
        self.limits, self.policy = source.client._limits, source.client._policy
        self._source = source
        self._decoder = source.new_decoder()

    def _resumes(self) -> bool:
        cursor = self._decoder.cursor
        return bool(cursor and cursor.isascii() and cursor.isprintable() and not self._decoder.ended)

    async def plan(self, attempt: Attempt) -> Plan:
        request = self._source.http
        if not self._resumes():
            self._decoder = self._source.new_decoder()
            return Plan(JoinKind.RESTART, partial(self._stream, request))
        self._decoder.reattach()
        request = replace(request, headers=[*request.headers, f"Last-Event-ID: {self._decoder.cursor}"])
        return Plan(JoinKind.REATTACH, partial(self._stream, request))

    async def _stream(self, request: Request, attempt: LiveAttempt) -> None:
        client = self._source.client
        credentials = client._credentials(request.url)
        await exchange.stream(
            client._transport, request, self._decoder, attempt, credentials, resumes=self._resumes
        )
