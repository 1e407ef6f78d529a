"""Whose fault is it? Bad rows, outages, limits and interrupts, against an endpoint on the virtual clock."""

import math
import random
from collections import Counter
from functools import partial

import anyio
import pytest
from tenacity import stop_after_attempt

from streamkit_engine import Done, Limits, Retry, StreamQueue, Text, resumable
from streamkit_engine.errors import (
    AuthFailed,
    ConnectFailed,
    ConnectionLost,
    ProviderError,
    QuotaSpent,
    RateLimited,
    Unavailable,
)
from streamkit_engine.journal.folding import Snapshot, fold, pending
from tests.core.test_limits import bucket

pytestmark = pytest.mark.anyio

BAD_ROWS = {
    400: lambda: ProviderError("too long", status=400, retryable=False),
    401: lambda: AuthFailed("stray", status=401),
    402: lambda: QuotaSpent("too dear", status=402),
    403: lambda: ProviderError("flagged", status=403, retryable=False),
    404: lambda: ProviderError("no such file", status=404, retryable=False),
    429: lambda: RateLimited("not this one", status=429, retry_after=3600),
    500: lambda: ProviderError("crashed", status=500),
}
OUTAGES = {
    "503": lambda: ProviderError("down", status=503),
    "refused": lambda: ConnectFailed("refused"),
    "overloaded": lambda: RateLimited("overloaded", status=529),
    "cuts": lambda: ConnectionLost("reset"),
}
PROBE = "probe"


class World:
    """`bad` has the status that a row always gets. `trouble(now)` is the error that every request gets."""

    def __init__(self, bad=(), trouble=lambda now: None, limit=lambda now: None):
        self.bad, self.trouble, self.limit = dict(bad), trouble, limit
        self.began = anyio.current_time()
        self.sent = []
        self.stored = {}

    @property
    def now(self):
        return anyio.current_time() - self.began

    async def answer(self, row):
        self.sent.append((self.now, row))
        assert row not in self.stored or self.stored[row].entry.status != "done"
        error = self.trouble(self.now) or self.limit(self.now)
        error = error or (BAD_ROWS[self.bad[row]]() if row in self.bad else None)
        await anyio.sleep(0.02)
        if type(error) is not ConnectionLost and error:
            raise error
        yield Text("one")
        await anyio.sleep(0.05 if row == PROBE else 0.5)
        if error:
            raise error
        yield Text(f" {row}")
        yield Done()

    async def claim(self, claims):
        return [self.stored.setdefault(int(each.id), Snapshot(pending(each.id))).entry for each in claims]

    async def write(self, entries):
        for entry in entries:
            self.stored[int(entry.id)] = fold(self.stored[int(entry.id)], [(0, entry)])
        return ()

    async def job(self, rows, concurrency=64, patient=False, limits=None, **options):
        self.limits = limits or Limits()
        options |= {"limits": self.limits, "probe": partial(self.answer, PROBE)}
        async with StreamQueue(concurrency, journal=self, patient=patient) as queue:
            self.streams = [
                queue.enqueue(resumable(partial(self.answer, row), **options), id=str(row))
                for row in range(rows)
            ]
        return self.streams

    def check(self):
        """Every good row is done, and every bad one has failed by itself, whatever it met last."""
        for row, stream in enumerate(self.streams):
            if row in self.bad:
                assert stream.error.status in (self.bad[row], 429, 503, 529, None) and not stream.error.fatal
            else:
                assert stream.result().text == f"one {row}"


def during(start, seconds, error):
    return lambda now: error() if start <= now < start + seconds else None


@pytest.mark.parametrize("concurrency", [1, 64])
@pytest.mark.parametrize("status", BAD_ROWS)
async def test_a_run_of_bad_rows_at_the_start_fails_alone(status, concurrency):
    world = World(dict.fromkeys(range(70), status))
    await world.job(100, concurrency)
    world.check()


async def test_one_rows_long_retry_after_holds_nobody_else():
    world = World({5: 429})
    streams = await world.job(300, 10)
    world.check()
    assert max(stream.timings.finished for stream in streams[6:]) - world.began < 1.25 * 300 * 0.52 / 9


@pytest.mark.parametrize("rows", [1, 7, 300])
@pytest.mark.parametrize("outage", OUTAGES)
async def test_an_outage_is_waited_out_with_few_requests(outage, rows):
    world = World(trouble=during(1, 30, OUTAGES[outage]))
    limits = Limits()
    await world.job(1, limits=limits)
    await anyio.sleep(1)
    world.stored.clear()
    await world.job(rows, 300, limits=limits, retry=Retry(stop=stop_after_attempt(2)))
    world.check()
    assert len([at for at, _ in world.sent if 5 < at < 31]) < 20
    assert world.now < 45


