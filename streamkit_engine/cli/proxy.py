"""Heal the streams of any program that lets its base URL be changed."""

import argparse
import logging
import os
import re
import signal
import socket
import sys
from contextlib import ExitStack, suppress
from dataclasses import replace
from importlib.util import find_spec
from typing import TYPE_CHECKING

import anyio
from anyio.abc import TaskStatus
from tenacity import stop_after_attempt

from ..errors import ConfigError
from ..policies import Retry, Timeouts
from ..providers.endpoint import RESUME_MODES
from ..relay.accounts import Settings
from ..relay.call import ANTHROPIC, CHAT, DELIVERIES, GEMINI
from ..relay.proxy.destinations import Destination
from ..relay.tally import Cut, Tally
from ..resume.route import make_policy
from ..runtime.descriptors import raise_descriptor_limit
from ..runtime.tasks import task_group
from ..terminal.escapes import one_line
from .options import key_in, log_to_stderr, positive

if TYPE_CHECKING:
    from ..relay.proxy.server import Proxy

_TO = re.compile(r"(?P<preset>[^@#]*)(@(?P<url>[^#]+))?(#(?P<variable>.+))?")
_BASE_URLS = (
    (CHAT, "OPENAI_BASE_URL", "/v1"),
    (ANTHROPIC, "ANTHROPIC_BASE_URL", ""),
    (GEMINI, "GOOGLE_GEMINI_BASE_URL", ""),
)
_LONGEST_MODEL = 80


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--to",
        action="append",
        required=True,
        metavar="PRESET[@URL][#KEY_VARIABLE]",
        help="such as openai, or sim to try it; repeat it for other formats, or for a pool of one preset",
    )
    add("--port", type=int, default=4000, metavar="N", help="0 takes any free one (default: 4000)")
    add("--host", default="127.0.0.1", help="the address to bind to (default: 127.0.0.1)")
    add(
        "--deliver",
        choices=DELIVERIES,
        default="live",
        help="pass tokens on as they come, or hold each reply until it is whole (default: live)",
    )
    add("-v", "--verbose", action="store_true", help="also log retries and outages")
    add = parser.add_argument_group("retries and limits").add_argument
    add("--max-attempts", type=positive(int), metavar="N", help="default: 6, more while it gains text")
    add("--idle-timeout", type=positive(float), metavar="S", help="default: 120, doubling after each stall")
    add("--first-chunk-timeout", type=positive(float), metavar="S", help="default: 600")
    add("--resume", choices=RESUME_MODES, default="auto", help="how to go on after a cut (default: auto)")
    add("--rpm", type=positive(float), metavar="N", help="requests a minute, for each key and model")
    add("--tpm", type=positive(float), metavar="N", help="tokens a minute, for each key and model")
    parser.epilog = (
        "It passes on each caller's own key. If it holds a key, or binds to more than loopback, "
        "callers must send the secret in STREAMKIT_TOKEN."
    )


def main(args: argparse.Namespace) -> int:
    if not find_spec("httptools"):
        raise ConfigError('the proxy needs its extra: pip install "streamkit-engine[proxy]"')
    from ..relay.proxy.server import Proxy

    raise_descriptor_limit()  # each stream takes two
    log_to_stderr(logging.INFO if args.verbose else logging.WARNING)
    token = os.environ.get("STREAMKIT_TOKEN", "").strip() or None
    destinations = [_destination(each) for each in args.to]
    with ExitStack() as stack:
        listener = stack.enter_context(_listen(args.host, args.port))
        proxy = Proxy(
            listener,
            [_with_simulator(each, stack) for each in destinations],
            _settings(args),
            whole=args.deliver == "whole",
            token=token,
            tally=Tally(_report),
        )
        options = {"use_uvloop": bool(find_spec("uvloop"))}
        anyio.run(
            _serve, proxy, _greeting(proxy, listener, args.deliver, bool(token)), backend_options=options
        )
    return 0


def _destination(text: str) -> Destination:
    parts = _TO.fullmatch(text)
    if parts is None:
        raise ConfigError("--to takes PRESET[@URL][#VARIABLE], such as vllm@http://10.0.0.5:8000#MY_KEY")
    destination = Destination(parts["preset"], parts["url"])
    if not parts["variable"]:
        return destination
    return replace(destination, key=key_in(parts["variable"], f"--to {destination.preset}").strip())


def _with_simulator(destination: Destination, stack: ExitStack) -> Destination:
    if destination.preset != "sim" or destination.url:
        return destination
    from ..testing import Simulator

    return replace(destination, url=stack.enter_context(Simulator.profile("flaky", record=False)).url)


def _settings(args: argparse.Namespace) -> Settings:
    retry = Retry(stop=stop_after_attempt(args.max_attempts) if args.max_attempts else None)
    seconds = {"idle": args.idle_timeout, "first_chunk": args.first_chunk_timeout}
    timeouts = Timeouts(**{name: limit for name, limit in seconds.items() if limit})
    return Settings(policy=make_policy(retry, timeouts), resume=args.resume, rpm=args.rpm, tpm=args.tpm)


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        bound = socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        raise ConfigError(f"cannot listen on {host}, port {port}: {error}") from None
    # Unless the protocol is named, asyncio leaves Nagle's algorithm on, which delays events by 40 ms.
    return socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP, bound.detach())


def _greeting(proxy: "Proxy", listener: socket.socket, deliver: str, has_token: bool) -> tuple[str, str]:
    """The base URLs, for standard output, and the rest, for standard error."""
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    origin = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    destinations = proxy.destinations
    urls = [
        f"{name}={origin}{path}" for dialect, name, path in _BASE_URLS if destinations.is_meant_for(dialect)
    ]
    notes = [f"To {each.preset}: {', '.join(each.addresses)}" for each in destinations.upstreams]
    if any(each.preset == "sim" for each in destinations.upstreams):
        notes.append("The provider is simulated: its answers are made-up words, not a model's.")
    if has_token:
        notes.append(
            "Callers must send STREAMKIT_TOKEN, as their API key or in the header X-Streamkit-Token."
        )
    if deliver == "live":
        notes.append(
            f"Replies are live. For whole ones, which can always be healed, begin with {origin}/whole"
        )
    return "\n".join(urls), "\n".join(notes)


async def _serve(proxy: "Proxy", greeting: tuple[str, str]) -> None:
    async with task_group() as tasks:
        await tasks.start(_stop_on_signals, proxy, tasks.cancel_scope)
        print(greeting[0], flush=True)
        print(greeting[1], file=sys.stderr)
        await proxy.serve()
        tasks.cancel_scope.cancel()


async def _stop_on_signals(
    proxy: "Proxy", scope: anyio.CancelScope, *, task_status: TaskStatus[None]
) -> None:
    if sys.platform == "win32":  # whose event loop has no signal handlers; Ctrl-C cancels the task
        task_status.started()
        return
    with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        task_status.started()
        await anext(signals)
        proxy.stop()
        if proxy.running:
            _say(f"Letting {proxy.running:,} running replies end. Press Ctrl-C again to cut them.")
        await anext(signals)
        scope.cancel()


def _report(cut: Cut) -> None:
    verdicts = {"healed": f"healed ({cut.remedy})", "left": "the caller left"}
    where = f"after {cut.characters:,} characters" if cut.characters else "before any text was passed on"
    model = one_line(cut.model[:_LONGEST_MODEL])
    _say(f"{model}: cut {where} ({cut.cause}): {verdicts.get(cut.outcome, 'passed on as an error')}")


def _say(line: str) -> None:
    with suppress(OSError):  # a reader that has gone must not cost anyone a reply
        print(line, file=sys.stderr)
