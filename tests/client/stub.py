"""A loopback server for what the simulator does not do: a function gives each reply's status and body."""

import json
import threading
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace


def sse(*events):
    return b"".join(b"data: %b\n\n" % json.dumps(event).encode() for event in events)


def chat_event(reason=None, **delta):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": reason}]}


def refusal(message, status=400, **fields):
    return status, json.dumps(
        {"error": {"message": message, "type": "invalid_request_error", **fields}}
    ).encode()


@contextmanager
def stub(reply, behind=None):
    """`reply(request)` gives `(status, body)`, or None to pass the request to the simulator `behind`."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            raw = self.rfile.read(int(self.headers.get("content-length", 0)))
            headers = {name.lower(): value for name, value in self.headers.items()}
            body = json.loads(raw or "{}")
            request = SimpleNamespace(method=self.command, path=self.path, headers=headers, body=body)
            requests.append(request)
            status, data = reply(request) or _forward(behind, request, raw)
            self.send_response(status)
            self.send_header("content-type", "text/event-stream" if status == 200 else "application/json")
            self.end_headers()
            self.wfile.write(data)

        do_GET = do_POST

        def log_message(self, *args):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 256

    with Server(("127.0.0.1", 0), Handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.005,))
        thread.start()
        try:
            yield SimpleNamespace(url=f"http://127.0.0.1:{server.server_port}", requests=requests)
        finally:
            server.shutdown()
            thread.join()


def _forward(sim, request, raw):
    with closing(HTTPConnection(sim.url.removeprefix("http://"))) as connection:
        marks = {name: value for name, value in request.headers.items() if name == "x-streamkit-probe"}
        connection.request(request.method, request.path, raw or None, marks)
        response = connection.getresponse()
        return response.status, response.read()
