"""Plain server-sent events, numbered so that a client can rejoin with Last-Event-ID."""

from typing import Any

from ..answers import Generation
from ..conversation import Refusal, Request, Turn
from ..http import dump
from .base import DONE, Format, Steps, quote, text_of


class GenericSSE(Format):
    def parse(self, body: dict[str, Any]) -> Request:
        fields: dict[str, Any] = {**self.http.query, **body}
        messages = fields.get("messages") or [{"role": "user", "content": fields["prompt"]}]
        turns = [Turn(message["role"], text_of(message["content"])) for message in messages]
        return Request("sse", body, fields.get("model", ""), turns, max_tokens=body.get("max_tokens"))

    def adapt(self, generation: Generation) -> None:
        generation.reasoning, generation.calls = [], []
        last = self.http.headers.get("last-event-id")
        if last and not self.options.ignore_last_event_id:
            if not last.isdecimal():
                raise Refusal(400, f"Last-Event-ID {last!r} is not an id that this server sent.")
            generation.skipped = int(last)
            del generation.text[: generation.skipped]

    def steps(self, generation: Generation) -> Steps:
        yield b""
        for id, token in enumerate(generation.text, generation.skipped + 1):
            yield b'id: %d\ndata: {"text":%b}\n\n' % (id, quote(token))
        yield DONE

    def whole(self, generation: Generation) -> dict[str, Any]:
        return {"text": "".join(generation.text)}

    def error_event(self, refusal: Refusal) -> bytes:
        return b"event: error\ndata: %b\n\n" % dump(self.error(refusal)["error"])
