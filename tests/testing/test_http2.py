"""HTTP/2, as two clients that we did not write see it: the h2 package, and libcurl with nghttp2."""

import json
import random
import socket
import ssl
from collections import defaultdict
from contextlib import ExitStack

import h2.connection
import h2.events
import httpx
import pycurl
import pytest
import trustme
from h2.errors import ErrorCodes
from h2.settings import SettingCodes

from benchmarks.server import Server
from streamkit_engine.testing import Fault, Simulator
from streamkit_engine.testing.faults import QUIRKS
from tests.testing.wire import PATHS, body_for, eventually, text


class Peer:
    """A client that does only what it is told. h2 raises if the server breaks a rule or overruns a window."""

    def __init__(self, url, ca_file):
        context = ssl.create_default_context(cafile=ca_file)
        context.set_alpn_protocols(["h2"])
        plain = socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2])), timeout=30)
        self.socket = context.wrap_socket(plain, server_hostname="127.0.0.1")
        self.h2 = h2.connection.H2Connection()
        self.h2.initiate_connection()
        self.bodies, self.endings, self.pings = defaultdict(bytes), {}, 0
        self.acknowledges = True

    def ask(self, prompt="hi", *headers):
        id = self.h2.get_next_available_stream_id()
        start = {":method": "POST", ":scheme": "https", ":authority": "sim", ":path": PATHS["chat"]}
        self.h2.send_headers(id, [*start.items(), *headers], priority_weight=None if headers else 8)
        self.h2.send_data(id, json.dumps(body_for("chat", prompt)).encode(), end_stream=True, pad_length=3)
        self.flush()
        return id

    def flush(self):
        self.socket.sendall(self.h2.data_to_send())

    def read_until(self, condition):
        while not condition():
            self.flush()
            data = self.socket.recv(65536)
            assert data, "the server has closed the connection"
            for event in self.h2.receive_data(data):
                self.note(event)

    def note(self, event):
        match event:
            case h2.events.DataReceived():
                self.bodies[event.stream_id] += event.data
                if self.acknowledges:
                    self.h2.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
            case h2.events.StreamEnded():
                self.endings[event.stream_id] = "ended"
            case h2.events.StreamReset():
                self.endings[event.stream_id] = event.error_code
            case h2.events.ConnectionTerminated():
                self.endings[0] = (event.error_code, event.last_stream_id)
            case h2.events.PingAckReceived():
                self.pings += 1

    def ending(self, id):
        self.read_until(lambda: id in self.endings)
        return self.endings[id]

    def ping(self):
        wanted = self.pings + 1
        self.h2.ping(b"12345678")
        self.read_until(lambda: self.pings == wanted)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("tls"), trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
    return str(folder / "ca.pem"), str(folder / "server.pem")


@pytest.fixture
def serve(simulator, files):
    return lambda **options: simulator(http2=True, cert_file=files[1], **options)


@pytest.fixture
def dial(files):
    with ExitStack() as sockets:

        def connect(sim, ca_file=files[0]):
            peer = Peer(sim.url, ca_file)
            sockets.enter_context(peer.socket)
            peer.ping()
            return peer

        yield connect


def web_client(files, **options):
    return httpx.Client(verify=ssl.create_default_context(cafile=files[0]), trust_env=False, **options)


def curl(sim, files, *bodies):
    """Each transfer's reply, all run at once."""
    multi, replies, handles = pycurl.CurlMulti(), [bytearray() for _ in bodies], []
    for body, reply in zip(bodies, replies, strict=True):
        handles.append(handle := pycurl.Curl())
        handle.setopt(pycurl.URL, sim.url + PATHS["chat"])
        handle.setopt(pycurl.PROXY, "")
        handle.setopt(pycurl.CAINFO, files[0])
        handle.setopt(pycurl.PIPEWAIT, 1)
        handle.setopt(pycurl.POSTFIELDS, json.dumps(body))
        handle.setopt(pycurl.WRITEFUNCTION, reply.extend)
        multi.add_handle(handle)
    while multi.perform()[1]:
        multi.select(0.01)
    assert multi.info_read()[2] == []
    multi.close()
    return replies


