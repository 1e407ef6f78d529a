"""`streamkit worker` as real processes, which are killed, frozen and stopped."""

import asyncio
import signal
import subprocess
import sys

import anyio
import pytest

from benchmarks.chaos import Chaos
from benchmarks.cluster import Cluster
from benchmarks.redis_server import free_port
from streamkit_engine import Approval, StreamState
from streamkit_engine.queue.approval import approval_key, decision
from streamkit_engine.testing import Fault
from streamkit_engine.workers import Job
from tests.workers.helpers import followed, job, until

pytestmark = pytest.mark.anyio

PLUGINS = """
import os, signal

from streamkit_engine.agents import tool


def note(text: str) -> str:
    with open("calls", "a") as calls:
        print(os.getpid(), file=calls)
    return "noted"


careful = tool(note, approval=True)


SOURCES = {"poison": lambda job: os.kill(os.getpid(), signal.SIGKILL)}
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "plugins.py").write_text(PLUGINS)
    return tmp_path


async def test_every_answer_and_every_reader_is_right_under_chaos(service, redis_server, simulator):
    class Held(Chaos):
        async def _strike(self):
            await super()._strike()
            stalls.clear()
            sim.outage(0.01, "reset")

    def fault(request):
        return Fault("stall", after=8) if stalls else None

    # Every attempt stalls until the last blow has been struck, however slow the machine.
    stalls = [True]
    sim = simulator(tokens=120, tokens_per_second=100, faults=fault)
    with Cluster(redis_server, sim.url) as cluster:
        chaos = Held(cluster, service, ["--resume", "prefill", "--lease", "1"])
        outcome = await chaos.run(30, sim.answer, servers=1)
    assert outcome.faults == []
    assert outcome.running_at_restart
    assert len(outcome.takeovers) == 4
    assert all(outcome.takeovers.values())


async def test_a_frozen_worker_writes_nothing_and_its_successor_may_die(
    service, redis_server, simulator, folder
):
    def fault(request):
        # The first worker's reply, with its tool call, arrives while it is frozen. The second gets none.
        if request.attempt == 1:
            frozen.send_signal(signal.SIGSTOP)
        return Fault("stall", after=0) if request.attempt == 2 else None

    sim, options = simulator(tool_steps=1, faults=fault), ["--tools", "plugins:note", "--lease", "1"]
    with Cluster(redis_server, sim.url, folder) as cluster:
        frozen = await cluster.add_worker(*options)
        await service.submit("a", job("Hi"))
        await until(lambda: sim.requests)
        successor = await cluster.add_worker(*options)
        await until(lambda: len(sim.requests) == 2)
        frozen.send_signal(signal.SIGCONT)
        await until(
            lambda: frozen.name.encode() in redis_server.command("ZRANGE", "streamkit:workers", 0, -1)
        )
        await anyio.sleep(0.3)
        assert not (folder / "calls").exists()
        assert not StreamState((await service.store.get("a")).entry.chunks).tool_calls
        successor.kill()
        assert (await followed(service, "a")).text.endswith(sim.answer("Hi"))
        assert (folder / "calls").read_text() == f"{frozen.pid}\n"
        assert cluster.tracebacks() == []


async def test_an_approval_is_given_after_its_worker_has_died(service, redis_server, simulator, folder):
    async def asked():
        return [c for c in (await service.store.get("a")).entry.chunks if type(c) is Approval]

    sim, options = simulator(tool_steps=1), ["--tools", "plugins:careful", "--lease", "1"]
    with Cluster(redis_server, sim.url, folder) as cluster:
        first = await cluster.add_worker(*options)
        await service.submit("a", job("Hi"))
        await until(asked)
        first.kill()
        second = await cluster.add_worker(*options)
        await until(lambda: cluster.streams_of(second))
        [approval] = await asked()
        assert await service.tell("a", approval_key(approval.id).name, decision(True))
        assert (await followed(service, "a")).text.endswith(sim.answer("Hi"))
    assert (folder / "calls").read_text() == f"{second.pid}\n"
    assert len(sim.requests) == 2


async def test_a_job_that_keeps_killing_workers_ends_as_an_error(service, redis_server, folder):
    with Cluster(redis_server, f"http://127.0.0.1:{free_port()}", folder) as cluster:
        options = ["--sources", "plugins:SOURCES", "--lease", "1"]
        workers = await asyncio.gather(*(cluster.add_worker(*options) for _ in range(5)))
        await service.submit("poison", Job(source="poison"))
        assert (await followed(service, "poison")).error.kind == "WorkersDied"
        assert [worker.poll() for worker in workers].count(None) >= 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "needs --model, or --sources"),
        (["--sources", "plugins:note"], "must be a dict"),
        (["--sources", "absent:SOURCES"], "No module named 'absent'"),
        (["--sources", "plugins:SOURCES"], "Redis at 127.0.0.1"),
    ],
)
def test_bad_usage_is_one_line_without_the_password(redis_server, folder, options, message):
    url = f"redis://:s3cret@127.0.0.1:{redis_server.port}"
    command = [sys.executable, "-m", "streamkit_engine", "worker", "--store", url, *options]
    ended = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert (ended.returncode, ended.stderr.count("\n")) == (2, 1)
    assert message in ended.stderr
    assert "s3cret" not in ended.stderr
