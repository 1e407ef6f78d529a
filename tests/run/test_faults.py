"""Bad rows, outages and hung tools, through the command with its default policies."""

import asyncio
import os
import selectors
import signal
import sys
import time
from functools import partial
from pathlib import Path

import anyio
import pytest

from streamkit_engine.testing import Fault

SPEED = 20


class QuickSelector(selectors.DefaultSelector):
    def select(self, timeout=None):
        return super().select(timeout and timeout / SPEED)


class QuickLoop(asyncio.SelectorEventLoop):
    """Real sockets, and a clock that runs fast."""

    def __init__(self):
        super().__init__(QuickSelector())

    def time(self):
        return time.monotonic() * SPEED


@pytest.fixture
def quickly(monkeypatch):
    monkeypatch.setattr(anyio, "run", partial(anyio.run, backend_options={"loop_factory": QuickLoop}))


def kind_of(request):
    return request.prompt.split()[0]


def failed_kinds(here):
    return sorted({row["prompt"].split()[0] for row in here.read() if row["status"] != "done"})


@pytest.mark.usefixtures("quickly")
def test_bad_rows_fail_and_all_others_finish_in_one_run(here):
    faults = {
        "403": 403,
        "500": 500,
        "402": 402,
        "401": 401,
        "429": Fault("status", status=429, retry_after=3600),
    }
    sim = here.serve(
        faults=lambda request: faults.get(kind_of(request)),
        reply=lambda request: "a" + " " * 10_000 if kind_of(request) == "drip" else "fine",
        tokens_per_second=SPEED,
    )
    kinds = ["403"] * 40 + ["429", "drip"] + ["500"] * 70 + ["good"] * 20 + ["402", "401"] + ["good"] * 80
    here.write([f"{kind} {number}" for number, kind in enumerate(kinds)])
    ended = here.run("--max-attempts", "2")
    assert ("100 done, 114 failed\n" in ended.err, "was stopped" in ended.err) == (True, False)
    assert failed_kinds(here) == ["401", "402", "403", "429", "500", "drip"]
    order = [kind_of(request) for request in sim.requests if "x-streamkit-probe" not in request.headers]
    assert order.count("good") == 100
    assert "good" not in order[order.index("429", order.index("429") + 1) :]  # only that row waited


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX")
def test_bad_rows_then_an_interrupt_then_a_rerun(here):
    def faults(request):
        if request.prompt == "good 301":
            os.kill(os.getpid(), signal.SIGINT)
        return 403 if kind_of(request) == "bad" else None

    here.serve(faults=faults)
    here.write([f"{'good' if number % 20 else 'bad'} {number}" for number in range(600)])
    assert here.run("--concurrency", "8").code == 130
    assert "570 done" in here.run("--concurrency", "8").err
    assert failed_kinds(here) == ["bad"]
    assert sum(prompt.startswith("good") for prompt in here.asked()) == 570


@pytest.mark.usefixtures("quickly")
@pytest.mark.parametrize(("rows", "fault"), [(7, 503), (300, Fault("reset", after=1))])
def test_a_job_waits_out_half_a_minute_of_faults_with_few_requests(here, rows, fault):
    began = []

    def faults(request):
        began.append(time.monotonic())
        return fault if began[-1] < began[0] + 30 / SPEED else None

    sim = here.serve(faults=faults)
    here.write(prompts := [f"prompt {number}" for number in range(rows)])
    assert here.run().code == 0
    assert [row["text"] for row in here.read()] == list(map(sim.answer, prompts))
    assert sum(bool(request.fault) for request in sim.requests) < 40 + 3 * min(rows, 64)


@pytest.mark.usefixtures("quickly")
def test_an_address_where_nothing_listens_stops_the_job_and_leaves_its_rows_pending(here):
    here.write([f"prompt {number}" for number in range(200)])
    ended = here.run("--concurrency", "4")
    assert (ended.code, "the job was stopped" in ended.err) == (1, True)
    assert {row["status"] for row in here.read()[4:]} == {"pending"}


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX")
def test_a_hung_tool_withholds_neither_the_output_nor_the_exit(here):
    Path("hung_tools.py").write_text(
        "import threading\n"
        "def wait(text: str) -> str:\n"
        "    if text.startswith('hang'): threading.Event().wait()\n"
        "    return 'ok'\n"
    )
    here.serve(tool_steps=1)
    here.write(["hang", "fine"])
    process = here.start("--tools", "hung_tools:wait")
    here.wait_until(lambda: here.status()["counts"].get("done") == 1)
    process.send_signal(signal.SIGINT)
    assert any(line.startswith("Stopping") for line in process.stderr)
    process.send_signal(signal.SIGINT)
    assert (process.wait(30), [row["status"] for row in here.read()]) == (130, ["pending", "done"])