def test_libcurl_shares_one_connection_for_large_requests_and_replies(serve, files):
    sim, prompts = serve(tokens=2000), [f"{number} " * 40_000 for number in range(10)]
    replies = curl(sim, files, *(body_for("chat", prompt) for prompt in prompts))
    assert [text(reply) for reply in replies] == [sim.answer(prompt) for prompt in prompts]
    assert {(request.connection, request.http_version) for request in sim.requests} == {(1, "2")}
    eventually(lambda: sim.statistics().connections_open == 0)


@pytest.mark.parametrize("version", ["1.1", "2"])
def test_both_versions_serve_every_format_and_quirk_on_one_port(serve, files, version):
    quirks = sorted(map(str, QUIRKS - {"linger", "linger_without_done"}))
    sim = serve(tokens=5, faults=lambda request: request.prompt if request.prompt in quirks else None)
    with web_client(files, base_url=sim.url, http2=version == "2") as client:
        for format, prompt in [*((format, "hi") for format in PATHS), *(("chat", each) for each in quirks)]:
            response = client.post(PATHS[format], json=body_for(format, prompt))
            assert (response.http_version, text(response.content)) == (f"HTTP/{version}", sim.answer(prompt))
        assert client.get("/nowhere").json()["error"]["message"].startswith("Invalid URL")
    assert sim.statistics().connections_made == 1


def test_a_reply_waits_for_both_windows(serve, dial):
    sim = serve(tokens=3000)
    peer = dial(sim)
    peer.acknowledges = False
    peer.h2.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: 1000, SettingCodes.HEADER_TABLE_SIZE: 0})
    peer.ping()
    id = peer.ask()
    for widen, total in [
        (lambda: None, 1000),
        (lambda: peer.h2.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: 1500}), 1500),
        (lambda: peer.h2.increment_flow_control_window(10**7, id), 65_535),
    ]:
        widen()
        peer.read_until(lambda total=total: len(peer.bodies[id]) >= total)
        peer.ping()
        assert len(peer.bodies[id]) == total
    assert sim.statistics().tokens_generated < 1000
    peer.h2.increment_flow_control_window(10**7)
    assert (peer.ending(id), text(peer.bodies[id])) == ("ended", sim.answer("hi"))


def test_streams_share_a_small_window_and_headers_may_span_frames(serve, dial):
    sim = serve(tokens=300)
    peer = dial(sim)
    ids = {peer.ask(prompt, ("x-long", "~" * 20_000)): prompt for prompt in "abcde"}
    for id, prompt in ids.items():
        assert (peer.ending(id), text(peer.bodies[id])) == ("ended", sim.answer(prompt))
    assert (sim.requests[0].headers["x-long"], sim.requests[0].headers["host"]) == ("~" * 20_000, "sim")


def test_the_limit_is_advertised_and_a_cancelled_stream_frees_its_place(serve, dial):
    assert dial(serve()).h2.remote_settings.max_concurrent_streams == 100
    sim = serve(max_concurrent_streams=2, faults=["silent_stall"])
    peer = dial(sim)
    assert peer.h2.remote_settings.max_concurrent_streams == 2
    peer.h2.remote_settings.max_concurrent_streams = 3  # as a client that has not heard yet
    peer.h2.remote_settings.acknowledge()
    first, _, third = peer.ask("a"), peer.ask("b"), peer.ask("c")
    assert peer.ending(third) == ErrorCodes.REFUSED_STREAM
    peer.h2.reset_stream(first)
    assert peer.ending(peer.ask("a")) == "ended"
    statistics = sim.statistics()
    assert (statistics.streams_open, statistics.streams_refused, statistics.requests) == (1, 1, 3)


@pytest.mark.parametrize(
    ("fault", "ending"),
    [
        ("reset", ErrorCodes.INTERNAL_ERROR),
        ("close", ErrorCodes.CANCEL),
        ("stale_connection", ErrorCodes.REFUSED_STREAM),
        ("eof", "ended"),
    ],
)
def test_a_fault_ends_only_its_own_stream(serve, dial, fault, ending):
    peer = dial(sim := serve(faults=[fault]))
    cut = peer.ask()
    assert peer.ending(cut) == ending and b"[DONE]" not in peer.bodies[cut]
    again = peer.ask()
    assert (peer.ending(again), text(peer.bodies[again])) == ("ended", sim.answer("hi"))


