"""Each wire fault, through a real socket."""

import os
import threading

import anyio
import pytest

from streamkit_engine import Limits, Rewind, StreamQueue, Timeouts, open_stream
from streamkit_engine.errors import AuthFailed, ProtocolError, ProviderError, QuotaSpent, TooLarge
from streamkit_engine.testing import Fault, Reply, ToolCall
from streamkit_engine.testing.faults import QUIRKS
from tests.client.asking import FORMATS, ask, client
from tests.scripts import shown

pytestmark = pytest.mark.anyio
RETRIED = "reset close eof eof_in_event bare_done late_error html_body empty_body 408 500 503".split()  # noqa: SIM905


@pytest.mark.parametrize("preset", FORMATS)
async def test_every_cut_is_retried(simulator, preset):
    sim = simulator(faults=lambda request: request.prompt if request.attempt == 1 else None)
    async with client(sim, preset, resume="restart", limits=Limits()) as llm, StreamQueue(1) as queue:
        streams = {fault: queue.enqueue(llm.source(fault)) for fault in RETRIED}
    for fault, stream in streams.items():
        assert (stream.result().text, stream.attempts) == (sim.answer(fault), 2), fault
        assert (stream.finish_reason, stream.usage.output_tokens >= 50) == ("stop", True)


@pytest.mark.parametrize("preset", FORMATS)
async def test_odd_framing_needs_no_retry(simulator, preset):
    sim = simulator(faults=lambda request: request.prompt, tokens=8)
    quirks = [quirk for quirk in (*map(str, QUIRKS), "not_streamed") if not quirk.startswith("tool")]
    quirks = [quirk for quirk in quirks if (preset, quirk[:6]) != ("gemini", "linger")]
    async with client(sim, preset) as llm, StreamQueue() as queue:
        streams = {quirk: queue.enqueue(llm.source(quirk)) for quirk in quirks}
    for quirk, stream in streams.items():
        assert (stream.result().text, stream.attempts) == (sim.answer(quirk), 1), quirk


@pytest.mark.parametrize("preset", FORMATS)
async def test_a_lingering_socket_does_not_hold_up_the_answer(simulator, preset):
    sim = simulator(faults=["linger"])
    with anyio.fail_after(20):
        assert (await ask(sim, preset)).result().text == sim.answer("hi")


@pytest.mark.parametrize("preset", FORMATS)
@pytest.mark.parametrize("stall", ["stall", "silent_stall"])
async def test_keep_alives_are_not_progress(simulator, preset, stall):
    sim, errors = simulator(faults=[stall]), []
    stream = await ask(
        sim, preset, timeouts=Timeouts(idle=0.4), on_retry=lambda attempt: errors.append(attempt.error)
    )
    assert (stream.result().text, errors[0].code) == (sim.answer("hi"), "idle")


@pytest.mark.parametrize("fault", ["different_retry", "shorter_retry"])
async def test_only_the_second_answer_remains(simulator, fault):
    sim = simulator(faults=[fault])
    stream = await ask(sim)
    assert stream.result().text == sim.answer("hi")
    assert sum(type(chunk) is Rewind for chunk in stream.seen) == 1


@pytest.mark.parametrize("preset", FORMATS)
async def test_a_cut_tool_call_is_never_repaired(simulator, preset):
    sim = simulator(
        reply=lambda _: Reply(tool_calls=[ToolCall("pay", {"amount": 12500})]), faults=["cut_tool_call"]
    )
    stream = await ask(sim, preset, {"tools": [{"type": "function", "function": {"name": "pay"}}]})
    assert [(call.name, call.args) for call in stream.result().tool_calls] == [("pay", {"amount": 12500})]
    assert (stream.attempts, stream.finish_reason) == (2, "tool_calls")


async def test_a_call_cut_by_the_token_limit_has_no_arguments(simulator):
    sim = simulator(reply=lambda _: Reply(tool_calls=[ToolCall("pay", {"amount": 12500})]))
    result = (await ask(sim, params={"max_tokens": 2})).result()
    assert (result.finish_reason, result.tool_calls[0].args) == ("length", None)
    assert result.tool_calls[0].raw_args == '{"amount":125'


@pytest.mark.parametrize("preset", FORMATS)
@pytest.mark.parametrize(
    ("fault", "kind"), [(400, ProviderError), (401, AuthFailed), (403, ProviderError), (404, ProviderError)]
)
async def test_a_permanent_refusal_gets_one_request(simulator, preset, fault, kind):
    sim = simulator(faults=[fault])
    error = (await ask(sim, preset)).error
    assert (type(error), error.status, len(sim.requests)) == (kind, fault, 1)


@pytest.mark.parametrize("preset", ["openai", "openai-responses", "anthropic"])
async def test_a_spent_quota_gets_one_request(simulator, preset):
    sim = simulator(faults=["quota"])
    assert (type((await ask(sim, preset)).error), len(sim.requests)) == (QuotaSpent, 1)


async def test_a_wrong_body_is_quoted(simulator):
    sim = simulator(faults=lambda request: None if request.is_probe else "html_body")
    error = (await ask(sim)).error
    assert isinstance(error, ProtocolError) and "<html" in str(error).lower()


async def test_a_stale_connection_is_retried_at_once(simulator):
    sim = simulator(
        faults=lambda request: "stale_connection" if (request.prompt, request.attempt) == ("b", 1) else None
    )
    async with client(sim) as llm, StreamQueue(1) as queue:
        streams = [queue.enqueue(llm.source(prompt)) for prompt in "ab"]
    assert (streams[1].result().text, streams[1].attempts, len(sim.requests)) == (sim.answer("b"), 1, 3)


@pytest.mark.parametrize("limit", ["max_event_bytes", "max_reply_bytes"])
async def test_size_limits(simulator, limit):
    stream = await ask(simulator(), **{limit: 100})
    assert isinstance(stream.error, TooLarge) and limit in str(stream.error) and stream.attempts == 1


async def test_abort_closes_the_connection_upstream(simulator):
    sim = simulator(faults=[Fault("silent_stall", after=3)])
    async with client(sim) as llm:
        async with open_stream(llm.source("hi")) as stream:
            async for _ in stream:
                break
        with anyio.fail_after(20):
            while sim.statistics().connections_open:
                await anyio.sleep(0.01)
    assert stream.status == "aborted" and sim.answer("hi").startswith(stream.text)


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="counts descriptors in /proc")
async def test_a_thousand_flaky_streams_end_right_and_leave_nothing():
    from benchmarks.server import Server

    def held():
        return len(os.listdir("/proc/self/fd")), len(anyio.get_running_tasks())

    with Server(tokens=30, tokens_per_second=100, fault_rate=0.3, max_faults_in_a_row=4) as server:
        await anyio.sleep(0.01)  # on trio, the test runner starts a thread at its first wait
        before, threads, seen = held(), set(threading.enumerate()), {}

        def on_flush(updates):
            for update in updates:
                seen.setdefault(update.id, []).extend(update.chunks)

        async with client(server, "llamacpp") as llm, StreamQueue(None, on_flush=on_flush) as queue:
            streams = [queue.enqueue(llm.source(f"prompt {n}"), id=f"prompt {n}") for n in range(1000)]
        assert held() == before
        assert set(threading.enumerate()) <= threads  # those of earlier tests may end meanwhile
    for stream in streams:
        assert stream.result().text == shown(seen[stream.id]) == server.answer(stream.id)
    assert sum(queue.statistics().retries.values()) > 250
