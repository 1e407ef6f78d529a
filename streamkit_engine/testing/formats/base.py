"""What a wire format provides, and the pieces that the formats share."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any, ClassVar

from ..answers import Generation
from ..conversation import Refusal, Request
from ..http import HTTPRequest, dump
from ..options import Options
from ..seeding import digest

DONE = b"data: [DONE]\n\n"
ANY_OBJECT = {"type": "object", "properties": {"answer": {"type": "string"}}}
"""What a request for JSON of no particular shape gets."""
SLOT = "\0slot\0"
"""Stands for a value in a template."""

_QUOTED_SLOT = dump(SLOT)

Steps = Iterator[bytes]
"""What opens the stream; then one item per delta, with any events that lead up to it; then what ends it."""


class Format(ABC):
    """One request, and the reply to it, in one format."""

    keep_alive: ClassVar[bytes] = b": keep-alive\n\n"
    call_prefix: ClassVar[str] = "call_"

    def __init__(self, http: HTTPRequest, options: Options) -> None:
        self.http = http
        self.options = options
        try:
            self.request = self.parse(http.json)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise Refusal(400, f"The request is malformed: {error!r}.") from error

    @abstractmethod
    def parse(self, body: dict[str, Any]) -> Request: ...

    @abstractmethod
    def steps(self, generation: Generation) -> Steps: ...

    @abstractmethod
    def whole(self, generation: Generation) -> dict[str, Any]:
        """The reply as one document."""

    def adapt(self, generation: Generation) -> None:
        """Fit the reply to what this format can carry."""
        for index, call in enumerate(generation.calls):
            call.id = (
                call.id or self._call_prefix(bool(generation.reasoning)) + f"{generation.id[:20]}{index}"
            )

    @classmethod
    def error(cls, refusal: Refusal) -> dict[str, Any]:
        status = refusal.status
        kind = "invalid_request_error" if status < 500 else "server_error"
        code = refusal.code or _OPENAI_CODES.get(status)
        if status == 429:
            kind = refusal.code or "requests"
        return {"error": {"message": refusal.message, "type": kind, "param": None, "code": code}}

    @classmethod
    def models(cls, names: list[str]) -> dict[str, Any]:
        listed = [{"id": name, "object": "model", "created": 0, "owned_by": "simulator"} for name in names]
        return {"object": "list", "data": listed}

    def error_event(self, refusal: Refusal) -> bytes:
        return event(self.error(refusal))

    def _call_prefix(self, reasoned: bool) -> str:
        # The id records that reasoning came with the call, so a history can be checked without memory.
        return self.call_prefix + ("R" if reasoned else "N")

    def require_reasoning(self, request: Request) -> Request:
        """Refuse a tool call of this turn that has come back without the reasoning that led to it."""
        for turn in request.since_prompt:
            for call in turn.tool_calls:
                if str(call.id).startswith(self._call_prefix(True)) and not turn.signed:
                    raise Refusal(400, f"The tool call {call.id!r} came without its signed reasoning.")
        return request


_OPENAI_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded", 529: "server_is_overloaded"}


def event(data: dict[str, Any], *, named: bool = False) -> bytes:
    if named:
        return b"event: %b\ndata: %b\n\n" % (data["type"].encode(), dump(data))
    return b"data: %b\n\n" % dump(data)


def template(rendered: bytes) -> bytes:
    """Turn an event with `SLOT`s into a pattern for the % operator, which is far cheaper than JSON."""
    return rendered.replace(b"%", b"%%").replace(_QUOTED_SLOT, b"%b")


quote = lru_cache(maxsize=4096)(dump)


def fill(rendered: bytes, tokens: Iterable[str]) -> Iterator[bytes]:
    return map(template(rendered).__mod__, map(quote, tokens))


def in_steps(opening: bytes, parts: Iterable[bytes | Iterator[bytes]]) -> Steps:
    """`parts` are runs of deltas, and bytes between them that travel with whatever is sent next."""
    yield opening
    waiting = b""
    for part in parts:
        if isinstance(part, bytes):
            waiting += part
        elif first := next(part, None):
            yield waiting + first
            waiting = b""
            yield from part
    yield waiting


def sign(content: str) -> str:
    return digest("signature", dump(json.loads(dump(content))))  # the round trip rejoins split surrogates


def text_of(content: Any) -> str:
    """The text of a message whose content is a string or a list of parts."""
    if isinstance(content, str):
        return content
    return "".join(part.get("text", "") for part in content or ())


def schema_of(format: dict[str, Any] | None) -> Any:
    """The schema in a `response_format`, or in another format's object of that kind."""
    if not format or format.get("type") not in ("json_schema", "json_object"):
        return None
    return format.get("json_schema", format).get("schema", ANY_OBJECT)


def openai_tool_choice(choice: str | dict[str, Any] | None) -> str:
    if isinstance(choice, dict):
        return str(choice.get("function", choice).get("name", "auto"))
    return "required" if choice == "any" else choice or "auto"


def parsed_arguments(arguments: str) -> Any:
    try:
        return json.loads(arguments)
    except ValueError:
        return {}
