"""Limits, outages and pacing. Times are bounded only from below, which load cannot upset."""

import json
import time

import pytest

from streamkit_engine.testing.limits import Limits
from streamkit_engine.testing.options import Options
from tests.testing.wire import PATHS, ask, body_for, fetch, read_until, send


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
