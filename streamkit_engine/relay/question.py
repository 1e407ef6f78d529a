"""A request for an answer, as far as the relay reads it."""

from urllib.parse import urlsplit

from ..adapters.formats.dialect import Dialect
from ..adapters.formats.format import Body
from .call import Call, header
from .events import json_object


class Question:
    """The caller's bytes are what is sent. Their parsed form is large, so it is not kept."""

    __slots__ = (
        "call",
        "choices",
        "dialect",
        "has_effects",
        "in_background",
        "is_repeatable",
        "model",
        "streamed",
    )

    def __init__(self, call: Call, dialect: Dialect, body: Body | None) -> None:
        """`body` is None if it is compressed, or no JSON."""
        self.call, self.dialect = call, dialect
        target = call.targets[0]
        url, fields = urlsplit(target.url), body or {}
        self.model = dialect.model(url.path, fields)
        self.streamed = dialect.is_streamed(url.path, url.query, fields) or (
            body is None and "text/event-stream" in (header(target.headers, "accept") or "")
        )
        choices = dialect.choices(fields)
        self.choices = choices if type(choices) is int and choices > 1 else 1
        self.has_effects = body is None or dialect.has_effects(fields)
        self.is_repeatable = dialect.is_repeatable(fields)
        self.in_background = bool(fields.get("background"))

    def body(self) -> Body:
        return json_object(self.call.body) or {}
