"""HTTP, clean-up, and the simulator in other processes."""

import gc
import json
import signal
import socket
import ssl
import subprocess
import sys
import threading
import warnings
from contextlib import ExitStack, closing
from http.client import HTTPSConnection
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

from benchmarks.server import Server
from streamkit_engine.testing import Simulator
from tests.testing.wire import PATHS, ask, body_for, connect, eventually, send, text

BODY = json.dumps(body_for("chat")).encode()
SIMULATE = """
import argparse, signal, sys
from streamkit_engine.cli import simulate
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it ignored
parser = argparse.ArgumentParser()
simulate.add_arguments(parser)
sys.exit(simulate.main(parser.parse_args()))
"""


def dial(url):
    return socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2])), timeout=30)


def is_listening(url):
    try:
        dial(url).close()
    except ConnectionError:
        return False
    return True


@pytest.mark.anyio
async def test_it_serves_either_back_end(simulator):
    sim = simulator()
    async with httpx.AsyncClient(base_url=sim.url, trust_env=False) as client:
        assert text((await client.post(PATHS["chat"], content=BODY)).content) == sim.answer("hi")


def test_keep_alive_with_plain_and_chunked_bodies(simulator):
    sim = simulator()
    with connect(sim) as connection:
        for body in (BODY, iter([BODY[:9], BODY[9:]]), BODY):
            connection.request("POST", "/beta/chat/completions?x=1", body, {"X-Mark": "yes"})
            assert text(connection.getresponse().read()) == sim.answer("hi")
    assert [request.connection for request in sim.requests] == [1, 1, 1]
    request = sim.requests[1]
    assert (request.path, request.headers["x-mark"]) == ("/beta/chat/completions?x=1", "yes")
    assert request.body == body_for("chat")
    eventually(lambda: sim.statistics().connections_open == 0)


def test_expect_continue(simulator):
    with dial(simulator().url) as client, client.makefile("rb") as reader:
        head = b"POST /chat/completions HTTP/1.1\r\nExpect: 100-continue\r\nConnection: close\r\n"
        client.sendall(head + b"Content-Length: %d\r\n\r\n" % len(BODY))
        assert reader.readline() == b"HTTP/1.1 100 Continue\r\n"
        client.sendall(BODY)
        assert reader.read().endswith(b"[DONE]\n\n\r\n0\r\n\r\n")


@pytest.mark.parametrize(
    "data", [b"nonsense\r\n\r\n", b"POST / HTTP/1.1\r\nContent-Length: 99999999999\r\n\r\n"]
)
def test_bad_http(simulator, data):
    with dial(simulator().url) as client:
        client.sendall(data)
        assert client.recv(99).startswith(b"HTTP/1.1 400")


def test_an_unread_reply_waits_for_its_reader(simulator):
    sim = simulator(tokens=200_000, record=False)
    with send(sim, PATHS["chat"], body_for("chat")) as response:
        # Each call is a turn of the simulator's loop, and 2,000 turns could send everything.
        assert max(sim.statistics().tokens_generated for _ in range(2000)) < 150_000
        assert response.read().count(b'"content"') == 200_001
    assert sim.requests == [] and sim.statistics().requests_per_prompt == {}


def test_nothing_is_left_behind():
    threads = set(threading.enumerate())
    gc.collect()
    with ExitStack() as clients, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ResourceWarning)
        with Simulator(faults=["stall"]) as sim:
            response = clients.enter_context(send(sim, PATHS["chat"], body_for("chat")))
            for _ in range(20):
                clients.enter_context(dial(sim.url))
        with pytest.raises(Exception, match=r"IncompleteRead|reset"):
            response.read()
        assert sim.statistics().connections_open == 0 and not is_listening(sim.url)
        del sim
        gc.collect()
    assert not caught
    assert set(threading.enumerate()) <= threads


def test_the_plugin_does_not_load_the_simulator():
    code = "import sys, streamkit_engine.testing.plugin; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "streamkit_engine.testing.provider" not in loaded


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX signals")
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_the_command(stop):
    command = [sys.executable, "-c", SIMULATE, "--tokens", "5", "--faults", "none,503"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            sim = SimpleNamespace(url=process.stdout.readline().strip())
            assert "simulated" in process.stderr.readline()
            assert text(ask(sim).data) == Simulator(tokens=5).answer("hi")
            assert ask(sim).status == 503
        finally:
            process.send_signal(stop)
        assert (process.stderr.read(), process.wait()) == ("", 0)


def test_the_command_explains_a_busy_port(simulator):
    command = [sys.executable, "-c", SIMULATE, "--port", simulator().url.rpartition(":")[2]]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 2 and result.stderr.startswith("streamkit simulate: ")


def test_the_benchmark_server_over_tls():
    with Server(tls=True, tokens=30_000) as server:
        context = ssl.create_default_context(cafile=server.ca_file)
        with closing(HTTPSConnection(server.url.removeprefix("https://"), context=context)) as connection:
            connection.request("POST", PATHS["chat"], BODY)
            assert text(connection.getresponse().read()) == server.answer("hi")
            server.outage(600)
            connection.request("POST", PATHS["chat"], BODY)
            assert connection.getresponse().status == 503
        assert server.statistics().tokens_generated == 30_000
    assert not is_listening(server.url)


def test_the_benchmark_server_dies_with_its_parent():
    code = (
        "import os, benchmarks.server as s; x = s.Server(); print(x.__enter__().url, flush=True); os._exit(0)"
    )
    url = subprocess.check_output([sys.executable, "-c", code], text=True, cwd=Path(__file__).parents[2])
    eventually(lambda: not is_listening(url))
