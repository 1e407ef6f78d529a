"""`api_key=` as a function."""

import threading

import anyio
import pytest

from streamkit_engine import ConfigError, StreamQueue
from streamkit_engine.errors import AuthFailed
from streamkit_engine.providers import tokens
from tests.client.asking import ask, client

pytestmark = pytest.mark.anyio
OLD, NEW = "made-up-token-that-expired", "made-up-token-that-is-new"


class Vault:
    """It gives each of `answers` once, and then the last again."""

    def __init__(self, *answers):
        self.answers, self.calls = answers, 0

    def plain(self):
        answer = self.answers[min(self.calls, len(self.answers) - 1)]
        self.calls += 1
        if isinstance(answer, Exception):
            raise answer
        return answer

    async def awaited(self):
        await anyio.sleep(0.01)
        return self.plain()

    def wrapped(self):
        return self.awaited()


@pytest.mark.parametrize("kind", ["plain", "awaited", "wrapped"])
async def test_a_crowd_asks_once_and_once_more_after_a_401(simulator, kind):
    sims, vault = [simulator(api_key=NEW, tokens=1) for _ in range(2)], Vault(OLD, NEW)
    options = {"base_url": [sim.url for sim in sims], "api_key": getattr(vault, kind)}
    async with client(sims[0], **options) as llm, StreamQueue(None) as queue:
        streams = [queue.enqueue(llm.source(str(n))) for n in range(60)]
    assert {(stream.status, stream.attempts) for stream in streams} == {("done", 1)}
    assert vault.calls == 2


async def test_each_function_in_a_list_serves_its_own_address(simulator):
    sims = [simulator(api_key=key, tokens=1) for key in (OLD, NEW, "fixed")]
    options = {"base_url": [sim.url for sim in sims], "api_key": [lambda: OLD, Vault(NEW).awaited, "fixed"]}
    async with client(sims[0], **options) as llm, StreamQueue(None) as queue:
        for n in range(30):
            queue.enqueue(llm.source(str(n)))
    assert [{request.status for request in sim.requests} for sim in sims] == [{200}] * 3


@pytest.mark.parametrize(("answers", "requests"), [((OLD, NEW, "third"), 2), ((OLD,), 1)])
async def test_a_token_that_is_still_refused_fails_and_is_not_shown(simulator, answers, requests):
    sim, vault = simulator(api_key="another"), Vault(*answers)
    error = (await ask(sim, api_key=vault.plain)).error
    assert isinstance(error, AuthFailed) and "[redacted]" in str(error) and "made-up" not in repr(error)
    assert (vault.calls, len(sim.requests)) == (2, requests)


async def test_a_slow_function_does_not_hold_up_the_loop(simulator):
    called, released = threading.Event(), threading.Event()

    def slow():
        called.set()
        return NEW if released.wait(30) else OLD

    async with client(simulator(api_key=NEW), api_key=slow) as llm, StreamQueue() as queue:
        stream = queue.enqueue(llm.source("hi"))
        await anyio.to_thread.run_sync(called.wait)
        released.set()
    assert stream.status == "done"


@pytest.mark.parametrize(
    ("answer", "words"), [(KeyError("gone"), "raised KeyError"), (None, "NoneType"), ("a\nb", "one line")]
)
async def test_a_broken_function_is_named_and_nothing_is_sent(simulator, answer, words):
    sim = simulator()
    error = (await ask(sim, api_key=Vault(answer).plain)).error
    assert isinstance(error, AuthFailed) and words in str(error) and sim.requests == []


async def test_a_function_that_lost_its_connection_is_tried_again(simulator):
    assert (
        await ask(simulator(api_key=NEW), api_key=Vault(ConnectionResetError(), NEW).plain)
    ).status == "done"


async def test_those_who_wait_share_a_failure_but_not_a_cancellation():
    vault, outcomes = Vault(KeyError(), NEW), []
    shared = tokens.Tokens(vault.awaited)

    async def get(within=30):
        with anyio.move_on_after(within):
            try:
                outcomes.append((await shared.get()).value)
            except AuthFailed:
                outcomes.append(None)

    for limits in [30] * 5, [0, 30, 30]:
        async with anyio.create_task_group() as group:
            for limit in limits:
                group.start_soon(get, limit)
    assert (outcomes[:7], vault.calls) == ([None] * 5 + [NEW] * 2, 2)


async def test_an_old_token_is_replaced_before_it_is_refused():
    shared = tokens.Tokens(Vault(OLD, NEW).plain)
    (await shared.get()).given_at -= 61
    assert (await shared.get()).value == NEW


async def test_azure_takes_a_functions_token_as_a_bearer(simulator):
    sim = simulator()
    await ask(sim, "azure", api_key=lambda: NEW)
    assert (
        sim.requests[0].headers["authorization"] == f"Bearer {NEW}"
        and "api-key" not in sim.requests[0].headers
    )


def test_a_key_of_another_type_is_refused(simulator):
    with pytest.raises(ConfigError, match="bytes"):
        client(simulator(), api_key=b"key")
