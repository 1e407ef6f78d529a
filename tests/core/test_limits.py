"""The fleet's policies, against endpoints modelled on the virtual clock."""

import random
from collections import deque

import anyio
import pytest

from streamkit_engine import Done, Limits, StreamQueue, Text, Usage, resumable
from streamkit_engine.errors import (
    AuthFailed,
    ConnectFailed,
    ProviderError,
    RateLimited,
    Unavailable,
)
from streamkit_engine.policies.limits import Applicant
from tests.scripts import answer

pytestmark = pytest.mark.anyio


class Endpoint:
    """`refuse(now)` gives the error for a request, if any."""

    def __init__(self, refuse=lambda now: None, round_trip=0.02, duration=0.5):
        self.refuse, self.round_trip, self.duration = refuse, round_trip, duration
        self.began = anyio.current_time()
        self.sent, self.refusals = [], 0

    @property
    def now(self):
        return anyio.current_time() - self.began

    async def __call__(self):
        self.sent.append(self.now)
        error = self.refuse(self.now)
        await anyio.sleep(self.round_trip)
        if error:
            self.refusals += 1
            raise error
        await anyio.sleep(self.duration / 2)
        yield Text("x")
        await anyio.sleep(self.duration / 2)
        yield Usage(50, 50)
        yield Done()

    async def job(self, prompts, concurrency=100, limits=None, **options):
        source = resumable(
            self, limits=limits or Limits(), probe=self if Endpoint.probes else None, **options
        )
        async with StreamQueue(concurrency) as queue:
            return [queue.enqueue(source) for _ in range(prompts)]


@pytest.fixture(autouse=True, params=["with a probe", "without"])
def probes(request):
    Endpoint.probes = request.param == "with a probe"


def bucket(rate, burst, retry_after):
    level, last = burst, 0

    def refuse(now):
        nonlocal level, last
        level, last = min(burst, level + (now - last) * rate), now
        if level < 1:
            return RateLimited("slow down", status=429, retry_after=retry_after)
        level -= 1
        return None

    return refuse


def sliding(rate, window, retry_after):
    passed = deque()

    def refuse(now):
        while passed and passed[0] <= now - window:
            passed.popleft()
        if len(passed) >= rate * window:
            return RateLimited("slow down", status=429, retry_after=retry_after)
        passed.append(now)
        return None

    return refuse


def all_done(streams):
    return all(stream.status == "done" for stream in streams)


@pytest.mark.parametrize(
    ("rate", "limiter", "size", "retry_after"),
    [
        (40, bucket, 40, None),
        (40, bucket, 40, 1),
        (40, bucket, 40, 0.02),
        (40, sliding, 1, None),
        (40, sliding, 1, 1),
        (2, bucket, 2, None),
        (5, bucket, 300, 1),
        (120, bucket, 120, None),
    ],
)
async def test_an_unannounced_limit_is_found(rate, limiter, size, retry_after):
    endpoint = Endpoint(limiter(rate, size, retry_after))
    prompts = max(800, rate * 20)
    assert all_done(await endpoint.job(prompts))
    assert endpoint.refusals < prompts / 10
    assert (prompts - (size if size > rate else 0)) / endpoint.sent[-1] > 0.85 * rate


async def test_the_pace_recovers_when_the_limit_is_lifted():
    limited = bucket(5, 5, None)
    endpoint = Endpoint(lambda now: limited(now) if now < 10 else None)
    assert all_done(await endpoint.job(3000))
    assert endpoint.now < 70  # 600 s at the old pace


@pytest.mark.parametrize(("refused", "pauses"), [(1, False), (4, True)])
async def test_only_several_refusals_in_a_row_pause_every_stream(refused, pauses):
    refusals = iter([None] * 50 + [RateLimited("busy", retry_after=5)] * refused)
    endpoint = Endpoint(lambda now: next(refusals, None))
    assert all_done(await endpoint.job(200, concurrency=10))
    refused_at = endpoint.sent[50]
    assert pauses != any(refused_at + 0.03 < at < refused_at + 5 for at in endpoint.sent)


async def test_refusals_that_have_nothing_to_do_with_the_rate_do_not_stall_the_job():
    chance = random.Random(3)
    endpoint = Endpoint(lambda now: RateLimited("blip") if chance.random() < 0.08 else None)
    assert all_done(await endpoint.job(2000))
    assert endpoint.now < 17  # 10.4 s with no refusals


