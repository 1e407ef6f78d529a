"""Serve a simulated provider on a loopback port."""

import argparse
import contextlib
import signal
import sys
import time
from typing import Any

from ..testing import Simulator
from ..testing.options import CHOICES, PROFILES

_NUMBER = {"type": int, "metavar": "N"}
_RATE = {"type": float, "metavar": "N"}
_SECONDS = {"type": float, "metavar": "SECONDS"}
_SHARE = {"type": float, "metavar": "SHARE"}
_NAMES = {"type": lambda text: [name.strip() for name in text.split(",")], "metavar": "A,B"}
_FLAG = {"action": "store_const", "const": True}

# Each is the simulator's option of the same name.
_OPTIONS: dict[str, tuple[str, dict[str, Any]]] = {
    "port": ("the port; by default, any free one", _NUMBER),
    "seed": ("chooses the answers and the faults", _NUMBER),
    "tokens": ("tokens in an answer", _NUMBER),
    "reasoning_tokens": ("tokens of reasoning before it", _NUMBER),
    "tool_steps": ("call the first tool offered this many times before answering", _NUMBER),
    "invalid_output_rate": (
        "the share of answers, from 0 to 1, that do not fit the schema asked for",
        _SHARE,
    ),
    "tokens_per_second": ("the pace of each stream", _RATE),
    "first_token_delay": ("the wait before the first token", _SECONDS),
    "slow_start_rate": ("the share of requests, from 0 to 1, that start slowly", _SHARE),
    "slow_start_delay": ("their wait before the first token", _SECONDS),
    "max_running": ("streams served at once; the others queue", _NUMBER),
    "prefix_cache": ("report the start of a prompt that was seen before as cached tokens", _FLAG),
    "prefill": ("what to do with a trailing assistant message", {"choices": CHOICES["prefill"]}),
    "reasoning_prefill": ("and with one that has reasoning", {"choices": CHOICES["reasoning_prefill"]}),
    "ignore_last_event_id": ("replay /sse from the start", _FLAG),
    "background_expired": ("refuse to stream a background response again", _FLAG),
    "faults": ("the fault or status for each prompt's first attempt, second, ...; or none", _NAMES),
    "fault_rate": ("the share of attempts, from 0 to 1, that fail", _SHARE),
    "fault_kinds": ("the faults or statuses they fail with", _NAMES),
    "quirks": ("harmless oddities of every reply, such as crlf or gzip", _NAMES),
    "api_key": ("require this made-up key", {"metavar": "KEY"}),
    "models": ("the only models that exist", _NAMES),
    "request_limit": ("requests allowed per second", _RATE),
    "token_limit": ("tokens allowed per second", _RATE),
    "limit_window": ("how the limits refill", {"choices": CHOICES["limit_window"]}),
    "limit_retry_after": ("send Retry-After when over a limit", _FLAG),
    "limit_headers": ("announce the limits in these headers", {"choices": CHOICES["limit_headers"][1:]}),
    "cert_file": ("serve TLS with this certificate", {"metavar": "PEM"}),
    "key_file": ("and this key", {"metavar": "PEM"}),
    "http2": ("offer HTTP/2 as well; needs --cert-file", _FLAG),
    "max_concurrent_streams": ("streams allowed on one HTTP/2 connection (default: 100)", _NUMBER),
    "record": ("keep every request, and count them per prompt in /stats", _FLAG),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--profile", choices=PROFILES, default="fast", help="the settings to start from (default: fast)"
    )
    for name, (help, settings) in _OPTIONS.items():
        parser.add_argument(f"--{name.replace('_', '-')}", help=help, **settings)


def main(args: argparse.Namespace) -> int:
    options = {name: value for name in _OPTIONS if (value := getattr(args, name)) is not None}
    options["faults"] = [None if name == "none" else name for name in options.get("faults", ())]
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as stack:
        try:
            simulator = stack.enter_context(Simulator.profile(args.profile, **{"record": False, **options}))
        except (ValueError, OSError) as error:
            print(f"streamkit simulate: {error}", file=sys.stderr)
            return 2
        print(simulator.url, flush=True)
        print(
            f"This is a simulated provider ({args.profile}), not a model. Ctrl-C stops it.", file=sys.stderr
        )
        while True:
            time.sleep(1)
    return 0
