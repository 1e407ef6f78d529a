"""The headers that go with each request to one address, the key among them; and keeping it out of errors."""

from collections.abc import Mapping, Sequence
from urllib.parse import parse_qsl, urlsplit

from ..errors import StreamError
from .curl.transfer import header_lines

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
        key: str = "",
    ) -> None:
        key = key.strip()
        credential = {key_header: f"Bearer {key}" if key_header == "Authorization" else key}
        self._lines = header_lines({**usual, **(credential if key else {}), **headers})
        self._secrets = _secrets_in(url, {**headers, "key": key})

    async def fetch(self) -> Sequence[str]:
        """The header lines for a request that is about to be sent."""
        return self._lines

    def redact(self, error: StreamError) -> None:
        error.args = (self._without_secrets(error.message),)
        error.code = error.code and self._without_secrets(error.code)

    def _without_secrets(self, message: str) -> str:
        """Providers quote a wrong key, whole or, in a cut quotation, in part."""
        for secret in self._secrets:
            message = message.replace(secret, "[redacted]")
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
