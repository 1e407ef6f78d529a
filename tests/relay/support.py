"""A proxy in this process, and a provider that sends just the bytes that it is given."""

import json
import socket
import socketserver
import threading
import time
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import NamedTuple

import anyio
from tenacity import wait_fixed

from streamkit_engine import Retry, StreamState, Timeouts
from streamkit_engine.adapters.formats import FORMATS
from streamkit_engine.relay.accounts import Settings
from streamkit_engine.relay.proxy.destinations import Destination
from streamkit_engine.relay.proxy.server import Proxy
from streamkit_engine.relay.tally import Tally
from streamkit_engine.resume.route import make_policy
from streamkit_engine.runtime.loop import Loop

QUICK = Retry(wait=wait_fixed(0))
PATHS = {
    "openai": "/v1/chat/completions",
    "openai-responses": "/v1/responses",
    "anthropic": "/v1/messages",
    "gemini": "/v1beta/models/m:streamGenerateContent?alt=sse",
}


def question(format, prompt="Hello", **params):
    if format == "gemini":
        return {"contents": [{"role": "user", "parts": [{"text": prompt}]}], "generationConfig": params}
    turns = [{"role": "user", "content": prompt}]
    usual = {"max_tokens": 1000} if format == "anthropic" else {}
    return {"model": "m", "stream": True, FORMATS[format].turns_field: turns, **usual, **params}


def decoded(format, body):
    decoder = FORMATS[format].decoder()
    return StreamState(decoder.feed(body) + decoder.finish())


def events_in(body):
    return [json.loads(line[5:]) for line in body.splitlines() if line.startswith(b"data: {")]


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


class Running(NamedTuple):
    url: str
    port: int
    tally: Tally
    cuts: list


@contextmanager
def running_proxy(*to, retry=QUICK, timeouts=None, resume="auto", **options):
    """Each of `to` is a preset, a URL and perhaps a key."""
    cuts = []
    tally, settings = (
        Tally(cuts.append),
        Settings(policy=make_policy(retry, timeouts or Timeouts()), resume=resume),
    )
    with socket.socket(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP) as listener:
        listener.bind(("127.0.0.1", 0))
        listener.listen(1024)
        port = listener.getsockname()[1]
        proxy = Proxy(listener, [Destination(*each) for each in to], settings, tally=tally, **options)

        @asynccontextmanager
        async def serving():
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(proxy.serve)
                yield
                tasks.cancel_scope.cancel()

        loop = Loop(serving())
        try:
            yield Running(f"http://127.0.0.1:{port}", port, tally, cuts)
        finally:
            loop.close()


class Seen(NamedTuple):
    line: str
    headers: list
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    def header(self, name):
        return dict(self.headers).get(name)


def stream(*pieces, cut=False, head="200 OK\r\ncontent-type: text/event-stream"):
    """A scripted reply. A piece is bytes, or a function to call at that point."""
    chunks = [each if callable(each) else b"%x\r\n%b\r\n" % (len(each), each) for each in pieces if each]
    start = f"HTTP/1.1 {head}\r\nconnection: close\r\ntransfer-encoding: chunked\r\n\r\n".encode("latin-1")
    return [start, *chunks, *([] if cut else [b"0\r\n\r\n"])]


class Scripted(socketserver.ThreadingTCPServer):
    """`replies` are given in turn, the last for ever. Or it is one function of the request."""

    daemon_threads, request_queue_size = True, 256

    def __init__(self, *replies):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.replies, self.seen, self.sent, self.left = replies, [], 0, 0
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()

    def __exit__(self, *exc_info):
        self.shutdown()
        self.server_close()


class _Handler(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True

    def handle(self):
        server, line = self.server, self.rfile.readline().decode().strip()
        lines = (
            [each.decode("latin-1").partition(":") for each in iter(self.rfile.readline, b"\r\n")]
            if line
            else []
        )
        headers = [(name.lower(), value.strip()) for name, _, value in lines]
        seen = Seen(line, headers, self.rfile.read(int(dict(headers).get("content-length", 0))))
        server.seen.append(seen)
        reply = server.replies[min(len(server.seen), len(server.replies)) - 1]
        with suppress(OSError):
            for piece in reply(seen) if callable(reply) else reply:
                if callable(piece):
                    piece()
                else:
                    self.wfile.write(piece)
                    server.sent += len(piece)
            return
        server.left += 1


class Got(NamedTuple):
    status: int
    headers: object
    body: bytes
    broken: bool


def post(http, url, body, **options):
    """All that a caller gets, even if the connection then breaks."""
    import httpx2

    parts = []
    content = {"content": body} if isinstance(body, bytes) else {"json": body}
    with http.stream("POST", url, **content, **options) as reply:
        try:
            for part in reply.iter_bytes():
                parts.append(part)
        except httpx2.RemoteProtocolError:
            return Got(reply.status_code, reply.headers, b"".join(parts), True)
    return Got(reply.status_code, reply.headers, b"".join(parts), False)


def sse(*events):
    return b"".join(
        b"data: %b\n\n" % (each if isinstance(each, bytes) else json.dumps(each).encode()) for each in events
    )


def chat(text=None, finish=None, index=0, id="first", **delta):
    delta |= {} if text is None else {"content": text}
    return {"id": id, "choices": [{"index": index, "delta": delta, "finish_reason": finish}]}
