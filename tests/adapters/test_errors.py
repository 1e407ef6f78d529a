"""Other libraries' exceptions and providers' refusals, in our terms."""

import http.client
import ssl

import anyio
import httpcore
import httpx
import pytest
import requests
import urllib3

from streamkit_engine.adapters import from_openai
from streamkit_engine.adapters.failures import classify, provider_error
from streamkit_engine.errors import ConnectionLost, QuotaSpent, RateLimited
from streamkit_engine.testing import Simulator
from tests.adapters.support import chat, fold, sse


async def finished_then(error):
    async def source():
        yield sse(chat(content="a"), chat("stop"))
        raise error

    return fold([chunk async for chunk in from_openai(source())])


@pytest.mark.anyio
@pytest.mark.parametrize(
    "error",
    [
        ConnectionResetError(),
        ConnectionLost("ours"),
        http.client.IncompleteRead(b""),
        anyio.EndOfStream(),
        httpcore.ReadError(),
        ssl.SSLError("bad record mac"),  # httpx lets this through unwrapped
        urllib3.exceptions.SSLError(),
    ],
    ids=repr,
)
async def test_a_broken_connection_is_retryable_and_spares_a_finished_answer(error):
    assert classify(error).retryable
    assert (await finished_then(error)).text == "a"


@pytest.mark.anyio
@pytest.mark.parametrize("error", [FileNotFoundError(), httpx.UnsupportedProtocol("")], ids=repr)
async def test_a_mistake_is_neither_retried_nor_hidden(error):
    assert classify(error) is None
    with pytest.raises(type(error)):
        await finished_then(error)


def test_a_bad_certificate_is_not_retried():
    assert not classify(ssl.SSLCertVerificationError()).retryable


@pytest.mark.parametrize("library", [httpx, requests])
def test_raise_for_status_is_classified_by_a_body_that_has_been_read(library):
    ask = {"model": "any", "messages": [{"role": "user", "content": "Hi"}]}
    with Simulator(faults=["quota", 429]) as sim:
        for expected in (QuotaSpent, RateLimited):
            with pytest.raises((httpx.HTTPStatusError, requests.HTTPError)) as raised:
                library.post(f"{sim.url}/v1/chat/completions", json=ask).raise_for_status()
            assert type(classify(raised.value)) is expected


@pytest.mark.parametrize("date", ["1 Jan x 00:00:00 -5000", "1 Jan 99999 0:0", "1 Jan 2020 0:0:" + "9" * 400])
def test_an_impossible_retry_after_is_ignored(date):
    assert provider_error(b"", 429, {"retry-after": date}).retry_after is None
