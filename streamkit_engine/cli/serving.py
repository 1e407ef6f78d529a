"""What `serve` and `worker` share: the options for running other people's jobs, and a graceful stop."""

import argparse
import signal
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, contextmanager
from typing import Any

import anyio

from ..agents import Agent
from ..agents.agent import Model
from ..runtime.tasks import task_group
from ..workers.runner import GRACE
from .options import make_client, positive
from .tools import with_tools

JOB_OPTIONS = ("allow_tools", "max_tokens", "grace")
Signals = AsyncIterator[signal.Signals]


def add_job_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("jobs").add_argument
    add("--allow-tools", action="store_true", help="let jobs add tools to yours, and choose among them")
    add("--max-tokens", type=positive(int), metavar="N", help="the most that a job may ask for in one reply")
    add("--grace", type=float, metavar="S", help=f"for running tools on a stop (default: {GRACE:g})")


def job_options(args: argparse.Namespace) -> dict[str, Any]:
    """For `LocalService` and `Worker`."""
    grace = GRACE if args.grace is None else args.grace
    return {"allow": ["tools"] if args.allow_tools else [], "max_tokens": args.max_tokens, "grace": grace}


async def open_model(args: argparse.Namespace, stack: AsyncExitStack) -> Model:
    client = make_client(args)
    model = with_tools(client, args)
    await stack.enter_async_context(client)
    return await stack.enter_async_context(model) if isinstance(model, Agent) else model


@contextmanager
def stop_signals() -> Iterator[Signals]:
    if sys.platform == "win32":  # whose event loop has no signal handlers; Ctrl-C cancels the task
        yield _none()
    else:
        with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
            yield signals


async def _none() -> Signals:
    await anyio.sleep_forever()
    yield signal.SIGINT


async def stop_gracefully(drain: Callable[[], Awaitable[None]], signals: Signals) -> None:
    """Wait for running tools, unless another signal comes."""

    async def explain_a_wait() -> None:
        await anyio.sleep(1)
        print("Waiting for running tools to finish. Press Ctrl-C again to stop now.", file=sys.stderr)

    async def hurry() -> None:
        await anext(signals)
        tasks.cancel_scope.cancel()

    async with task_group() as tasks:
        tasks.start_soon(explain_a_wait)
        tasks.start_soon(hurry)
        await drain()
        tasks.cancel_scope.cancel()
