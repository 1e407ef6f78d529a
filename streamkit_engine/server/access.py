"""Who may do what: the holder of one token, or whoever the host application says."""

import hmac
import inspect
import re
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Literal

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from ..errors import ConfigError
from .ids import chat_of


@dataclass(frozen=True)
class Allowed:
    """A yes from `authorize` that also says whose request it is: `Allowed(tool_data={"user": "ann"})`.

    For the action `submit`, `tool_data` is stored with the job, and its tools get it as `ToolContext.data`.
    It must be JSON data. Neither the caller nor the model can see or set it.
    """

    tool_data: Any = None


Action = Literal["submit", "read", "abort", "approve", "monitor"]
"""What a request wants to do. Retrying a stream is `submit`."""
Authorize = Callable[[Request, Action, str | None], bool | Allowed | Awaitable[bool | Allowed]]
"""The id is that of a stream or a chat. It is None for `monitor`: listing, metrics and the dashboard."""

_SESSION_SECONDS = 12 * 3600
_REFUSALS = (401, 403, 404)


class Guard:
    """Asks the host."""

    def __init__(self, authorize: Authorize) -> None:
        self._authorize = authorize

    def admit(self, request: Request) -> None:
        """What can be checked before a body is read."""
        # The host may know its users by a cookie. Another site can post a form with it, but not JSON.
        kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        if request.method == "POST" and kind != "application/json":
            raise HTTPException(415, "send the body with Content-Type: application/json")

    async def allows(self, request: Request, action: Action, id: str | None = None) -> bool:
        """For what a request can do without. A host may say no by raising, which must not end it."""
        try:
            await self.require(request, action, id)
        except HTTPException as error:
            if error.status_code not in _REFUSALS:
                raise
            return False
        return True

    async def require(self, request: Request, action: Action, id: str | None = None) -> Allowed:
        answer = self._authorize(request, action, id and (chat_of(id) or id))
        if inspect.isawaitable(answer):
            answer = await answer
        if not answer:
            raise HTTPException(403, f"you may not {action} {'these streams' if id is None else repr(id)}")
        return answer if isinstance(answer, Allowed) else Allowed()


class TokenGuard(Guard):
    """Lets the token do everything, and a session cookie read.

    The cookie exists because EventSource cannot send a header. It never counts for a request that
    changes something, so a forged one gains nothing, and it does not contain the token.
    """

    def __init__(self, token: str) -> None:
        if not re.fullmatch(r"[!-~]+", token):
            raise ConfigError("the token must be one or more ASCII characters, without spaces")
        super().__init__(lambda request, action, id: True)
        self._token = token.encode()
        self._digest = self._sign(token)
        self._cookie = f"streamkit-{self._sign('cookie name')[:8]}"  # servers on one host share cookies

    def admit(self, request: Request) -> None:
        if not (self._has_token(request) or self._has_session(request)):
            message = "send the server's token as `Authorization: Bearer TOKEN`"
            raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})

    async def open_session(self, request: Request) -> Response:
        expires = str(int(time.time()) + _SESSION_SECONDS)
        response = Response(status_code=204)
        response.set_cookie(
            self._cookie,
            f"{expires}.{self._sign(f'session {expires}')}",
            path=f"{request.scope.get('root_path', '')}/v1",
            secure=request.scope["scheme"] == "https",
            httponly=True,
            samesite="strict",
        )
        return response

    def _has_token(self, request: Request) -> bool:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        # Digests are compared, so that the time taken does not even tell the length.
        return scheme.lower() == "bearer" and hmac.compare_digest(self._sign(token.strip()), self._digest)

    def _has_session(self, request: Request) -> bool:
        # To SameSite, a page on another port of this host is the same site.
        own_page = request.headers.get("sec-fetch-site", "none") in ("same-origin", "none")
        expires, _, signature = request.cookies.get(self._cookie, "").partition(".")
        return (
            request.method == "GET"
            and own_page
            and hmac.compare_digest(signature.encode(), self._sign(f"session {expires}").encode())
            and int(expires) > time.time()
        )

    def _sign(self, text: str) -> str:
        return hmac.digest(self._token, text.encode(), "sha256").hex()