def test_a_reset_cuts_every_stream_of_one_connection(serve, dial):
    sim = serve(faults=["silent_stall"])
    broken, spared = dial(sim), dial(sim)
    for peer, prompt in [(broken, "a"), (broken, "b"), (spared, "c")]:
        peer.ask(prompt)
        peer.ping()
    sim.disrupt("reset", sim.requests[0].connection)
    with pytest.raises((OSError, AssertionError)):
        broken.ending(1)
    eventually(lambda: sim.statistics().streams_open == sim.statistics().connections_open == 1)
    spared.ping()


@pytest.mark.parametrize(("how", "finishes"), [("goaway", True), ("goaway_and_close", False)])
def test_goaway(serve, dial, how, finishes):
    sim = serve(tokens=1000)
    peer = dial(sim)
    peer.acknowledges = False
    id = peer.ask()
    peer.read_until(lambda: len(peer.bodies[id]) == 65_535)
    sim.disrupt(how)
    goaway = bytes.fromhex("000008 07 00 00000000  00000001 00000000")
    assert peer.socket.recv(99) == goaway  # h2 would take no frame after it
    if finishes:
        peer.ask("too late")
        peer.h2.increment_flow_control_window(10**7)
        peer.h2.increment_flow_control_window(10**7, id)
        peer.flush()
    while data := peer.socket.recv(65536):
        for event in peer.h2.receive_data(data):
            peer.note(event)
    assert (text(peer.bodies[id]) == sim.answer("hi"), sim.statistics().streams_refused) == (finishes,) * 2
    assert (len(sim.requests), sim.statistics().streams_open) == (1, 0)


def test_new_streams_are_refused_on_command(serve, dial, files):
    peer = dial(sim := serve())
    with web_client(files, base_url=sim.url, http2=True) as observer:
        assert observer.post("/disrupt", json={"how": "refuse"}).status_code == 200
        assert peer.ending(peer.ask()) == ErrorCodes.REFUSED_STREAM
        assert observer.post("/disrupt", json={"how": "refuse", "seconds": 0}).json()["streams_refused"] == 1
        assert observer.post("/disrupt", json={"how": "melt"}).status_code == 400
    assert peer.ending(peer.ask()) == "ended"


def test_a_stalled_connection_says_nothing_and_then_goes_on(serve, dial):
    sim = serve(faults=lambda request: Fault("stall", seconds=0.1) if request.prompt == "a" else None)
    peer = dial(sim)
    running = peer.ask("a")
    peer.ping()
    sim.disrupt("stall")
    waiting = peer.ask("b")
    peer.socket.settimeout(0.3)
    with pytest.raises(TimeoutError):
        peer.ping()
    assert len(sim.requests) == 1
    peer.socket.settimeout(30)
    sim.disrupt("stall", seconds=0)
    for id, prompt in [(running, "a"), (waiting, "b")]:
        assert (peer.ending(id), text(peer.bodies[id])) == ("ended", sim.answer(prompt))


def test_damaged_frames_harm_only_their_connection(serve, dial, caplog):
    sim, chance = serve(tokens=3), random.Random(0)
    for _ in range(60):
        peer = dial(sim)
        peer.flush = lambda: None
        peer.ask()
        peer.h2.increment_flow_control_window(5)
        peer.h2.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: 9})
        data = bytearray(peer.h2.data_to_send())
        data[chance.choice([*range(50), *range(-28, 0)])] = chance.randrange(chance.choice([10, 256]))
        peer.socket.sendall(data)
    peer = dial(sim)
    assert peer.ending(peer.ask()) == "ended" and not caplog.records
    peer.socket.sendall(b"\xff" * 9)
    assert peer.ending(0) == (ErrorCodes.PROTOCOL_ERROR, 1)


def test_what_cannot_be_done_is_said(serve):
    with pytest.raises(ValueError, match="needs cert_file"), Simulator(http2=True):
        pass
    with pytest.raises(ValueError, match="no HTTP/2 connection with the number 7"):
        serve().disrupt("reset", 7)


def test_the_benchmark_server(dial):
    with Server(http2=True) as server:
        peer = dial(server, server.ca_file)
        assert (peer.ending(peer.ask()), text(peer.bodies[1])) == ("ended", server.answer("hi"))
        server.disrupt("goaway")
        assert peer.ending(0) == (ErrorCodes.NO_ERROR, 1)
