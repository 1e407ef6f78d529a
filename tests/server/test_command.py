"""`streamkit serve`, as a process."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack

import anyio
import httpx
import pytest

from benchmarks.cluster import Cluster
from streamkit_engine import Text
from streamkit_engine.testing import Fault, Reply, ToolCall
from streamkit_engine.workers import RedisService, Worker
from tests.server.stage import BEARER, TOKEN, Reader, Site, until
from tests.workers.helpers import followed, job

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


PAYMENT = """
import os, time


def pay() -> str:
    with open("payments", "a") as payments:
        print(os.getpid(), file=payments)
    while not os.path.exists("cleared"):
        time.sleep(0.01)
    return "receipt 7"
"""


def pays_until_it_has_a_receipt(request):
    has_receipt = request.prompt != "pay" or "receipt 7" in request.tool_results
    return None if has_receipt else Reply(tool_calls=[ToolCall("pay")])


@pytest.mark.anyio
@pytest.mark.parametrize("signals", [1, 2])
async def test_a_sigterm_during_a_payment_waits_for_it_and_a_second_does_not(
    serve, simulator, tmp_path, signals
):
    (tmp_path / "bank.py").write_text(PAYMENT)
    sim = simulator(reply=pays_until_it_has_a_receipt, tokens=5)
    options = ["--model", "openai:any", "--base-url", sim.url, "--tools", "bank:pay", "--grace", "100"]
    first = serve(*options)
    async with Site(base_url=first.url, headers=BEARER, trust_env=False, timeout=30) as site:
        await site.submit("pay")
        await until((tmp_path / "payments").exists)
        first.terminate()
        if signals == 2:
            first.send_signal(signal.SIGINT)  # at once, while it still closes its connections
            assert first.wait(20) == 0
            return
        assert "Waiting for running tools" in first.stderr.readline()
        (tmp_path / "cleared").touch()
        assert (first.wait(20), first.stderr.read()) == (0, "")
        site.base_url = serve(*options).url
        assert (await site.row("pay", "done"))["text"] == sim.answer("pay")
    assert (tmp_path / "payments").read_text() == f"{first.pid}\n"


@pytest.mark.anyio
async def test_a_stopping_worker_passes_idle_streams_on_and_keeps_its_lease_for_a_payment(
    redis_server, simulator, tmp_path
):
    def fault(request):
        return Fault("stall", after=2) if (request.prompt, request.attempt) == ("idle", 1) else None

    (tmp_path / "bank.py").write_text(PAYMENT)
    sim = simulator(reply=pays_until_it_has_a_receipt, faults=fault, tokens=5)
    options = ["--tools", "bank:pay", "--lease", "1", "--grace", "100"]
    with Cluster(redis_server, sim.url, tmp_path) as cluster:
        async with RedisService(redis_server.url) as service:
            first = await cluster.add_worker(*options)
            await service.submit_many({id: job(id) for id in ("pay", "idle")})
            await until(lambda: (tmp_path / "payments").exists() and len(sim.requests) == 2)
            first.terminate()
            await cluster.add_worker(*options)
            assert (await followed(service, "idle")).text == sim.answer("idle")
            await anyio.sleep(1.2)  # a whole lease
            assert cluster.streams_of(first) == ["pay"]
            assert [each.name for each in await service.workers() if each.stopping] == [first.name]
            (tmp_path / "cleared").touch()
            assert (await followed(service, "pay")).text == sim.answer("pay")
        assert (first.wait(20), cluster.tracebacks()) == (0, [])
    assert (tmp_path / "payments").read_text() == f"{first.pid}\n"
