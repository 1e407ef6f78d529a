"""Take streams from Redis and run them, until SIGTERM or Ctrl-C hands them over."""

import argparse
import logging
import os
import sys
from contextlib import AsyncExitStack
from typing import Any

import anyio

from ..errors import ConfigError
from .options import (
    add_model_arguments,
    add_policy_arguments,
    log_to_stderr,
    positive,
    refuse_client_options,
)
from .serving import add_job_arguments, job_options, open_model, stop_gracefully, stop_signals
from .tools import add_tools_argument, load_named


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, store = parser.add_argument, os.environ.get("STREAMKIT_STORE")
    add("--store", metavar="URL", default=store, required=not store, help="redis://... (or $STREAMKIT_STORE)")
    add("--concurrency", type=positive(int), default=64, metavar="N", help="streams at once (default: 64)")
    add("--sources", metavar="MODULE:NAME", help="a dict of your own source factories, by name")
    add(
        "--lease",
        type=positive(float),
        metavar="S",
        help="silence that loses a worker its streams (default: 3)",
    )
    add("--retention", type=positive(float), metavar="S", help="how long results are kept (default: 7 days)")
    add_job_arguments(parser)
    add_model_arguments(parser, required=False)
    add_policy_arguments(parser)
    add_tools_argument(parser)


def main(args: argparse.Namespace) -> int:
    if not args.model:
        if not args.sources:
            raise ConfigError("a worker needs --model, or --sources")
        refuse_client_options(args, "this worker has no --model", "allow_tools", "max_tokens")
    log_to_stderr(logging.INFO if args.verbose else logging.WARNING)
    # An outage is one line of ours, not a page of these.
    logging.getLogger("docket").setLevel(logging.CRITICAL)
    anyio.run(_work, args)
    return 0


async def _work(args: argparse.Namespace) -> None:
    from ..workers import Worker

    options = job_options(args) | {
        name: vars(args)[name] for name in ("lease", "retention") if vars(args)[name]
    }
    if args.sources:
        options["sources"] = _load_sources(args.sources)
    async with AsyncExitStack() as stack:
        llm = await open_model(args, stack) if args.model else None
        worker = await stack.enter_async_context(
            Worker(args.store, llm, concurrency=args.concurrency, **options)
        )
        with stop_signals() as signals:
            print(
                f"Worker {worker.name} is ready. Ctrl-C hands its streams over.", file=sys.stderr, flush=True
            )
            await anext(signals)
            await stop_gracefully(worker.drain, signals)


def _load_sources(spec: str) -> dict[str, Any]:
    sources = load_named("--sources", spec)
    if not (isinstance(sources, dict) and sources and all(map(callable, sources.values()))):
        raise ConfigError(f"--sources: {spec} must be a dict from names to functions that take a Job")
    return sources
