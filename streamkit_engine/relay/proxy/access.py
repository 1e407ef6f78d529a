"""Who may use the proxy: programs on this machine, or whoever has the token. Never a web page."""

import hashlib
import hmac
import re
from urllib.parse import unquote

from ...adapters.formats.dialect import Failure
from ...errors import ConfigError
from ..call import KEY_HEADERS, Headers, header

TOKEN_HEADER = "x-streamkit-token"
# Names that no page's author can point at this machine, as they can a domain of their own. To 0.0.0.0 a
# browser may not say that a page is asking.
_OWN_HOST = re.compile(r"(([\w-]+\.)*localhost|host\.docker\.internal|127\.[\d.]+|\[::1\])(:\d+)?", re.I)


class Denied(Exception):
    """A request that goes no further."""

    def __init__(self, status: int, message: str) -> None:
        self.failure = Failure(status, f"streamkit proxy: {message}")


class Guard:
    def __init__(self, token: str | None) -> None:
        if token is not None and not re.fullmatch(r"[!-~]+", token):
            raise ConfigError("STREAMKIT_TOKEN must be one or more ASCII characters, without spaces")
        self._digest = _digest(token) if token else None

    def refuse_web_pages(self, headers: Headers) -> None:
        """A browser names the page's origin, or else says that a page is asking. No page can hide both."""
        if header(headers, "origin") is not None or header(headers, "sec-fetch-site") not in (None, "none"):
            raise Denied(403, "a web page may not use it")
        if not (self._digest or _OWN_HOST.fullmatch(header(headers, "host") or "localhost")):
            raise Denied(403, "call it by localhost or 127.0.0.1, or set STREAMKIT_TOKEN")

    def admit(self, headers: Headers, query: str) -> tuple[Headers, str]:
        """The headers and the query without the token, which may stand wherever a key can."""
        kept = [each for each in headers if each[0] != TOKEN_HEADER]
        if self._digest is None:
            return kept, query
        kept = [(name, value) for name, value in kept if name not in KEY_HEADERS or not self._is_token(value)]
        fields = query.split("&")
        kept_fields = [each for each in fields if each[:4] != "key=" or not self._is_token(unquote(each[4:]))]
        has_token = len(kept_fields) < len(fields) or any(
            name in (*KEY_HEADERS, TOKEN_HEADER) and self._is_token(value) for name, value in headers
        )
        if not has_token:
            raise Denied(401, "send STREAMKIT_TOKEN as the API key, or in the header X-Streamkit-Token")
        return kept, "&".join(kept_fields)

    def _is_token(self, value: str) -> bool:
        scheme, _, rest = value.partition(" ")
        # Digests are compared, so that the time taken does not even tell the length.
        return hmac.compare_digest(
            _digest(rest.strip() if scheme.lower() == "bearer" else value), self._digest or b""
        )


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="replace")).digest()
