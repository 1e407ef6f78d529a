"""`SSEClient`: sources for any server-sent-events endpoint, re-attached by `Last-Event-ID`."""

from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from hashlib import sha256
from typing import Any, Self
from urllib.parse import urlsplit

import anyio

from ..adapters import SSEDecoder
from ..attempts import Policy, Resumable
from ..intake import Intake
from ..joins import Way
from ..policies import Limits, Retry, Timeouts
from ..routes import Attempt, Plan, Route
from ..source import Sink, Source
from . import exchange
from .endpoint import encode, secrets_in
from .transfer import Request, header_lines
from .transport import Transport


class SSEClient(anyio.AsyncContextManagerMixin):
    """For a gateway of your own. Its events are read as `from_sse` reads them."""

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
        self._headers = header_lines({"Accept": "text/event-stream", **(headers or {})})
        self._own_headers = dict(headers or {})
        self._limits = limits or Limits()
        self._policy = Policy(retry or Retry(), timeouts or Timeouts(), None, on_retry)
        self._transport = Transport(connect_timeout=self._policy.timeouts.connect, http2=False, batch=True)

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
        request = Request(url, self._headers, None if json is None else encode(json))
        # A journal stores this, and a query may hold a key.
        asked = {"path": f"{under}?{sha256(query.encode()).hexdigest()}" if query else under, "json": json}
        return _SSESource(self, request, asked, partial(SSEDecoder, **reading))


class _SSESource(Resumable):
    def __init__(
        self, client: SSEClient, http: Request, asked: Any, decoder: Callable[[], SSEDecoder]
    ) -> None:
        super().__init__(client._policy)
        self.client, self.http, self.new_decoder, self._asked = client, http, decoder, asked

    @property
    def request(self) -> Any:
        return self._asked

    def routes(self, sink: Sink) -> Sequence[Route]:
        return [_SSERoute(self)]


class _SSERoute(Route):
    may_race = False  # its requests share one decoder

    def __init__(self, source: _SSESource) -> None:
        self.limits = source.client._limits
        self._source = source
        self._decoder = source.new_decoder()

    def _resumes(self) -> bool:
        cursor = self._decoder.cursor
        return bool(cursor and cursor.isascii() and cursor.isprintable() and not self._decoder.ended)

    async def plan(self, attempt: Attempt) -> Plan:
        request = self._source.http
        if not self._resumes():
            self._decoder = self._source.new_decoder()
            return Plan(Way.RESTART, partial(self._stream, request))
        self._decoder.reattach()
        request = replace(request, headers=[*request.headers, f"Last-Event-ID: {self._decoder.cursor}"])
        return Plan(Way.REATTACH, partial(self._stream, request))

    async def _stream(self, request: Request, intake: Intake, deadline: float) -> None:
        client = self._source.client
        secrets = secrets_in(request.url, client._own_headers)
        await exchange.stream(
            client._transport, request, self._decoder, intake, secrets, resumes=self._resumes
        )
