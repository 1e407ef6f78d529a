"""The `streamkit` command. Each subcommand is a module with `add_arguments(parser)` and `main(args)`."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from ..errors import StreamkitError
from ..runtime.collector import fewer_collections

_COMMANDS = {
    "proxy": "heal any program's streams; it changes only its base URL",
    "run": "run a file of prompts through a model; run it again to carry on",
    "status": "show a job's progress and failures",
    "chat": "talk to a model in the terminal",
    "doctor": "report what an endpoint does",
    "bench": "measure an endpoint's latency and throughput",
    "worker": "take streams from Redis and run them",
    "serve": "serve streams over HTTP",
    "simulate": "serve a simulated provider",
}
BAD_USAGE = 2
INTERRUPTED = 130
PIPE_CLOSED = 141  # as a shell reports a command that SIGPIPE ended


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(
        prog="streamkit", description="Run many LLM streams at once, and finish every one correctly."
    )
    parser.add_argument("--version", action="store_true", help="show the version and exit")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")  # on Windows, a pipe has a code page
    try:
        for name, summary in _COMMANDS.items():
            command = commands.add_parser(name, help=summary, description=summary)
            if name in argv[:1]:  # the others are never imported, which keeps --help quick
                module = import_module(f".{name}", __name__)
                module.add_arguments(command)
        args = parser.parse_args(argv)
        if args.version:
            from importlib.metadata import version

            print("streamkit", version("streamkit-engine"))
            return 0
        if not args.command:
            parser.print_help(sys.stderr)
            return BAD_USAGE
        with fewer_collections():
            return int(module.main(args))
    except StreamkitError as error:
        from ..terminal import inert

        print(f"streamkit: {inert(str(error))}", file=sys.stderr)
        return BAD_USAGE
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails too
        return PIPE_CLOSED
