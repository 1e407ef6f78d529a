"""Run the app on uvicorn until it is told to stop."""

import socket
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from typing import Any

import anyio
import uvicorn
from starlette.types import ASGIApp

from ..errors import ConfigError
from ..runtime.tasks import task_group

_LAST_REQUESTS = 2  # seconds


class _Server(uvicorn.Server):
    def capture_signals(self) -> Any:
        """They are the command's. uvicorn would swallow a second one, and raise the first again."""
        return nullcontext()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Cut the readers, who would never leave. They come back, and a submit can be sent again."""
        for server in self.servers:
            server.close()
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await super().shutdown(sockets)


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        bound = socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        raise ConfigError(f"cannot listen on {host}, port {port}: {error}") from None
    # Unless the protocol is named, asyncio leaves Nagle's algorithm on, which delays events by 40 ms.
    return socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP, bound.detach())


async def serve(app: ASGIApp, listener: socket.socket, until: Callable[[], Awaitable[object]]) -> None:
    config = uvicorn.Config(
        app,
        lifespan="off",
        ws="none",
        access_log=False,
        log_level="warning",
        server_header=False,
        timeout_graceful_shutdown=_LAST_REQUESTS,
    )
    server = _Server(config)

    async def run() -> None:
        with anyio.CancelScope(shield=True):  # so that it closes its connections on any exit
            await server.serve([listener])

    async with task_group() as tasks:
        tasks.start_soon(run)
        try:
            await until()
        finally:
            server.should_exit = True
