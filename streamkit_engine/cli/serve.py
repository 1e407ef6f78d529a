"""Serve streams over HTTP: run here on a SQLite journal, or by the workers of a Redis."""

import argparse
import os
import secrets
import sys
from contextlib import AsyncExitStack

import anyio

from ..errors import ConfigError
from ..journal import SQLiteJournal
from ..runtime.descriptors import raise_descriptor_limit
from ..workers import LocalService, Service
from .options import (
    FOR_WORKERS,
    add_model_arguments,
    add_policy_arguments,
    log_if_verbose,
    positive,
    refuse_client_options,
)
from .serving import JOB_OPTIONS, add_job_arguments, job_options, open_model, stop_gracefully, stop_signals
from .tools import add_tools_argument

_REDIS = ("redis://", "rediss://", "unix://")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--store",
        default="streamkit.db",
        metavar="PATH|URL",
        help="a SQLite file, or the redis:// URL that workers use (default: streamkit.db)",
    )
    add("--port", type=int, default=8000, metavar="N", help="0 takes any free one (default: 8000)")
    add("--host", default="127.0.0.1", help="the address to bind to (default: 127.0.0.1)")
    add("--concurrency", type=positive(int), metavar="N", help="streams run at once (default: 256)")
    add("--max-pending", type=positive(int), metavar="N", help="the backlog's limit (default: 100,000)")
    add_job_arguments(parser)
    add_tools_argument(parser)
    add_model_arguments(parser, required=False)
    add_policy_arguments(parser)
    parser.epilog = "Requests need the bearer token in STREAMKIT_TOKEN; without it, one is made and printed."


def main(args: argparse.Namespace) -> int:
    raise_descriptor_limit()  # each reader takes one
    anyio.run(_serve, args)
    return 0


async def _serve(args: argparse.Namespace) -> None:
    from ..server.app import MAX_PENDING, create_app
    from ..server.listener import listen, serve

    given = os.environ.get("STREAMKIT_TOKEN", "").strip()
    token = given or secrets.token_urlsafe(32)
    async with AsyncExitStack() as stack:
        listener = stack.enter_context(listen(args.host, args.port))  # first: a busy port starts no stream
        service = await _open_service(args, stack)
        app = create_app(service, token=token, max_pending=args.max_pending or MAX_PENDING)
        host = f"[{args.host}]" if ":" in args.host else args.host
        if not given:
            print(f"Token: {token}", file=sys.stderr)
        with stop_signals() as signals:
            print(f"http://{host}:{listener.getsockname()[1]}", flush=True)
            await serve(app, listener, until=signals.__anext__)
            if isinstance(service, LocalService):
                await stop_gracefully(service.drain, signals)


async def _open_service(args: argparse.Namespace, stack: AsyncExitStack) -> Service:
    if args.store.startswith(_REDIS):
        refuse_client_options(args, FOR_WORKERS, "model", "concurrency", *JOB_OPTIONS)
        log_if_verbose(args)
        from ..workers import RedisService

        return await stack.enter_async_context(RedisService(args.store))
    if "://" in args.store:
        raise ConfigError("--store takes the path of a SQLite file, or a redis:// URL")
    if not args.model:
        raise ConfigError("with SQLite this process runs the streams, so it needs --model, such as sim:flaky")
    llm = await open_model(args, stack)
    store = await stack.enter_async_context(SQLiteJournal(args.store))
    service = LocalService(store, llm, concurrency=args.concurrency or 256, **job_options(args))
    return await stack.enter_async_context(service)
