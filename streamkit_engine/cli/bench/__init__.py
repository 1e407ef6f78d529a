"""`streamkit bench`: load an endpoint, and report its latency and throughput."""

import argparse
import signal
import sys
from collections.abc import Sequence

import anyio
from rich.console import Console

from ...bench.figures import Level
from ...bench.session import Session
from ...runtime.tasks import task_group
from .arguments import add_arguments, make_sessions, settle
from .files import Files
from .progress import Progress
from .report import print_report

__all__ = ["add_arguments", "main"]


def main(args: argparse.Namespace) -> int:
    settle(args)
    files = Files(args)
    sessions = make_sessions(args)
    files.check()
    try:
        stopped_by = anyio.run(_until_signalled, sessions, files)
    finally:  # the levels that were paid for are reported, however the run ends
        if any(session.records for session in sessions):
            try:
                files.save(sessions, final=True)
            finally:
                print_report(Console(stderr=files.takes_stdout, highlight=False), sessions)
    return 128 + stopped_by if stopped_by else int(any(map(_failed, sessions)))


async def _until_signalled(sessions: Sequence[Session], files: Files) -> int | None:
    """Returns the signal that stopped it, if one did."""
    if sys.platform == "win32":  # whose event loop has no signal handlers; Ctrl-C cancels the task
        await _run_in_turn(sessions, files)
        return None
    stopped_by: int | None = None

    async def wait_for_signal() -> None:
        nonlocal stopped_by
        stopped_by = await anext(signals)
        tasks.cancel_scope.cancel()

    with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        async with task_group() as tasks:
            tasks.start_soon(wait_for_signal)
            await _run_in_turn(sessions, files)
            tasks.cancel_scope.cancel()
    return stopped_by


async def _run_in_turn(sessions: Sequence[Session], files: Files) -> None:
    progress = Progress()

    def on_level(level: Level) -> None:
        files.save(sessions, final=False)
        progress.finished(level)

    for session in sessions:
        progress.say(f"Measuring {session.measurement}")
        async with task_group() as tasks:
            tasks.start_soon(progress.follow, session)
            await session.run(on_level)
            tasks.cancel_scope.cancel()


def _failed(session: Session) -> bool:
    """A search is meant to overload the endpoint, so there a failed request is no failure."""
    measured = session.measurement
    if session.procedure.search_for_share:
        return measured.highest_rate is None or measured.levels[-1].stopped
    return any(level.errors for level in measured.levels)