@pytest.mark.parametrize("outage", OUTAGES)
async def test_an_outage_that_lasts_fails_even_one_stream_after_max_wait(outage):
    world = World(trouble=during(0.1, math.inf, OUTAGES[outage]))
    _, stream = await world.job(2, 1, limits=Limits(max_wait=40))
    assert (type(stream.error), stream.error.fatal) == (Unavailable, True)
    assert 40 < world.now < 48


@pytest.mark.parametrize("concurrency", [1, 64, 300])
@pytest.mark.parametrize("status", [400, 401, 402, 403, 404])
async def test_a_really_bad_key_quota_or_model_stops_a_job_within_seconds(status, concurrency):
    world = World(trouble=lambda now: BAD_ROWS[status]())
    streams = await world.job(concurrency + 200, concurrency)
    assert (streams[-1].attempts, streams[-1].error.fatal) == (0, True)
    assert str(BAD_ROWS[status]()) in str(streams[-1].error)
    assert world.now < 5 and len(world.sent) < 100


async def test_a_quota_that_runs_out_in_mid_job_blames_no_row():
    world = World(trouble=during(3, math.inf, BAD_ROWS[402]))
    streams = await world.job(500)
    assert {stream.error.fatal for stream in streams if stream.error} == {True}
    assert len([at for at, _ in world.sent if at > 3]) < 70


@pytest.mark.parametrize("error", [BAD_ROWS[401], BAD_ROWS[404], OUTAGES["refused"]])
async def test_patient_streams_wait_for_as_long_as_it_takes_and_say_why(error):
    world = World(trouble=during(0, 600, error))
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(partial(world.job, 100, 10, patient=True))
        await anyio.sleep(500)
        assert str(error()) in world.limits.trouble
    world.check()
    assert (world.limits.trouble, world.now < 610, len(world.sent) < 450) == (None, True, True)


@pytest.mark.parametrize("status", [400, 403, 500])
async def test_an_endpoint_that_dislikes_only_probes_is_not_given_up(status):
    world = World({PROBE: status, 3: 500, 4: 402})
    streams = await world.job(50, 4)
    assert [stream.status for stream in streams].count("done") == 48


async def test_one_attempt_means_one_request_even_in_an_outage():
    world = World(trouble=lambda now: OUTAGES["503"]())
    [stream] = await world.job(1, retry=Retry(stop=stop_after_attempt(1)))
    assert (stream.error.status, len(world.sent)) == (503, 1)


async def test_a_limit_of_one_request_now_and_then_is_not_used_up_by_probes():
    world = World(limit=bucket(0.1, 1, None))
    await world.job(12)
    world.check()
    assert world.now < 300


@pytest.mark.parametrize("seed", range(25))
async def test_any_mix_of_mishaps(seed):
    chance = random.Random(seed)
    random.seed(seed)  # the jitter
    rows = chance.choice([3, 30, 150])
    bad = {
        row: chance.choice([*BAD_ROWS]) for row in range(rows) if chance.random() < chance.choice([0, 0.1])
    }
    for _ in range(chance.randrange(3)):
        start = chance.randrange(rows)
        bad |= dict.fromkeys(
            range(start, min(start + chance.randrange(70), rows)), chance.choice([*BAD_ROWS])
        )
    # An address that has never answered is taken for a wrong one, so a refusal must not meet a new client.
    kinds = [kind for name, kind in OUTAGES.items() if name != "refused"]
    outages = [
        during(50 * number + chance.uniform(0, 8), chance.uniform(0, 35), chance.choice(kinds))
        for number in range(chance.randrange(3))
    ]
    rate = chance.choice([None, None, 3, 40])
    world = World(
        bad,
        lambda now: next(filter(None, (outage(now) for outage in outages)), None),
        bucket(rate, rate, chance.choice([None, 1])) if rate else lambda now: None,
    )
    concurrency, interrupts = chance.choice([1, 4, 16, 64]), chance.randrange(3)
    for _ in range(interrupts):
        with anyio.move_on_after(chance.uniform(0, 20)):
            await world.job(rows, concurrency)
    await world.job(rows, concurrency)
    world.check()

    asked = Counter(row for _, row in world.sent)
    assert asked.total() - asked[PROBE] < (1 + interrupts) * (
        12 * len(bad) + 2 * rows + 40 * len(outages) + 20
    )
    assert asked[PROBE] < (1 + interrupts) * (8 * len(bad) + rows / 2 + 25 * len(outages) + 10)


async def test_a_max_wait_below_the_gap_between_trials_still_ends_the_wait():
    world = World(trouble=lambda now: OUTAGES["503"]())
    streams = await world.job(3, limits=Limits(max_wait=0.1))
    assert ({type(stream.error) for stream in streams}, world.now < 5) == ({Unavailable}, True)
