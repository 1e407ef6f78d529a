"""Real SDKs and HTTP libraries against the simulator, and how sources are closed."""

import threading

import aiohttp
import anthropic
import anyio
import httpx
import httpx2
import openai
import pytest
import requests

from streamkit_engine.adapters import from_anthropic, from_openai, from_openai_responses
from streamkit_engine.adapters.closing import close_source
from streamkit_engine.chunks import Done, Text
from streamkit_engine.errors import RateLimited, SourceError, Truncated
from streamkit_engine.testing import Simulator
from tests.adapters.support import chat, fold, sse

pytestmark = pytest.mark.anyio
ASK = {"model": "any", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 99}


@pytest.fixture(scope="module")
def sim():
    with Simulator(tokens=12) as running:
        yield running


async def text_of(decoded):
    state = fold([chunk async for chunk in decoded])
    assert state.done.finish_reason == "stop"
    return state.text


@pytest.mark.parametrize("client", [openai.AsyncOpenAI, openai.OpenAI])
async def test_the_openai_sdk(sim, client):
    sdk = client(base_url=f"{sim.url}/v1", api_key="none", max_retries=0)
    for decoded in (
        from_openai(sdk.chat.completions.create(**ASK, stream=True)),
        from_openai(sdk.chat.completions.create(**ASK)),
        from_openai(sdk.chat.completions.stream(**ASK)),
        from_openai(sdk.chat.completions.with_streaming_response.create(**ASK, stream=True)),
        from_openai_responses(sdk.responses.create(model="any", input="Hi", stream=True)),
        from_openai_responses(sdk.responses.create(model="any", input="Hi")),
        from_openai_responses(sdk.responses.stream(model="any", input="Hi")),
    ):
        assert await text_of(decoded) == sim.answer("Hi")
    await close_source(sdk)


@pytest.mark.parametrize("client", [anthropic.AsyncAnthropic, anthropic.Anthropic])
async def test_the_anthropic_sdk(sim, client):
    sdk = client(base_url=sim.url, api_key="none", max_retries=0)
    for source in (
        sdk.messages.create(**ASK, stream=True),
        sdk.messages.create(**ASK),
        sdk.messages.stream(**ASK),
    ):
        assert await text_of(from_anthropic(source)) == sim.answer("Hi")
    await close_source(sdk)


async def test_http_responses(anyio_backend):
    with Simulator(tokens=12, faults=[429, None] * 5) as sim:
        url, body = f"{sim.url}/v1/chat/completions", {**ASK, "stream": True}

        async def check(request):
            with pytest.raises(RateLimited):
                await text_of(from_openai(request()))
            assert await text_of(from_openai(request())) == sim.answer("Hi")

        await check(lambda: requests.post(url, json=body, stream=True))
        async with httpx.AsyncClient() as old, httpx2.AsyncClient() as new:
            await check(lambda: old.stream("POST", url, json=body))
            await check(lambda: new.send(new.build_request("POST", url, json=body), stream=True))
        with httpx.Client() as blocking:
            await check(lambda: blocking.stream("POST", url, json=body))
        if anyio_backend == "asyncio":
            async with aiohttp.ClientSession() as session:
                await check(lambda: session.post(url, json=body))


async def test_a_broken_connection_passes_only_after_the_finish_reason():
    async def breaking(error, *events):
        yield sse(chat(content="a"), *events)
        raise error

    assert await text_of(from_openai(breaking(httpx2.ReadError(""), chat("stop")))) == "a"
    with pytest.raises(httpx2.ReadError):
        await text_of(from_openai(breaking(httpx2.ReadError(""))))
    with pytest.raises(KeyError):
        await text_of(from_openai(breaking(KeyError(), chat("stop"))))
    with pytest.raises(Truncated):
        await text_of(from_openai([chat(content="a")]))
    with pytest.raises(SourceError, match="int"):
        await text_of(from_openai(5))


class Stalling:
    closed = False

    async def __aiter__(self):
        yield chat(content="a")
        await anyio.sleep_forever()

    async def close(self):
        await anyio.lowlevel.checkpoint()
        self.closed = True


async def test_a_source_is_closed_when_cancelled_or_never_read():
    cancelled, unread = Stalling(), Stalling()
    with anyio.CancelScope() as scope:
        async for _ in from_openai(cancelled):
            scope.cancel()
    await from_openai(unread).aclose()
    assert cancelled.closed and unread.closed


async def test_batches_read_on_after_done_and_leave_a_generators_scope_alone():
    async def source():
        with anyio.fail_after(60):
            yield sse(chat("stop", content="a"), "[DONE]")
            yield b": trailer\n\n"

    done = Done(raw_finish_reason="stop")
    assert [batch async for batch in from_openai(source()).batches()] == [[Text("a"), done], []]
    assert await text_of(from_openai(source())) == "a"


async def test_a_blocking_source_holds_up_neither_the_loop_nor_cancellation():
    blocked, release, closed = threading.Event(), threading.Event(), threading.Event()

    def source():
        try:
            blocked.set()
            release.wait(60)
            yield b""
        finally:
            closed.set()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(text_of, from_openai(source()))
        await anyio.to_thread.run_sync(blocked.wait, 60)
        tasks.cancel_scope.cancel()
    assert not closed.is_set()
    release.set()
    assert await anyio.to_thread.run_sync(closed.wait, 60)
