"""Other libraries' exceptions and providers' refusals, in our terms."""

import http.client
import json
import ssl

import aiohttp.web
import anyio
import fastapi
import httpcore
import httpx
import pytest
import requests
import starlette.exceptions
import urllib3

from streamkit_engine import Error, Limits, StreamQueue, resumable
from streamkit_engine.adapters import from_openai
from streamkit_engine.adapters.failures import classify, provider_error
from streamkit_engine.errors import AuthFailed, ConnectionLost, ProviderError, QuotaSpent, RateLimited
from streamkit_engine.testing import Simulator
from tests.adapters.support import chat, fold, sse
from tests.scripts import answer, script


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


REQUEST, SERVER = (ProviderError, False), (ProviderError, True)
LIMIT, KEY, SPENT = (RateLimited, True), (AuthFailed, False), (QuotaSpent, False)


def quota(id):
    return {"status": "RESOURCE_EXHAUSTED", "details": [{"violations": [{"quotaId": id}]}]}


@pytest.mark.parametrize(
    ("status", "error", "owner"),
    [
        (401, {}, KEY),
        (402, {}, SPENT),
        (403, {}, REQUEST),
        (429, quota("GenerateRequestsPerDayPerProjectPerModel-FreeTier"), SPENT),
        (429, quota("GenerateRequestsPerMinutePerProjectPerModel"), LIMIT),
        (400, {"status": "INVALID_ARGUMENT", "details": [{"reason": "API_KEY_INVALID"}]}, KEY),
        (400, {"message": "Not in your country. Please enable billing on your project."}, SPENT),
        (503, {"status": "UNAVAILABLE", "message": "The model is overloaded."}, LIMIT),
        (503, {}, SERVER),
        (400, {"message": "You have reached your specified workspace API usage limits."}, SPENT),
        (429, {"type": "rate_limit_error", "details": {"error_code": "enforced_spend_limit_reached"}}, SPENT),
        (
            402,
            {"message": "Or fewer max_tokens", "metadata": {"reason": "in_flight_budget_exhausted"}},
            LIMIT,
        ),
        (
            402,
            {"metadata": {"reason": "weight_exceeds_budget", "limit_source": "openrouter_credits"}},
            REQUEST,
        ),
        (402, {"message": "This request requires more credits, or fewer max_tokens."}, REQUEST),
        (402, {"message": "More credits, or fewer max_tokens. You can only afford 0."}, SPENT),
        (402, {"message": "Prompt tokens limit exceeded: 9000 > 800."}, REQUEST),
        (403, {"metadata": {"limit_source": "openrouter_key_limit"}}, SPENT),
        (403, {"metadata": {"reasons": ["violence"], "flagged_input": "insufficient_quota"}}, REQUEST),
        (429, {"metadata": {"raw": '{"error": {"code": "insufficient_quota"}}'}}, LIMIT),
        (429, {"message": "Rate limit exceeded: free-models-per-day."}, SPENT),
        (429, "Your team has either used all available credits or reached its spending limit.", SPENT),
        (400, "Incorrect API key provided: xa***.", KEY),
        (498, {}, LIMIT),
        (429, {"type": "exceeded_current_quota_error"}, SPENT),
        (429, {"code": "1113"}, SPENT),
        (429, {"code": "1302"}, LIMIT),
        (200, {"type": "throttlingException"}, LIMIT),
        (200, {"type": "validationException"}, REQUEST),
        (200, {"code": 402, "metadata": {"reason": "in_flight_budget_exhausted"}}, LIMIT),
    ],
    ids=str,
)
def test_each_error_goes_to_its_owner(status, error, owner):
    read = provider_error(json.dumps({"error": error}).encode(), status)
    assert (type(read), read.retryable) == owner


def test_every_code_of_a_failed_response():
    from openai.types.responses import ResponseError

    codes = ResponseError.model_fields["code"].annotation.__args__
    retried = {code for code in codes if provider_error({"error": {"code": code}}).retryable}
    assert retried == {"server_error", "rate_limit_exceeded", "vector_store_timeout"}


@pytest.mark.parametrize(
    ("tokens", "requests", "owner"), [("500", "9", REQUEST), ("20", "9", LIMIT), ("500", "0", LIMIT)]
)
def test_a_prompt_above_mistrals_budget_for_a_minute(tokens, requests, owner):
    headers = {
        "x-ratelimit-limit-tokens-minute": "500",
        "x-ratelimit-remaining-tokens-minute": tokens,
        "x-ratelimit-remaining-req-minute": requests,
    }
    error = provider_error({"code": "1300", "type": "rate_limited"}, 429, headers)
    assert (type(error), error.retryable) == owner


def test_bedrock_names_its_error_in_a_header():
    error = provider_error({"Message": "Expired"}, 403, {"x-amzn-errortype": "ExpiredTokenException:ns"})
    assert (type(error), error.message, error.code) == (AuthFailed, "Expired", "ExpiredTokenException")


@pytest.mark.parametrize("raw", ["Too long", '{"error": {"message": "Too long"}}', {"message": "Too long"}])
def test_openrouters_real_message(raw):
    body = {"error": {"message": "Provider returned error", "code": 400, "metadata": {"raw": raw}}}
    assert provider_error(body).message == "Provider returned error: Too long"


def test_the_refused_parameter_is_kept_also_through_a_chunk():
    error = provider_error(b'{"error": {"message": "No", "param": "reasoning_effort"}}', 400)
    assert error.param == Error.of(error).exception().param == "reasoning_effort"


class Denied(Exception):
    status_code = 401


@pytest.mark.anyio
@pytest.mark.parametrize(
    "error",
    [
        starlette.exceptions.HTTPException(401),
        fastapi.HTTPException(503, headers={"retry-after": "1"}),
        aiohttp.web.HTTPUnauthorized(),
        Denied(),
    ],
    ids=lambda error: type(error).__module__,
)
async def test_an_applications_own_error_fails_only_its_stream(error):
    limits = Limits()
    async with StreamQueue(1) as queue:
        failed, other = (
            queue.enqueue(resumable(each, limits=limits)) for each in (script(error), answer("a"))
        )
    assert (classify(error), failed.error, failed.attempts, other.result().text) == (None, error, 1, "a")


def test_repeated_headers():
    websockets = pytest.importorskip("websockets")
    headers = websockets.Headers([("Set-Cookie", "a"), ("Set-Cookie", "b"), ("Retry-After", "3")])
    error = classify(
        websockets.InvalidStatus(websockets.Response(503, "", headers, bytearray(b'{"message": "Later"}')))
    )
    assert (error.status, error.retryable, error.retry_after, error.message) == (503, True, 3, "Later")
    assert provider_error(b"", 429, {"retry-after": "3, 3"}).retry_after == 3


def test_classify_never_raises():
    class Odd(Exception):
        def __getattr__(self, name):
            raise RuntimeError(name)

    looping = type("URLError", (Exception,), {})()
    looping.__cause__ = looping
    assert classify(Odd()) is classify(looping) is None
