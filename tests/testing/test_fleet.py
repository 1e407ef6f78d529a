"""Limits, outages and pacing. Times are bounded only from below, which load cannot upset."""

import json
import time
from contextlib import ExitStack
from http.client import HTTPException

import pytest

from streamkit_engine.testing.limits import Limits
from streamkit_engine.testing.options import Options
from tests.testing.wire import PATHS, ask, body_for, deltas, events, eventually, fetch, read_until, send, text


def admitted(times, tokens=1, **options):
    limits = Limits(Options(**options), now=0)
    return [now for now in times if not limits.admit(tokens, now)]


def test_a_bucket_gives_a_burst_and_then_its_rate():
    assert admitted([n / 8 for n in range(13)], request_limit=2) == [0, 0.125, 0.5, 1, 1.5]


def test_a_fixed_window_refills_at_once():
    assert admitted([n / 8 for n in range(13)], request_limit=2, limit_window="fixed") == [0, 0.125, 1, 1.125]


def test_a_request_larger_than_the_budget_is_served_and_paid_off():
    assert admitted(range(7), tokens=300, token_limit=100) == [0, 3, 6]


@pytest.mark.parametrize("window", ["bucket", "fixed"])
def test_the_stated_wait_is_enough(window):
    limits = Limits(Options(token_limit=100, limit_window=window), now=0)
    limits.admit(250, 0)
    wait = limits.admit(50, 0.25)
    assert limits.admit(50, 0.24 + wait) and not limits.admit(50, 0.26 + wait)


def test_a_limit_is_unannounced_by_default(simulator):
    sim = simulator(request_limit=0.001)
    served, refused = ask(sim), ask(sim)
    assert (served.status, refused.status, sim.statistics().refusals) == (200, 429, 1)
    assert not [name for name in refused.headers if "retry" in name or "limit" in name]


@pytest.mark.parametrize(
    ("style", "header"),
    [("openai", "x-ratelimit-limit-tokens"), ("anthropic", "anthropic-ratelimit-tokens-limit")],
)
def test_announced_limits(simulator, style, header):
    sim = simulator(token_limit=1, tokens=500, limit_headers=style, limit_retry_after=True)
    assert ask(sim).headers[header] == "60"
    assert 300 < int(ask(sim).headers["retry-after"]) < 510


def test_an_outage_cuts_running_streams_and_ends(simulator):
    sim = simulator(faults=["silent_stall"])
    with send(sim, PATHS["chat"], body_for("chat")) as response:
        sim.outage(600)
        with pytest.raises(ConnectionResetError):
            response.read()
    assert ask(sim).status == 503
    assert fetch(sim, "/outage", {"seconds": 600, "how": "reset"}).status == 200
    with pytest.raises(ConnectionResetError):
        ask(sim)
    assert fetch(sim, "/outage", {"seconds": "soon"}).status == 400
    sim.outage(0)
    assert ask(sim).status == 200
    stats = json.loads(fetch(sim, "/stats").data)
    assert (stats["requests"], stats["refusals"], stats["connections_made"]) == (4, 2, 4)


def test_an_outage_that_cuts_each_reply_after_its_first_token_uses_up_no_script(simulator):
    sim = simulator(faults=[500])
    sim.outage(600, "cut")
    for headers in ({}, {"X-Streamkit-Probe": "any"}):
        with pytest.raises((ConnectionResetError, HTTPException)):
            ask(sim, headers=headers)
    assert [(request.status, request.tokens_sent) for request in sim.requests] == [(200, 1)] * 2
    sim.outage(0)
    assert [ask(sim).status, ask(sim).status, sim.statistics().refusals] == [500, 200, 2]


def test_requests_beyond_the_cap_wait_in_order_and_may_leave(simulator):
    sim = simulator(
        max_running=1, faults=lambda request: "silent_stall" if request.prompt == "slow" else None
    )
    with ExitStack() as clients:
        with send(sim, PATHS["chat"], body_for("chat", "slow")):
            first = clients.enter_context(send(sim, PATHS["chat"], body_for("chat", "first")))
            with send(sim, PATHS["chat"], body_for("chat", "impatient")):
                assert sim.statistics().streams_queued == 2
            with send(sim, PATHS["chat"], body_for("chat", "slow")):
                pass
            last = clients.enter_context(send(sim, PATHS["chat"], body_for("chat", "last")))
            eventually(lambda: sim.statistics().streams_open == 3)
            assert [request.tokens_sent for request in sim.requests] == [25, 0, 0, 0, 0]
        assert [text(first.read()), text(last.read())] == [sim.answer("first"), sim.answer("last")]
    assert len(deltas(ask(sim).data)) == 50 and sim.statistics().streams_open == 0


def test_a_queued_reply_is_paced_from_its_turn(simulator):
    sim = simulator(max_running=1, first_token_delay=0.05, tokens=6, tokens_per_second=100)
    with send(sim, PATHS["chat"], body_for("chat")):
        ask(sim)
    assert time.monotonic() - sim.requests[0].time > 0.197


@pytest.mark.parametrize(
    ("format", "counts"),
    [
        ("chat", lambda usage: (usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"])),
        ("responses", lambda usage: (usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"])),
        (
            "anthropic",
            lambda u: (u["input_tokens"] + u["cache_read_input_tokens"], u["cache_read_input_tokens"]),
        ),
        ("gemini", lambda usage: (usage["promptTokenCount"], usage.get("cachedContentTokenCount", 0))),
    ],
)
def test_the_prefix_cache_knows_whole_blocks_from_the_start(simulator, format, counts):
    def usage(sim, prompt):
        sent = events(ask(sim, prompt, format=format, stream_options={"include_usage": True}).data)
        found = [each.get("response", each).get("usage") or each.get("usageMetadata") for each in sent]
        return counts(list(filter(None, found))[-1])

    sim, plain, shared = simulator(prefix_cache=True), simulator(), "a" * 650
    prompts = [shared + "b" * 150, shared + "c" * 150, "c" * 150 + shared]
    assert [usage(sim, prompt) for prompt in prompts] == [(204, 0), (204, 160), (204, 0)]
    assert [usage(plain, prompt) for prompt in prompts] == [(204, 0)] * 3
    assert (sim.statistics().input_tokens, sim.statistics().cached_tokens) == (612, 160)


@pytest.mark.parametrize(
    "options",
    [
        {"first_token_delay": 0.2},
        {"tokens_per_second": 50, "tokens": 11},
        {"slow_start_rate": 1, "slow_start_delay": 0.2},
    ],
)
def test_tokens_are_not_early(simulator, options):
    sim = simulator(**options)
    with send(sim, PATHS["chat"], body_for("chat")) as response:
        read_until(response, b"[DONE]")
        assert time.monotonic() - sim.requests[0].time > 0.198


def test_it_says_when_it_fell_behind(simulator):
    sim = simulator(tokens=3, tokens_per_second=1000, reply=lambda request: time.sleep(0.1))
    assert sim.statistics().max_lag == 0
    ask(sim)
    assert sim.statistics().max_lag > 0.09
