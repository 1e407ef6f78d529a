"""Put a job together from the options. All that can be refused is, before the first request."""

import argparse
import asyncio
import os
import signal
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, ExitStack, contextmanager

import anyio

from ...errors import ConfigError
from ...journal import SQLiteJournal
from ...providers import Client
from .. import PIPE_CLOSED
from ..inputs import Rows
from ..options import FOR_WORKERS, log_if_verbose, make_client, refuse_client_options, request_params
from .job import FAILED, Job
from .local import LocalRunner
from .output import OutputFile, OutputStream, default_journal, open_output
from .plan import Plan
from .runner import Runner
from .view import say


def is_url(store: str | None) -> bool:
    return "://" in (store or "")


def run(args: argparse.Namespace) -> int:
    if args.output == "-":
        args.output = None
    if is_url(args.store):
        refuse_client_options(args, FOR_WORKERS)
        log_if_verbose(args)
    elif not args.model:
        raise ConfigError("--model is needed, such as --model openai:gpt-5, or --model sim:flaky to try it")
    rows = Rows(
        args.input,
        format=args.input_format,
        system=args.system,
        template=args.template,
        params=request_params(args),
        limit=args.limit,
    )
    llm = None if is_url(args.store) else make_client(args)
    try:
        with ExitStack() as stack:
            path = None if is_url(args.store) else args.store
            output = open_output(args.output, args.input, path, args.overwrite, stack)
            if not path and isinstance(output, OutputFile):
                path = default_journal(args.output)
            elif not path and args.output and llm:  # a pipe or a device: only to put the rows in order
                path = os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), "journal")
            rows.check()
            return anyio.run(_run_job, args, rows, llm, path, output)
    except BrokenPipeError:
        return PIPE_CLOSED
    except OSError as error:
        say(f"streamkit: {error}")
        return FAILED


async def _run_job(
    args: argparse.Namespace,
    rows: Rows,
    llm: Client | None,
    journal_path: str | None,
    output: OutputFile | OutputStream,
) -> int:
    async with AsyncExitStack() as stack:
        journal = await stack.enter_async_context(SQLiteJournal(journal_path)) if journal_path else None
        if journal and isinstance(output, OutputFile):
            await output.check(journal)
        runner: Runner
        if llm:
            runner = LocalRunner(llm, journal, args)
        else:
            from .remote import open_remote

            runner = await stack.enter_async_context(open_remote(args, journal))
        plan = Plan(rows, stack.enter_context(tempfile.TemporaryFile()), journal, runner)  # noqa: SIM115
        job = Job(args, plan, runner, journal, output)
        with _on_signals(job.interrupt):
            status = await job.run()
    return status


@contextmanager
def _on_signals(handle: Callable[[], None]) -> Iterator[None]:
    """Not the event loop's own signal handlers, which Windows lacks."""
    loop = asyncio.get_running_loop()
    with ExitStack() as restore:
        for number in (signal.SIGINT, signal.SIGTERM):
            before = signal.signal(number, lambda *_: loop.call_soon_threadsafe(handle))
            restore.callback(signal.signal, number, before)
        yield
