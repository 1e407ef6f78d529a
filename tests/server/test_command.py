"""`streamkit serve`, as a process."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack

import httpx
import pytest

from streamkit_engine import Text
from streamkit_engine.workers import Worker
from tests.server.stage import BEARER, TOKEN, Reader, Site

SERVE = [sys.executable, "-m", "streamkit_engine", "serve", "--port", "0"]
MODEL = ["--model", "openai:any", "--base-url", "http://127.0.0.1:1"]


@pytest.fixture
def serve(tmp_path):
    with ExitStack() as stack:

        def start(*options, token=TOKEN):
            environment = {**os.environ, "STREAMKIT_TOKEN": token, "OPENAI_API_KEY": "none"}
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
            process = subprocess.Popen([*SERVE, *options], cwd=tmp_path, env=environment, text=True, **pipes)
            stack.enter_context(process)
            stack.callback(process.kill)
            process.url = process.stdout.readline().strip()
            return process

        yield start


@pytest.mark.anyio
@pytest.mark.parametrize("stop", ["SIGINT", "SIGKILL"])
async def test_a_stopped_server_leaves_streams_and_readers_to_the_next(serve, simulator, stop):
    sim = simulator(tokens=40, faults=["stall"])
    model = ["--model", "openai:any", "--base-url", sim.url]
    first = serve(*model)
    async with Site(base_url=first.url, headers=BEARER, trust_env=False, timeout=30) as site:
        await site.submit("a")
        reader = Reader(site, "a")
        await reader.take(1)
        async with site.events("a") as attached:
            await anext(attached)
            first.send_signal(signal.Signals[stop])
            assert first.wait(20) == (-signal.SIGKILL if stop == "SIGKILL" else 0)
        assert first.stderr.read() == ""
        site.base_url = serve(*model).url
        state = await reader.take()
    assert (state.text, state.done.finish_reason) == (sim.answer("a"), "stop")


@pytest.mark.anyio
async def test_with_redis_it_needs_no_model(serve, redis_url, puppets):
    process = serve("--store", redis_url)
    async with Site(base_url=process.url, headers=BEARER, trust_env=False, timeout=30) as site:
        await site.submit("a")
        async with Worker(redis_url, puppets), site.events("a") as events:
            await puppets["a"].say(Text("Hi"))
            assert (await anext(events))[1] == Text("Hi")
            process.terminate()
            assert (process.wait(20), process.stderr.read()) == (0, "")


def test_it_binds_to_loopback_and_prints_a_token_if_it_has_none(serve):
    process = serve(*MODEL, token="")
    assert process.url.startswith("http://127.0.0.1:")
    token = process.stderr.readline().removeprefix("Token: ").strip()
    with httpx.Client(base_url=process.url, trust_env=False) as client:
        assert client.get("/metrics").status_code == 401
        assert client.get("/metrics", headers={"Authorization": f"Bearer {token}"}).status_code == 200


def test_bad_usage_names_its_cause(serve):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        for options, cause in [
            ([], "needs --model"),
            ([*MODEL, "--port", str(busy.getsockname()[1])], "cannot listen"),
            ([*MODEL, "--store", "redis://127.0.0.1:1"], "streamkit worker"),
        ]:
            process = serve(*options)
            assert process.wait(30) == 2
            assert cause in process.stderr.read()


def test_a_missing_extra_says_what_to_install(tmp_path):
    code = (
        "import sys; sys.modules['starlette'] = None; from streamkit_engine.cli import main; sys.exit(main())"
    )
    command = [sys.executable, "-c", code, "serve", *MODEL]
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert ended.returncode == 2
    assert "pip install 'streamkit-engine[server]'" in ended.stderr
