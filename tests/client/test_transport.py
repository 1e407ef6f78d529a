"""HTTP/2 and proxies, against servers written here rather than the simulator."""

import gzip
import json
import select
import socket
import socketserver
import ssl
import threading
import time
import tracemalloc
import zlib
from contextlib import contextmanager, suppress

import anyio
import h2.config
import h2.connection
import h2.events
import h2.exceptions
import pytest
from tenacity import stop_after_attempt

from streamkit_engine import Client, Retry, StreamQueue, open_stream
from streamkit_engine.errors import ConnectFailed, TooLarge, Unavailable
from streamkit_engine.providers.curl import handshakes
from tests.client.asking import QUICKLY
from tests.scripts import finished

pytestmark = pytest.mark.anyio


@contextmanager
def serving(handle):
    """A port on which `handle(socket)` is called in a thread for each connection."""

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with suppress(OSError):
                handle(self.request)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()
            thread.join()


def event(text=None, reason=None):
    choice = {"index": 0, "delta": {"content": text}, "finish_reason": reason}
    return f"data: {json.dumps({'choices': [choice]})}\n\n".encode()


def words(prompt):
    return [f"{prompt}.{n} " for n in range(20)]


class Http2:
    """Answers with `words(prompt)`. The prompts `reset` and `cut` fail once, and `endless` never ends."""

    def __init__(self, pem):
        self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.tls.load_cert_chain(pem)
        self.tls.set_alpn_protocols(["h2"])
        self.connections, self.cancelled, self.faults = 0, 0, {"reset", "cut"}

    def __call__(self, plain):
        self.connections += 1
        with self.tls.wrap_socket(plain, server_side=True) as peer:
            link = h2.connection.H2Connection(h2.config.H2Configuration(client_side=False))
            link.initiate_connection()
            bodies, replies = {}, {}
            while True:
                peer.sendall(link.data_to_send())
                if peer.pending() or select.select([peer], [], [], 0.003)[0]:
                    if not (data := peer.recv(65536)):
                        return
                    for received in link.receive_data(data):
                        with suppress(h2.exceptions.StreamClosedError):
                            self.receive(link, received, bodies, replies)
                elif not self.send(link, replies):
                    return

    def receive(self, link, received, bodies, replies):
        id = getattr(received, "stream_id", None)
        if isinstance(received, h2.events.DataReceived):
            bodies[id] = bodies.get(id, b"") + received.data
            link.acknowledge_received_data(received.flow_controlled_length, id)
        elif isinstance(received, h2.events.StreamEnded):
            prompt = json.loads(bodies.pop(id))["messages"][0]["content"]
            link.send_headers(id, [(":status", "200"), ("content-type", "text/event-stream")])
            replies[id] = (prompt, words(prompt))
        elif isinstance(received, h2.events.StreamReset):
            self.cancelled += bool(replies.pop(id, None))

    def send(self, link, replies):
        for id, (prompt, left) in list(replies.items()):
            if prompt in self.faults and len(left) == 10:
                self.faults.remove(prompt)
                if prompt == "cut":
                    return False
                link.reset_stream(id)
                del replies[id]
            elif left:
                link.send_data(id, event(left.pop(0)))
            elif prompt != "endless":
                link.send_data(id, event(reason="stop") + b"data: [DONE]\n\n", end_stream=True)
                del replies[id]
        return True


@pytest.fixture
def http2(certificate, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate[0]))
    with serving(server := Http2(certificate[1])) as port:
        server.port = port
        yield server


def client(server):
    return Client("openai:m", base_url=f"https://127.0.0.1:{server.port}", http2=True, retry=QUICKLY)


async def test_http2_streams_share_a_connection_and_fail_alone(http2):
    prompts = ["reset", *map(str, range(60))]

    def abort_endless(stream, chunk):
        if stream.id.startswith("endless"):
            stream.abort()

    async with client(http2) as llm, StreamQueue(None, on_chunk=abort_endless) as queue:
        aborted = [queue.enqueue(llm.source("endless"), id=f"endless{n}") for n in range(10)]
        streams = [queue.enqueue(llm.source(prompt)) for prompt in prompts]
    assert [stream.result().text for stream in streams] == ["".join(words(prompt)) for prompt in prompts]
    assert [stream.attempts for stream in streams] == [2] + [1] * 60
    assert {stream.status for stream in aborted} == {"aborted"}
    assert (http2.connections, http2.cancelled) == (1, 10)


async def test_a_cut_http2_connection_loses_no_stream(http2):
    prompts = ["cut", *map(str, range(250))]
    async with client(http2) as llm, StreamQueue(None) as queue:
        streams = [queue.enqueue(llm.source(prompt)) for prompt in prompts]
    assert [stream.result().text for stream in streams] == ["".join(words(prompt)) for prompt in prompts]
    assert streams[0].attempts > 1


def proxy(heads, port, status=200):
    def tunnel(near):
        heads.append(near.recv(65536))
        near.sendall(b"HTTP/1.1 %d Said the proxy\r\n\r\n" % status)
        if status == 200:
            with socket.create_connection(("127.0.0.1", port)) as far:
                while data := (ready := select.select([near, far], [], [])[0][0]).recv(65536):
                    (far if ready is near else near).sendall(data)

    return serving(tunnel)


