"""The SDKs' and HTTP libraries' real errors, from a real socket, are classified without importing them."""

from itertools import product

import aiohttp
import anthropic
import httpx
import openai
import pytest

from streamkit_engine import resumable
from streamkit_engine.adapters import from_anthropic, from_openai
from streamkit_engine.testing import Fault
from tests.client.asking import QUICKLY
from tests.scripts import finished

pytestmark = pytest.mark.anyio
REQUEST = {"model": "m", "messages": [{"role": "user", "content": "hi"}], "max_tokens": 99, "stream": True}


@pytest.mark.filterwarnings("error:code property")
@pytest.mark.parametrize(
    ("library", "anyio_backend"),
    [*product(["openai", "anthropic", "httpx"], ["asyncio", "trio"]), ("aiohttp", "asyncio")],
)
async def test_transient_errors_are_retried_and_permanent_ones_not(simulator, library):
    transient = [
        "stale_connection",
        "reset",
        "close",
        "late_error",
        Fault("status", status=429, retry_after=9),
    ]
    sim, asked = simulator(faults=[*transient, None, 400]), []
    url, options = f"{sim.url}/v1/chat/completions", {"api_key": "k", "max_retries": 0}
    http, start = {
        "openai": (
            lambda: openai.AsyncOpenAI(base_url=f"{sim.url}/v1", **options),
            lambda: from_openai(http.chat.completions.create(**REQUEST)),
        ),
        "anthropic": (
            lambda: anthropic.AsyncAnthropic(base_url=sim.url, **options),
            lambda: from_anthropic(http.messages.create(**REQUEST)),
        ),
        "httpx": (httpx.AsyncClient, lambda: from_openai(http.stream("POST", url, json=REQUEST))),
        "aiohttp": (
            aiohttp.ClientSession,
            lambda: from_openai(http.post(url, json=REQUEST, raise_for_status=True)),
        ),
    }[library]
    async with http() as http:
        source = resumable(start, retry=QUICKLY, on_retry=asked.append)
        assert (await finished(source)).result().text == sim.answer("hi")
        assert asked[-1].delay == QUICKLY.max_retry_after
        refused = await finished(source)
    assert (refused.status, refused.attempts) == ("error", 1)
