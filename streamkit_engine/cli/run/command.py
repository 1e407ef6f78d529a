"""Put a job together from the options. All that can be refused is, before the first request."""

import argparse
import asyncio
import os
import signal
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager, ExitStack, contextmanager, nullcontext
from functools import partial

import anyio

from ...batch.inputs import Rows
from ...batch.local import LocalRunner
from ...batch.output import OutputFile, default_journal, open_output
from ...batch.report import Report
from ...batch.run import BatchRun, open_batch
from ...batch.runner import Runner
from ...errors import ConfigError
from ...journal import SQLiteJournal
from ...queue import Budget
from .. import BAD_USAGE, INTERRUPTED, PIPE_CLOSED
from ..options import FOR_WORKERS, log_if_verbose, make_client, refuse_client_options, request_params
from ..tools import with_tools
from .view import View, say

_FAILED = 1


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
    open_runner = _remote(args) if is_url(args.store) else _local(args)
    try:
        with ExitStack() as stack:
            path = None if is_url(args.store) else args.store
            output = open_output(args.output, args.input, path, args.overwrite, stack)
            if not path and isinstance(output, OutputFile):
                path = default_journal(args.output)
            elif not path and args.output and not args.store:  # a pipe or a device: to put the rows in order
                path = os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), "journal")
            rows.check()
            extension = os.path.splitext(args.output or "")[1][1:].lower()
            format = args.output_format or (extension if extension in ("csv", "tsv") else "jsonl")
            view = View(args.model, quiet=args.quiet, plain=args.verbose)
            batch, report = anyio.run(_run, open_batch(rows, open_runner, path, output, format, view))
    except BrokenPipeError:
        return PIPE_CLOSED
    except OSError as error:
        say(f"streamkit: {error}")
        return _FAILED
    view.conclude(batch, report, output.name, resumable=bool(args.store) or isinstance(output, OutputFile))
    if report.failure:
        return _FAILED
    if report.interrupted:
        return INTERRUPTED
    return BAD_USAGE if report.bad_input else _FAILED if report.unfinished or report.totals.failed else 0


def _local(args: argparse.Namespace) -> Callable[[SQLiteJournal | None], AbstractAsyncContextManager[Runner]]:
    llm = make_client(args)
    model = with_tools(llm, args, can_approve=False)
    budget = Budget(job=args.token_budget, stream=args.stream_token_budget)
    return lambda journal: nullcontext(LocalRunner(llm, model, journal, args.concurrency, budget))


def _remote(
    args: argparse.Namespace,
) -> Callable[[SQLiteJournal | None], AbstractAsyncContextManager[Runner]]:
    from ...batch.remote import open_remote

    if args.token_budget or args.stream_token_budget:
        raise ConfigError("token budgets cannot be kept on workers; limit the rows with --max-tokens N")
    return partial(open_remote, args.store, args.model, args.concurrency, say)


async def _run(opening: AbstractAsyncContextManager[BatchRun]) -> tuple[BatchRun, Report]:
    def interrupt() -> None:
        if batch.interrupt():
            say("Stopping: letting the running streams end. Press Ctrl-C again to leave at once.")

    async with opening as batch:
        with _on_signals(interrupt):
            report = await batch.run()
    return batch, report


@contextmanager
def _on_signals(handle: Callable[[], None]) -> Iterator[None]:
    """Not the event loop's own signal handlers, which Windows lacks."""
    loop = asyncio.get_running_loop()
    with ExitStack() as restore:
        for number in (signal.SIGINT, signal.SIGTERM):
            before = signal.signal(number, lambda *_: loop.call_soon_threadsafe(handle))
            restore.callback(signal.signal, number, before)
        yield