async def test_https_goes_through_a_connect_proxy_which_never_sees_the_key(http2, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-a-long-secret")
    with proxy(heads := [], http2.port) as port:
        monkeypatch.setenv("HTTPS_PROXY", f"http://127.0.0.1:{port}")
        async with client(http2) as llm:
            stream = await finished(llm.source("reset"))
    assert stream.result().text == "".join(words("reset"))
    assert len(heads) == 1 and heads[0].startswith(b"CONNECT 127.0.0.1:") and b"secret" not in heads[0]


@pytest.mark.parametrize("status", [401, 403, 407])
async def test_a_proxy_that_refuses_is_named_as_the_cause(http2, monkeypatch, status):
    with proxy([], http2.port, status) as port:
        monkeypatch.setenv("HTTPS_PROXY", f"http://127.0.0.1:{port}")
        async with client(http2) as llm:
            stream = await finished(llm.source("hi"))
    assert isinstance(stream.error, ConnectFailed | Unavailable)
    assert "CONNECT" in str(stream.error)


async def test_a_cancelled_block_still_cancels_its_background_response(simulator):
    sim = simulator(tokens_per_second=2)
    with anyio.CancelScope() as scope:
        async with (
            Client("openai-responses:m", base_url=sim.url) as llm,
            open_stream(llm.source("hi", background=True, store=True)) as stream,
        ):
            await anext(aiter(stream))
            scope.cancel()
            await stream.wait()
    assert sim.statistics().cancellations == 1


@pytest.mark.parametrize(("patience", "at_once"), [(600, 2), (0.01, 6)])
async def test_handshakes_take_turns_unless_the_host_answers_none(monkeypatch, patience, at_once):
    monkeypatch.setattr(handshakes, "_AT_ONCE", 2)
    monkeypatch.setattr(handshakes, "_PATIENCE", patience)
    together, held, counts = threading.Barrier(at_once, timeout=5), set(), []

    def hold(connection):
        held.add(connection)
        together.wait()
        time.sleep(0.05)  # for any that came out of turn
        counts.append(len(held))
        together.wait()
        held.remove(connection)

    with serving(hold) as port:
        llm = Client(
            "openai:m", base_url=f"https://127.0.0.1:{port}", retry=Retry(stop=stop_after_attempt(1))
        )
        async with llm, StreamQueue() as queue:
            streams = [queue.enqueue(llm.source("hi")) for _ in range(6)]
    assert (len(counts), max(counts)) == (6, at_once)
    assert all(isinstance(stream.error, ConnectFailed) for stream in streams)


async def test_a_connected_request_gives_up_its_turn_before_it_is_answered(monkeypatch):
    monkeypatch.setattr(handshakes, "_AT_ONCE", 1)
    monkeypatch.setattr(handshakes, "_PATIENCE", 600)
    everyone = threading.Barrier(3, timeout=5)

    def answer(connection):
        connection.recv(65536)
        everyone.wait()
        connection.sendall(b"HTTP/1.1 200 OK\r\nconnection: close\r\n\r\n" + event("a", "stop"))

    with serving(answer) as port:
        async with Client("openai:m", base_url=f"http://127.0.0.1:{port}") as llm, StreamQueue() as queue:
            streams = [queue.enqueue(llm.source("hi")) for _ in range(3)]
    assert [(stream.text, stream.attempts) for stream in streams] == [("a", 1)] * 3


async def test_requests_on_pooled_connections_pass_their_turn_on_at_once(monkeypatch):
    monkeypatch.setattr(handshakes, "_AT_ONCE", 1)
    monkeypatch.setattr(handshakes, "_PATIENCE", 600)
    everyone, body = threading.Barrier(4, timeout=5), event("a", "stop")

    def answer(connection):
        while connection.recv(65536):
            everyone.wait()
            connection.sendall(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body))

    with serving(answer) as port:
        once = Retry(stop=stop_after_attempt(1))
        async with Client("openai:m", base_url=f"http://127.0.0.1:{port}", retry=once) as llm:
            for _ in "fresh", "pooled":
                async with StreamQueue() as queue:
                    streams = [queue.enqueue(llm.source("hi")) for _ in range(4)]
                assert [stream.result().text for stream in streams] == ["a"] * 4


async def test_a_request_that_waits_for_a_descriptor_ends_with_its_client(monkeypatch):
    monkeypatch.setattr("streamkit_engine.providers.curl.transport._connection_capacity", lambda: 1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        async with StreamQueue() as queue, Client("openai:m", base_url=url) as llm:
            streams = [queue.enqueue(llm.source("hi")) for _ in range(2)]
            await anyio.wait_all_tasks_blocked()
    assert [str(stream.error) for stream in streams] == ["the client was closed"] * 2


async def test_a_reply_that_is_packed_twice_is_refused_in_bounded_memory():
    head = b"HTTP/1.1 200 OK\r\ncontent-encoding: gzip, gzip\r\ncontent-length: %d\r\n\r\n"
    packer = zlib.compressobj(wbits=31)
    block = packer.compress(b" " * 2**24) + packer.flush(zlib.Z_FULL_FLUSH)
    again = packer.compress(b" " * 2**24) + packer.flush(zlib.Z_FULL_FLUSH)
    bomb = gzip.compress(block + again * 250)  # of 4 GB

    def answer(connection):
        connection.recv(65536)
        connection.sendall(head % len(bomb) + bomb)

    tracemalloc.start()
    try:
        with serving(answer) as port:
            async with Client("openai:m", base_url=f"http://127.0.0.1:{port}") as llm:
                with pytest.raises(TooLarge):
                    await llm.ask("hi")
        assert tracemalloc.get_traced_memory()[1] < 2**27
    finally:
        tracemalloc.stop()


async def test_a_client_that_is_used_from_another_event_loop_says_so(simulator):
    async with Client("openai:m", base_url=simulator().url) as llm:
        with pytest.raises(RuntimeError, match="another event loop"):
            await anyio.to_thread.run_sync(anyio.run, llm.ask, "hi")
        assert (await llm.ask("hi")).attempts == 1
