"""Put a job together from the options. All that can be refused is, before the first request."""

import argparse
import asyncio
import os
import signal
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import AsyncExitStack, ExitStack, contextmanager

import anyio

from ...agents import Agent
from ...batch.estimate import Estimate
from ...batch.job import BatchRun
from ...batch.local import LocalRunner
from ...batch.options import Options
from ...batch.outputs.destinations import OutputFile, OutputStream, default_journal, open_output
from ...batch.outputs.formats import Format
from ...batch.report import Report
from ...batch.runner import Runner
from ...errors import ConfigError
from ...providers import Client
from .. import BAD_USAGE, INTERRUPTED, PIPE_CLOSED
from ..options import FOR_WORKERS, log_if_verbose, refuse_client_options
from ..tools import with_tools
from .arguments import client_for, is_url, make_options, make_rows
from .view import View, say, show_estimate

_FAILED = 1


def run(args: argparse.Namespace) -> int:
    if args.output == "-":
        args.output = None
    if is_url(args.store):
        refuse_client_options(args, FOR_WORKERS, "other_answers")
        log_if_verbose(args)
    elif not args.model:
        raise ConfigError("--model is needed, such as openai:gpt-6.1-sol, or sim:flaky to try it")
    rows, options = make_rows(args), make_options(args)
    format = Format.of(args.output, args.output_format)
    clients = [] if is_url(args.store) else [client_for(args, model) for model in args.model]
    models = [(llm, with_tools(llm, args, can_approve=False)) for llm in clients]
    view = View(quiet=args.quiet, plain=args.verbose)

    async def main() -> Report | Estimate:
        async with AsyncExitStack() as entered:
            runner = await _local(models, options, entered, resumable) if models else _remote(args, options)
            job = BatchRun(rows, runner, options, view, store=store, output=output, format=format)
            return await (job.estimate() if args.dry_run else _run(job))

    try:
        with ExitStack() as stack:
            output, store = _destinations(args, format, stack)
            resumable = bool(args.store) or isinstance(output, OutputFile)
            rows.check()  # before the signals are ours, so that Ctrl-C can end a wait for a pipe
            report = anyio.run(main)
    except BrokenPipeError:
        return PIPE_CLOSED
    except OSError as error:
        say(f"streamkit: {error}")
        return _FAILED
    if isinstance(report, Estimate):
        show_estimate(report)
        return 0
    view.conclude(report, output.name, resumable=resumable)
    if report.failure:
        return _FAILED
    if report.interrupted:
        return INTERRUPTED
    return BAD_USAGE if report.bad_input else _FAILED if report.unfinished or report.totals.failed else 0


def _destinations(
    args: argparse.Namespace, format: Format, stack: ExitStack
) -> tuple[OutputFile | OutputStream, str | None]:
    """The output, and the path of the journal."""
    store = None if is_url(args.store) else args.store
    output = open_output(args.output, args.input, store, args.overwrite, stack)
    if isinstance(output, OutputFile):
        return output, store or default_journal(args.output)
    if format.name == "parquet":
        if output.is_terminal:
            raise ConfigError("Parquet cannot be shown on a terminal; name a file with -o")
        output.in_order = True
    if output.in_order and not store:  # the rows must wait somewhere to be put in order
        store = os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), "journal")
    return output, store


async def _local(
    models: Sequence[tuple[Client, object]], options: Options, entered: AsyncExitStack, resumable: bool
) -> Runner:
    asked: list[Client | Agent] = []
    for llm, model in models:
        await entered.enter_async_context(llm)
        asked.append(await entered.enter_async_context(model) if isinstance(model, Agent) else llm)
    return LocalRunner(asked, options, keep_requests=resumable)


def _remote(args: argparse.Namespace, options: Options) -> Runner:
    from ...batch.remote import RemoteRunner

    if len(args.model or ()) > 1:
        raise ConfigError("the workers on one Redis have one model, so give --model only once")
    return RemoteRunner(args.store, args.model[0] if args.model else None, options, say)


async def _run(job: BatchRun) -> Report:
    def interrupt() -> None:
        if job.interrupt():
            say("Stopping: letting the running streams end. Press Ctrl-C again to leave at once.")

    with _on_signals(interrupt):
        return await job.run()


@contextmanager
def _on_signals(handle: Callable[[], None]) -> Iterator[None]:
    """Not the event loop's own signal handlers, which Windows lacks."""
    loop = asyncio.get_running_loop()
    with ExitStack() as restore:
        for number in (signal.SIGINT, signal.SIGTERM):
            before = signal.signal(number, lambda *_: loop.call_soon_threadsafe(handle))
            restore.callback(signal.signal, number, before)
        yield
