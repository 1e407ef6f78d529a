"""`Proxy`: the site behind the connections. It admits each request, and hands it to the relay."""

import asyncio
import ipaddress
import re
import socket
from collections.abc import Sequence
from functools import partial
from urllib.parse import unquote

import anyio
from anyio.abc import TaskGroup

from ...errors import ConfigError
from ...runtime.tasks import Signal, task_group
from ..accounts import Settings
from ..call import NO_RETRY, Call, Caller, Headers, dialect_of, end_to_end, patience_in
from ..relay import Relay
from ..tally import Tally
from .access import Denied, Guard
from .destinations import Destination, Destinations, family_of
from .http import HTTPConnection, Respond
from .metrics import metrics

_BACKLOG = 8192
_PLAIN_TARGET = re.compile(r"/[!-~]*")
_WAY_UP = re.compile(r"(^|[/\\])\.\.([/\\;]|$)")
_PREFIXES = {"/whole/": True, "/live/": False}


class Proxy:
    """A server on a socket that is already bound.

    Args:
        whole: How replies are delivered where the path does not say.
        token: What callers must send. It is required if the proxy holds a key, or others can reach it.
    """

    def __init__(
        self,
        listener: socket.socket,
        destinations: Sequence[Destination],
        settings: Settings,
        *,
        whole: bool = False,
        token: str | None = None,
        tally: Tally | None = None,
    ) -> None:
        host, port = listener.getsockname()[:2]
        self.destinations = Destinations(destinations, port)
        if not token and any(each.holds_a_key for each in self.destinations.upstreams):
            raise ConfigError(
                "the proxy holds a key, so set STREAMKIT_TOKEN to a secret that callers must send"
            )
        if not token and not ipaddress.ip_address(host).is_loopback:
            raise ConfigError(
                f"others can reach {host}, so set STREAMKIT_TOKEN to a secret that callers must send"
            )
        self._listener, self._whole, self._guard = listener, whole, Guard(token)
        self._relay = Relay(settings, tally)
        self.connections: set[HTTPConnection] = set()
        self._is_stopping = False
        self._changed = Signal()

    async def serve(self) -> None:
        """Serve until `stop`, and then until the running replies have ended. Cancelling it cuts them."""
        loop = asyncio.get_running_loop()
        async with self._relay, task_group() as tasks:
            self._tasks: TaskGroup = tasks
            server = await loop.create_server(
                partial(HTTPConnection, self), sock=self._listener, backlog=_BACKLOG
            )
            try:
                while not self._is_stopping:
                    await self._changed.wait()
                server.close()
                while self.connections:
                    for connection in list(self.connections):
                        connection.close_when_idle()
                    await anyio.sleep(0.05)
            finally:
                server.close()
                for connection in list(self.connections):
                    connection.transport.abort()

    @property
    def running(self) -> int:
        return self._relay.tally.running

    def stop(self) -> None:
        self._is_stopping = True
        self._changed.notify()

    def admit(self, method: str, target: str, headers: Headers) -> Respond:
        self._guard.refuse_web_pages(headers)
        path, _, query = target.partition("?")
        if not _PLAIN_TARGET.fullmatch(target) or "#" in target or _WAY_UP.search(unquote(path)):
            raise Denied(400, "the request must name a plain path, such as /v1/chat/completions")
        whole = self._whole
        for prefix, is_whole in _PREFIXES.items():
            if path.startswith(prefix):
                path, whole = path[len(prefix) - 1 :], is_whole
        if path == "/health":
            return partial(_say, "application/json", b'{"status":"ok"}')
        headers, query = self._guard.admit(headers, query)
        if path == "/metrics":
            return partial(_say, "text/plain; version=0.0.4", metrics(self._relay.tally).encode())
        dialect = dialect_of(method, path)
        family = dialect or family_of(path, query, headers)
        upstream = self.destinations.speaking(family)
        if upstream is None:
            raise Denied(404, f"no --to speaks this format; add --to {family.format.name}")
        targets = upstream.targets(path, query, end_to_end(headers), dialect)

        def respond(body: bytes, caller: Caller) -> None:
            call = Call(method, body, dialect, upstream.preset, targets, whole, patience_in(headers))
            self._tasks.start_soon(self._relay.handle, call, caller)

        return respond

    def deny(self, method: str, target: str, denied: Denied, caller: Caller) -> None:
        caller.refuse(dialect_of(method, target.partition("?")[0]), denied.failure, NO_RETRY)


def _say(kind: str, text: bytes, body: bytes, caller: Caller) -> None:
    caller.respond(200, [("content-type", kind), ("cache-control", "no-store")], text)
