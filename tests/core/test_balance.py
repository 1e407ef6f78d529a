"""How a pool shares its load, on the virtual clock."""

import math
import random
from functools import partial

import anyio
import pytest

from streamkit_engine import Done, Limits, StreamQueue, Text, Usage
from streamkit_engine.errors import ConnectFailed, RateLimited, StreamTimeout
from streamkit_engine.resume.driver import drive
from streamkit_engine.resume.probe import send_probe
from streamkit_engine.resume.resumable import Resumable
from streamkit_engine.resume.route import FactoryRoute, make_policy

pytestmark = pytest.mark.anyio


class Replica:
    """It writes 100 tokens a second divided by `slowness`, for `room` requests at once."""

    def __init__(self, slowness=1, room=math.inf, error=None, error_after=0.01):
        self.slowness, self.error, self.error_after = slowness, error, error_after
        self.room = anyio.CapacityLimiter(room)
        self.chance = random.Random(1)
        self.asked = self.tokens = 0

    async def answer(self):
        self.asked += 1
        if self.error:
            await anyio.sleep(self.error_after)
            raise self.error
        tokens = self.chance.randint(50, 150)
        async with self.room:
            yield Text("a")
            await anyio.sleep(tokens / 100 * self.slowness)
        self.tokens += tokens
        yield Usage(1, tokens)
        yield Done()


class Pooled(Resumable):
    def __init__(self, replicas, tasks):
        self.replicas, self.tasks, self.limits, self.policy = replicas, tasks, Limits(), make_policy()
        self.limits.serve(len(replicas))

    async def probe(self, ticket):
        ask = partial(drive, self.replicas[ticket.member].answer)
        self.tasks.start_soon(send_probe, ask, self.limits, self.policy.timeouts, ticket)

    def routes(self, sink):
        route = FactoryRoute(None, None, self.policy, self.limits, self.probe)
        route.at = lambda member: FactoryRoute(self.replicas[member].answer, None, self.policy)
        return [route]


async def tokens_a_second(replicas, concurrency=30, requests=900):
    """Until the line is empty, since the last few requests cannot keep every slot busy."""
    began = anyio.current_time()
    async with anyio.create_task_group() as tasks:
        source = Pooled(replicas, tasks)
        async with StreamQueue(concurrency) as queue:
            streams = [queue.enqueue(source) for _ in range(requests)]
            await streams[-concurrency].wait()
            speed = sum(each.tokens for each in replicas) / (anyio.current_time() - began)
        tasks.cancel_scope.cancel()
    assert {stream.status for stream in streams} == {"done"}
    return speed


@pytest.mark.parametrize("concurrency", [1, 4, 30])
async def test_equal_replicas_get_equal_shares(concurrency):
    replicas = [Replica() for _ in range(3)]
    await tokens_a_second(replicas, concurrency, 450)
    assert [each.asked for each in replicas] == pytest.approx([150] * 3, rel=0.1)


@pytest.mark.parametrize(("room", "best"), [(10, 1000 + 1000 + 333), (math.inf, 3000)])
async def test_a_slow_replica_gets_less(room, best):
    assert (
        await tokens_a_second([Replica(1, room), Replica(3, room), Replica(1, room)], requests=1800)
        > 0.9 * best
    )


@pytest.mark.parametrize(
    "broken",
    [
        {"error": ConnectFailed("refused")},
        {"error": RateLimited("busy", status=429, retry_after=20)},
        {"error": StreamTimeout("silent", code="first_chunk"), "error_after": 2},
    ],
)
async def test_the_others_share_the_load_of_one_that_is_down_or_limited(broken):
    replicas = [Replica(), Replica(**broken), Replica()]
    assert await tokens_a_second(replicas) > 0.9 * 3000
    assert replicas[0].asked == pytest.approx(replicas[2].asked, rel=0.1)
    assert replicas[1].asked < 50


async def test_a_replica_that_comes_back_gets_its_share_again():
    replicas = [Replica(), Replica(error=ConnectFailed("refused"))]

    async def mend():
        await anyio.sleep(5)
        replicas[1].error = None

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(mend)
        await tokens_a_second(replicas)
    assert replicas[1].tokens > 0.3 * replicas[0].tokens
