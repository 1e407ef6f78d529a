import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import msgspec

from streamkit_engine import adapters
from streamkit_engine.chunks import Chunk, Done, Error, Reasoning, Text, Usage
from streamkit_engine.state import StreamState

fold = StreamState


def sse(*events):
    """Bytes pass as they are, text is an event's data, and anything else is its JSON."""
    return b"".join(
        event
        if isinstance(event, bytes)
        else f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n".encode()
        for event in events
    )


def split(body, rng, longest):
    at = 0
    while at < len(body):
        yield body[at : (at := at + rng.randint(0, longest))]


def decode(decoder, pieces):
    """All the chunks, having checked the rules that every decoder keeps."""
    chunks = []
    for piece in pieces:
        piece = piece.encode() if isinstance(piece, str) else piece
        chunks += decoder.feed(piece) if isinstance(piece, bytes) else decoder.feed_event(piece)
    chunks += decoder.finish()
    assert decoder.finish() == decoder.feed(b"data: {}\n\n") == decoder.feed_event({}) == []
    assert type(chunks[-1]) in (Done, Error)
    assert decoder.complete == (type(chunks[-1]) is Done)
    assert not any(type(chunk) in (Done, Error) for chunk in chunks[:-1])
    assert not any(type(chunk) is Usage for chunk in chunks[:-2])
    assert all(chunk.delta for chunk in chunks if type(chunk) in (Text, Reasoning))
    msgspec.json.decode(msgspec.json.encode(chunks), type=list[Chunk])
    return chunks


def comparable(chunks):
    """The chunks' JSON, without the ids that a decoder invents."""
    return re.sub(rb"call_[0-9a-f]{24}", b"invented", msgspec.json.encode(chunks))


def run(decoder, *events):
    return fold(decode(decoder, [sse(*events)]))


def chat(reason=None, **delta):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": reason}]}


def gemini(text, reason=None):
    return {"candidates": [{"content": {"parts": [{"text": text}]}, "finishReason": reason}]}


# For each decoder: the event for a delta of text, and the events that end a reply.
FORMATS = {
    adapters.OpenAIDecoder: (lambda text: chat(content=text), [chat("stop")]),
    adapters.OpenAIResponsesDecoder: (
        lambda text: {"type": "response.output_text.delta", "delta": text},
        [{"type": "response.completed"}],
    ),
    adapters.AnthropicDecoder: (
        lambda text: {"type": "content_block_delta", "delta": {"type": "text_delta", "text": text}},
        [{"type": "message_delta", "delta": {"stop_reason": "end_turn"}}, {"type": "message_stop"}],
    ),
    adapters.GeminiDecoder: (gemini, [gemini("", "STOP")]),
    adapters.AISDKDecoder: (lambda text: {"type": "text-delta", "delta": text}, [{"type": "finish"}]),
    adapters.SSEDecoder: (lambda text: {"text": text}, [{"type": "done"}]),
}


def reply(decoder, *deltas):
    delta, ending = FORMATS[decoder]
    return [*map(delta, deltas), *ending]


@contextmanager
def replaying(answer):
    """A server on loopback that streams `answer(request)`. Gives its URL, and the requests' bodies."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            requests.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
            self.send_response(200)
            self.send_header("content-type", "text/event-stream")
            self.end_headers()
            self.wfile.write(answer(requests[-1]))

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", requests
        finally:
            server.shutdown()
            thread.join()
