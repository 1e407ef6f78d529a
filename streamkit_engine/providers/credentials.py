"""The headers that go with each request to one address, the key among them; and keeping it out of errors."""

from collections.abc import Mapping, Sequence
from urllib.parse import parse_qsl, urlsplit

from ..errors import StreamError
from .curl.transfer import header_lines
from .tokens import Token, Tokens

_SHORTEST_SECRET = 8  # redacting the "x" of a dummy key would garble every message
_QUOTED_START = 12  # characters by which a key that was quoted in part is recognised


class Credentials:
    """`headers` are the user's, and any may be a secret. They win over the key, and the key over `usual`."""

    def __init__(
        self,
        url: str,
        headers: Mapping[str, str],
        usual: Mapping[str, str],
        key_header: str = "Authorization",
        key: str | Tokens = "",
    ) -> None:
        self._headers, self._usual, self._key_header = dict(headers), usual, key_header
        self._tokens = key if isinstance(key, Tokens) else None
        self._token: Token | None = None
        fixed = key.strip() if isinstance(key, str) else ""
        self._lines = self._lines_with(fixed)
        self._secrets = _secrets_in(url, {**headers, "key": fixed})

    def _lines_with(self, key: str) -> list[str]:
        credential = {self._key_header: f"Bearer {key}" if self._key_header == "Authorization" else key}
        return header_lines({**self._usual, **(credential if key else {}), **self._headers})

    async def fetch(self) -> Sequence[str]:
        """The header lines for a request that is about to be sent. It may raise a `StreamError`."""
        if self._tokens:
            token = await self._tokens.get()
            if token is not self._token:
                self._token, self._lines = token, self._lines_with(token.value)
        return self._lines

    async def renew(self, refused: Sequence[str]) -> Sequence[str] | None:
        """Other lines in place of those from `fetch`, if the key is a function that now gives another."""
        if self._token is None:
            return None
        if refused is self._lines:
            self._token.refused = True
        lines = await self.fetch()
        return None if lines == refused else lines

    def redact(self, error: StreamError) -> None:
        error.args = (self._without_secrets(error.message),)
        error.code = error.code and self._without_secrets(error.code)
        error.param = error.param and self._without_secrets(error.param)

    def _without_secrets(self, message: str) -> str:
        """Providers quote a wrong key, whole or, in a cut quotation, in part."""
        tokens = (
            [each for each in self._tokens.recent if len(each) >= _SHORTEST_SECRET] if self._tokens else []
        )
        secrets = [*self._secrets, *tokens]
        for secret in secrets:  # first, since tokens often begin alike
            message = message.replace(secret, "[redacted]")
        for secret in secrets:
            start = message.find(secret[:_QUOTED_START])
            if start >= 0:
                end = start + _QUOTED_START
                while end < len(message) and secret.startswith(message[start : end + 1]):
                    end += 1
                message = f"{message[:start]}[redacted]{message[end:]}"
        return message


def _secrets_in(url: str, headers: Mapping[str, str]) -> list[str]:
    parts = urlsplit(url)
    values = [value.removeprefix("Bearer ") for value in headers.values()]
    values += [
        value.strip().rpartition(" ")[2] for name, value in headers.items() if name.lower() == "authorization"
    ]
    values += [parts.password or "", *(value for _, value in parse_qsl(parts.query))]
    return [value for value in values if len(value) >= _SHORTEST_SECRET]
