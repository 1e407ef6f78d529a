"""The routes put together, with their errors."""

from collections.abc import Awaitable, Callable
from logging import WARNING

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from ..errors import ConfigError, JournalError
from ..journal.store import StoreFull
from ..runtime.log import log
from ..workers.service import BacklogFull, IdConflict, Service
from .access import Authorize, Guard, TokenGuard
from .chat import ChatRoutes
from .ids import IdRoute
from .monitor import MonitorRoutes
from .streams import StreamRoutes
from .wire import json_response

MAX_BODY_BYTES = 16 * 2**20
MAX_PENDING = 100_000


def create_app(
    service: Service,
    *,
    token: str | None = None,
    authorize: Authorize | None = None,
    max_pending: int = MAX_PENDING,
    max_body_bytes: int = MAX_BODY_BYTES,
    keep_alive: float = 15.0,
) -> Starlette:
    """An ASGI app, to serve or to mount. Whoever makes it enters and leaves `service`.

    Args:
        service: A `LocalService` or a `RedisService`.
        token: A bearer token that may do everything. Give either this or `authorize`.
        authorize: Called with the request, the action and the id. It may be async. It returns True, False
            or `Allowed(tool_data=...)`.
        max_pending: While so many streams wait to run, a new one gets a 429.
        max_body_bytes: A larger request gets a 413.
        keep_alive: A quiet event stream gets a comment at least this often, in seconds.
    """
    if token is not None and authorize is None:
        guard: Guard = TokenGuard(token)
    elif authorize is not None and token is None:
        guard = Guard(authorize)
    else:
        raise ConfigError("say who may use the app: give either token= or authorize=")
    if not (max_pending > 0 and max_body_bytes > 0 and keep_alive > 0):
        raise ConfigError("max_pending, max_body_bytes and keep_alive must be above 0")
    shared = (service, guard, max_body_bytes, keep_alive, max_pending)
    streams, chats, monitor = StreamRoutes(*shared), ChatRoutes(*shared), MonitorRoutes(*shared)

    def guarded(method: str, path: str, handle: Callable[[Request], Awaitable[Response]]) -> Route:
        async def endpoint(request: Request) -> Response:
            guard.admit(request)
            return await handle(request)

        return IdRoute(path, endpoint, methods=[method], name=handle.__name__)

    routes = [
        guarded("GET", "/v1/streams/{id}/events", streams.events),
        guarded("POST", "/v1/streams", streams.submit),
        guarded("GET", "/v1/streams/{id}", streams.get),
        guarded("DELETE", "/v1/streams/{id}", streams.abort),
        guarded("POST", "/v1/streams/{id}/retry", streams.retry),
        guarded("GET", "/v1/streams/{id}/request", streams.asked),
        guarded("GET", "/v1/streams/{id}/details", streams.details),
        guarded("GET", "/v1/streams/{id}/approvals", streams.approvals),
        guarded("POST", "/v1/streams/{id}/approvals/{approval:path}", streams.answer),
        guarded("POST", "/v1/chat", chats.send),
        guarded("GET", "/v1/chat/{id}/stream", chats.resume),
        guarded("DELETE", "/v1/chat/{id}/stream", chats.stop),
        guarded("GET", "/v1/streams", monitor.listing),
        guarded("GET", "/v1/overview", monitor.overview),
        guarded("GET", "/metrics", monitor.metrics),
        Route("/health", monitor.health),
        Route("/", monitor.dashboard),  # it holds no data, and must load in order to ask for the token
    ]
    if isinstance(guard, TokenGuard):
        routes.append(guarded("POST", "/v1/session", guard.open_session))
    expected = (HTTPException, ConfigError, BacklogFull, JournalError, ClientDisconnect)
    return Starlette(routes=routes, exception_handlers=dict.fromkeys(expected, _refuse))


async def _refuse(request: Request, error: Exception) -> Response:
    status, message, headers = 409 if isinstance(error, IdConflict) else 400, str(error), None
    if isinstance(error, HTTPException):
        status, message, headers = error.status_code, error.detail, error.headers
    elif isinstance(error, BacklogFull):
        status, headers = 429, {"Retry-After": "5"}
    elif isinstance(error, JournalError):  # its own words name files and hosts
        log(WARNING, "server.store_error", error=message)
        state = "full" if isinstance(error, StoreFull) else "out of reach"
        status, message, headers = 503, f"the store is {state}; try again", {"Retry-After": "1"}
    return json_response({"error": {"message": message}}, status, headers)
