"""Graceful stops, and tools that never return."""

import json
import signal
import subprocess
import sys
import threading
import time

import anyio
import pytest

from streamkit_engine import Agent, StreamQueue, ToolCall, ToolContext, ToolRunner, tool
from streamkit_engine.agents import execution
from streamkit_engine.journal import SQLiteJournal
from streamkit_engine.testing import Reply
from streamkit_engine.testing import ToolCall as Asked
from tests.agents.support import Script, Tape, calling, client, run, until

pytestmark = pytest.mark.anyio


class Bank:
    """Payments that end when they are released."""

    def __init__(self):
        self.begun, self.released = [], set()

    def tool(self, kind):
        def pay(amount: int):
            self.begun.append(amount)
            while amount not in self.released:
                time.sleep(0.002)
            return f"paid {amount}"

        async def pay_async(amount: int):
            self.begun.append(amount)
            await until(lambda: amount in self.released)
            return f"paid {amount}"

        return tool(pay if kind == "sync" else pay_async, name="pay")


@pytest.mark.parametrize("kind", ["sync", "async"])
async def test_running_tools_store_their_results_and_nothing_else_starts(simulator, tmp_path, kind):
    bank = Bank()
    script = Script(Reply(tool_calls=[Asked("pay", {"amount": n}) for n in (1, 2, 3)]), "Done.")
    async with client(simulator(reply=script)) as llm:
        source = Agent(llm, [bank.tool(kind)], tool_concurrency=2).source("Pay")
        async with SQLiteJournal(tmp_path / "j") as journal, StreamQueue(journal=journal) as queue:
            stream = queue.enqueue(source, id="s")
            await until(lambda: len(bank.begun) == 2)
            first, second = bank.begun
            async with anyio.create_task_group() as group:
                group.start_soon(queue.drain)
                await until(lambda: queue.concurrency == 0)
                bank.released.add(first)
                await until(lambda: any(call.result for call in stream.tool_calls))
                assert not stream.status.finished
                bank.released |= {1, 2, 3}
        assert (stream.status, bank.begun, script.steps) == ("aborted", [first, second], [0])
        async with SQLiteJournal(tmp_path / "j") as journal:
            result = (await run(source, id="s", journal=journal)).result()
    assert [call.result for call in result.tool_calls] == ["paid 1", "paid 2", "paid 3"]
    assert (sorted(bank.begun), script.steps) == ([1, 2, 3], [0, 1])


async def test_no_step_starts_after_the_last_tool(simulator):
    bank, tape, script = Bank(), Tape(), Script(calling("pay", amount=1), "Done.")
    async with client(simulator(reply=script)) as llm:
        source = Agent(llm, [bank.tool("async")]).source("Pay")
        async with StreamQueue(journal=tape) as queue:
            stream = queue.enqueue(source)
            await until(lambda: bank.begun)
            bank.released.add(1)
            await queue.drain()
        assert (stream.attempts, script.steps, tape.entries[-1].status.finished) == (1, [0], False)
        assert (await run(source, journal=tape)).result().tool_calls[0].result == "paid 1"
    assert (bank.begun, script.steps) == ([1], [0, 1])


async def test_streams_that_run_no_tool_are_handed_over_at_once(simulator, tmp_path):
    bank, ask = Bank(), tool(lambda: 1, name="ask", approval=True)
    replies = {"pay": calling("pay", amount=1), "ask": calling("ask")}
    sim = simulator(
        reply=lambda r: replies.get(r.prompt), faults=lambda r: "stall" if r.prompt == "talk" else None
    )
    async with (
        client(sim) as llm,
        SQLiteJournal(tmp_path / "j") as journal,
        StreamQueue(journal=journal) as queue,
        anyio.create_task_group() as group,
    ):
        agent = Agent(llm, [bank.tool("async"), ask])
        paying, asking, talking = (queue.enqueue(agent.source(each)) for each in ("pay", "ask", "talk"))
        await until(lambda: bank.begun and asking.approvals and talking.text)
        group.start_soon(queue.drain)
        await until(lambda: asking.status.finished and talking.status.finished)
        assert not paying.status.finished
        bank.released.add(1)


@pytest.mark.parametrize("kind", ["sync", "async"])
async def test_a_tool_that_outlasts_the_grace_is_unknown_and_not_repeated(simulator, monkeypatch, kind):
    monkeypatch.setattr(execution, "_THREAD_PATIENCE", 0.01)
    bank, tape, script = Bank(), Tape(), Script(calling("pay", amount=1), "Done.")
    async with client(simulator(reply=script)) as llm:
        source = Agent(llm, [bank.tool(kind)]).source("Pay")
        async with StreamQueue(journal=tape) as queue:
            queue.enqueue(source)
            await until(lambda: bank.begun)
            await queue.drain(0.01)
        bank.released.add(1)
        assert (await run(source, journal=tape)).result().tool_calls[0].outcome_unknown
    assert bank.begun == [1]


def test_a_thread_that_is_left_behind_may_still_report_and_return(anyio_backend, monkeypatch):
    monkeypatch.setattr(execution, "_THREAD_PATIENCE", 0.01)
    release, threads, reported = threading.Event(), [], []

    def slow(context: ToolContext):
        threads.append(threading.current_thread())
        release.wait(20)
        context.progress("late")
        reported.append(context.cancelled)

    async def main():
        async with ToolRunner([slow]) as runner, anyio.create_task_group() as group:
            group.start_soon(runner.run, [ToolCall("1", "slow", {})])
            await until(lambda: threads)
            group.cancel_scope.cancel()

    anyio.run(main, backend=anyio_backend)
    release.set()
    threads[0].join(20)
    assert reported == [True]


HUNG = """
import pathlib, threading
from streamkit_engine import tool

@tool(timeout={timeout})
def look(topic: str):
    if topic.startswith("hang"):
        pathlib.Path("hanging").touch()
        threading.Event().wait()
    return "seen"
"""


@pytest.mark.parametrize("interrupted", [False, True])
def test_a_hung_tool_does_not_keep_a_command_from_its_output_or_its_exit(simulator, tmp_path, interrupted):
    if interrupted and sys.platform == "win32":
        pytest.skip("needs SIGINT")
    (tmp_path / "mine.py").write_text(HUNG.format(timeout=None if interrupted else 0.5))
    (tmp_path / "in.jsonl").write_text('{"prompt": "fine"}\n{"prompt": "hang"}\n')
    command = [sys.executable, "-m", "streamkit_engine", "run", "in.jsonl", "-o", "out.jsonl", "-q"]
    command += ["--model", "vllm:m", "--base-url", simulator(tool_steps=1).url, "--tools", "mine:look"]
    with subprocess.Popen([*command, "--concurrency", "1"], cwd=tmp_path, stderr=subprocess.PIPE) as process:
        try:
            if interrupted:
                anyio.run(until, (tmp_path / "hanging").exists)
                process.send_signal(signal.SIGINT)
                assert b"Ctrl-C again" in process.stderr.readline()
                process.send_signal(signal.SIGINT)
            assert process.wait(30) == (130 if interrupted else 0)
        finally:
            process.kill()
    fine, hung = map(json.loads, (tmp_path / "out.jsonl").read_text("utf-8").splitlines())
    assert (fine["status"], hung["status"]) == ("done", "pending" if interrupted else "done")
    assert interrupted or hung["unknown_outcomes"][0]["name"] == "look"
