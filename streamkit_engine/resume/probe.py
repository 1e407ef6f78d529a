"""Make the neutral probe that shows whether an endpoint is at fault. policies/health.py says when."""

import math
from collections.abc import Awaitable, Callable

from ..adapters.failures import classify
from ..errors import SourceError
from ..policies import Limits, Timeouts
from ..policies.tickets import Ticket
from ..runtime.slices import TimeSlices
from ..state import StreamState
from .attempt import LiveAttempt
from .source import Sink

_LONGEST = 60.0  # seconds to its first chunk, and between two


async def send_probe(
    run: Callable[[LiveAttempt], Awaitable[None]], limits: Limits, timeouts: Timeouts, ticket: Ticket
) -> None:
    """One attempt, whose answer goes nowhere. It settles the ticket."""
    first_chunk, idle = (min(limit or _LONGEST, _LONGEST) for limit in (timeouts.first_chunk, timeouts.idle))
    sink = Sink("probe", StreamState(), TimeSlices())
    attempt = LiveAttempt(
        sink,
        None,
        first_chunk,
        idle,
        math.inf,
        lambda _: limits.served(ticket),
        lambda _, done: sink.finish(done),
    )
    try:
        with attempt.scope:
            await run(attempt)
        attempt.conclude()
    except Exception as error:
        attempt.fail(error)
    finally:
        # A bug in the probe is no evidence against the endpoint.
        failure = (classify(attempt.error) or SourceError("the probe is broken")) if attempt.error else None
        limits.settle(ticket, attempt.usage, failure, done=sink.state.done is not None)
