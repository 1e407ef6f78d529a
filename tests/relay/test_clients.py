"""What is particular to the drop-in clients. test_sdks.py puts every fault through them."""

import asyncio
import gc
import threading
import time
from importlib import import_module

import anyio
import httpx2
import openai
import pytest

from streamkit_engine.errors import ConfigError
from streamkit_engine.relay import async_http_client, http_client
from tests.relay import sdks
from tests.relay.support import PATHS, QUICK, chat, question, sse, stream, until

CHAT = PATHS["openai"]


def relay_threads():
    return [each for each in threading.enumerate() if each.name == "streamkit"]


@pytest.mark.anyio
async def test_it_continues_where_told_the_preset_and_a_cancelled_reader_closes_the_upstream(simulator):
    sim = simulator(
        faults=lambda request: None if request.attempt > 1 or request.is_probe else request.prompt
    )
    async with async_http_client(preset="llamacpp", retry=QUICK) as http:
        assert await sdks.async_chat(sim.url, http)("eof") == sim.answer("eof")
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(sdks.async_chat(sim.url, http), "silent_stall")
            await anyio.to_thread.run_sync(until, lambda: sim.statistics().streams_open)
            tasks.cancel_scope.cancel()
        until(lambda: not sim.statistics().streams_open)
    assert not relay_threads()


def test_an_async_client_serves_one_event_loop_after_another(simulator):
    sim, http = simulator(), async_http_client()
    ask = sdks.async_chat(sim.url, http)
    assert [asyncio.run(ask(each)) for each in "ab"] == [sim.answer(each) for each in "ab"]
    asyncio.run(http.aclose())


def test_what_is_forgotten_is_closed(simulator):
    sim, http = simulator(faults=["silent_stall"]), http_client()
    http.send(http.build_request("POST", sim.url + CHAT, json=question("openai")), stream=True)
    gc.collect()
    until(lambda: not sim.statistics().streams_open)
    del http
    gc.collect()
    assert not relay_threads()


def test_closing_the_client_breaks_its_replies(simulator):
    sim = simulator(faults=["silent_stall"])
    with http_client() as http:
        reply = http.send(http.build_request("POST", sim.url + CHAT, json=question("openai")), stream=True)
    with pytest.raises(httpx2.RemoteProtocolError):
        reply.read()


def test_the_sdk_does_not_retry_what_we_have_given_up_and_its_time_limit_holds(scripted):
    provider = scripted(
        stream(b'{"error": {"code": "insufficient_quota"}}', head="429 No"), [lambda: time.sleep(2)]
    )
    with openai.OpenAI(base_url=provider.url, api_key="k", http_client=http_client()) as sdk:
        with pytest.raises(openai.RateLimitError):
            sdk.chat.completions.create(model="m", messages=[])
        assert len(provider.seen) == 1
        with pytest.raises(openai.APITimeoutError):
            sdk.with_options(timeout=0.1, max_retries=0).chat.completions.create(model="m", messages=[])


def test_a_slow_reader_holds_up_the_provider(scripted):
    event, end = sse(chat("word " * 20_000)), sse(chat(finish="stop"), b"[DONE]")
    provider = scripted(stream(*[event] * 300, end))
    with http_client() as http, http.stream("POST", provider.url + CHAT, json=question("openai")) as reply:
        time.sleep(0.3)
        assert provider.sent < 200 * len(event)
        assert reply.read() == event * 300 + end


@pytest.mark.parametrize(
    "option", [{"deliver": "all"}, {"resume": "yes"}, {"preset": "mine"}, {"retry": 3}, {"rpm": 0}]
)
def test_a_bad_option_is_named(option):
    with pytest.raises(ConfigError, match=next(iter(option))):
        http_client(**option)


@pytest.mark.parametrize(("example", "tool_steps"), [("pydantic_ai_client", 1), ("langchain_client", 0)])
def test_the_examples_survive_a_cut_and_run_each_tool_once(simulator, example, tool_steps, capsys):
    sim = simulator(tokens=30, tool_steps=tool_steps, faults=["eof", None, "reset"][: 2 * tool_steps + 1])
    texts = asyncio.run(import_module(f"examples.{example}").answer_all(f"{sim.url}/v1", ["Oslo", "Lima"]))
    assert texts == [sim.answer("Oslo"), sim.answer("Lima")]
    assert capsys.readouterr().out.count("Looking up") == 2 * tool_steps