async def test_rpm_and_tpm():
    endpoint = Endpoint()
    await endpoint.job(61, limits=Limits(rpm=120))
    assert endpoint.sent[-1] == pytest.approx(30, abs=0.1)
    endpoint = Endpoint()  # each request is settled at 100 tokens, whatever was estimated
    await endpoint.job(101, limits=Limits(tpm=6000))
    assert endpoint.sent[-1] == pytest.approx(100, abs=1)


async def test_a_request_above_the_whole_budget_does_not_hang():
    endpoint = Endpoint()
    assert all_done(await endpoint.job(2, limits=Limits(tpm=10)))
    assert endpoint.now < 62


@pytest.mark.parametrize("unit", ["requests", "tokens"])
async def test_limit_headers_hold_requests_until_the_reset(unit):
    limits, began = Limits(), anyio.current_time()
    left = {"requests": "2", "tokens": "600"}[unit]
    headers = {f"x-ratelimit-remaining-{unit}": left, f"x-ratelimit-reset-{unit}": "0m6.5s"}
    limits.read_headers(await limits.admit(Applicant()), headers)
    sent = [(await limits.admit(Applicant())).sent_at - began for _ in range(3)]
    assert sent == pytest.approx([0, 0, 6.5], abs=0.001)


@pytest.mark.parametrize(
    "error", [ProviderError("down", status=503), ConnectFailed("refused"), RateLimited("busy")]
)
async def test_an_outage_is_probed_not_stormed(error):
    endpoint = Endpoint(lambda now: error if 3 < now < 23 else None, duration=2)
    assert all_done(await endpoint.job(2000, concurrency=1000))
    assert len([at for at in endpoint.sent if 5 < at < 23]) < 15
    assert endpoint.now < 37


@pytest.mark.parametrize("error", [ProviderError("down", status=503), RateLimited("busy")])
async def test_the_wait_is_bounded(error):
    endpoint = Endpoint(lambda now: error)
    streams = await endpoint.job(500)
    assert {type(stream.error) for stream in streams} == {Unavailable}
    assert str(error) in str(streams[-1].error)
    assert endpoint.now < 135 and len(endpoint.sent) < 110


@pytest.mark.parametrize("prompts", [1, 500])
@pytest.mark.parametrize(
    "error", [ConnectFailed("refused"), ProviderError("no model", status=404, retryable=False)]
)
async def test_an_endpoint_that_never_answered_fails_within_seconds(prompts, error):
    endpoint = Endpoint(lambda now: error)
    streams = await endpoint.job(prompts)
    assert all(str(error) in str(stream.error) for stream in streams)
    assert endpoint.now < 8 and len(endpoint.sent) < 50


async def test_a_bad_key_stops_the_job_and_a_later_one_may_try_again():
    endpoint, limits = Endpoint(lambda now: AuthFailed("bad key") if now < 5 else None), Limits()
    streams = await endpoint.job(500, limits=limits)
    assert {(type(stream.error), str(stream.error)) for stream in streams} == {(AuthFailed, "bad key")}
    assert sum(stream.attempts for stream in streams) + Endpoint.probes == len(endpoint.sent) < 40
    await anyio.sleep(20)
    assert all_done(await endpoint.job(50, limits=limits))


async def test_streams_skip_an_endpoint_that_is_down_when_they_have_a_fallback():
    endpoint = Endpoint(lambda now: ProviderError("down", status=503))
    streams = await endpoint.job(500, fallback=[answer(0.5, "other")])
    assert {stream.result().text for stream in streams} == {"other"}
    assert endpoint.now < 4 and len(endpoint.sent) < 50


async def test_a_line_is_let_through_in_a_few_rounds_of_the_loop():
    limits, admitted = Limits(), []
    spent = {"x-ratelimit-remaining-requests": "0", "x-ratelimit-reset-requests": "5s"}
    limits.read_headers(await limits.admit(Applicant()), spent)

    async def ask(number):
        admitted.append(await limits.admit(Applicant()))

    async with anyio.create_task_group() as group:
        for number in range(30):
            group.start_soon(ask, number)
        await anyio.sleep(5)
        for _ in range(8):
            await anyio.lowlevel.checkpoint()
        assert len(admitted) == 30
