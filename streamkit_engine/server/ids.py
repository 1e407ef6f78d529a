"""Stream ids, as they come from outside."""

import re
import secrets
from urllib.parse import unquote

from starlette.exceptions import HTTPException
from starlette.routing import Match, Route
from starlette.types import Scope

_NEW = re.compile(r"(?!\.+$)[A-Za-z0-9_.:@-]{1,128}")
_TURN = re.compile(r"(.+)~[0-9a-f]{12}")  # no id that a caller chooses has a tilde
_LONGEST_STORED = 512
_SLASH = "\udc2f"  # a lone surrogate, which no decoded URL holds


class IdRoute(Route):
    """Keeps `%2F` inside its segment. Starlette would take the id `a/events` for the events of `a`."""

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        segments = (scope.get("raw_path") or b"").split(b"/")
        path = "/".join([unquote(segment).replace("/", _SLASH) for segment in segments])
        if path.replace(_SLASH, "/") != scope["path"]:  # the host has rewritten it
            return super().matches(scope)
        match, found = super().matches({**scope, "path": path})
        for name in self.param_convertors if found else ():
            found["path_params"][name] = found["path_params"][name].replace(_SLASH, "/")
        return match, found


def new_id(id: str) -> str:
    if not _NEW.fullmatch(id):
        raise HTTPException(400, "an id is 1 to 128 of A-Z a-z 0-9 _ . : @ -, and not only dots")
    return id


def stored_id(id: str) -> str:
    """Looser than `new_id`, since batches and programs submit streams too."""
    if len(id) > _LONGEST_STORED or not id.isprintable():
        raise HTTPException(400, f"an id is at most {_LONGEST_STORED} printable characters")
    return id


def new_turn(chat: str) -> str:
    return f"{chat}~{secrets.token_hex(6)}"


def chat_of(id: str) -> str | None:
    """The chat that this stream is a turn of."""
    turn = _TURN.fullmatch(id)
    return turn[1] if turn else None
