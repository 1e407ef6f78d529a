"""The options that name a model and say how to talk to it, shared by the subcommands."""

import argparse
import logging
import math
import os
import re
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from tenacity import stop_after_attempt

from ..adapters.endings import MEANINGS
from ..batch.inputs import parse_params
from ..errors import ConfigError
from ..policies import Retry, Timeouts
from ..providers import Client
from ..providers.endpoint import RESUME_MODES

Number = TypeVar("Number", int, float)

_FALLBACK = re.compile(r"(?P<model>.+?)(@(?P<url>https?://[^#]+))?(#(?P<variable>.+))?")
# None of these has a default in the parser, so one that has a value was given.
_CLIENT_OPTIONS = (
    *("base_url", "key_variable", "http2", "max_attempts", "idle_timeout", "first_chunk_timeout", "resume"),
    *("rpm", "tpm", "hedge", "fallback", "finish_reason", "tools", "mcp", "max_steps"),
)
FOR_WORKERS = "with Redis the workers call the model, so such options go to `streamkit worker`"


class _Once(argparse.Action):
    """argparse would keep the last of several values without a word."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        if getattr(namespace, self.dest) is not None:
            parser.error(f"{option_string} can be given only once here")
        setattr(namespace, self.dest, values)


def positive(kind: Callable[[str], Number]) -> Callable[[str], Number]:
    def number(text: str) -> Number:
        if not 0 < (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"must be above 0, not {text}")
        return value

    return number


def _word_and_meaning(text: str) -> tuple[str, str]:
    word, _, meaning = text.rpartition("=")
    if not word or meaning not in MEANINGS:
        raise argparse.ArgumentTypeError(f"write WORD=MEANING, where MEANING is one of {', '.join(MEANINGS)}")
    return word, meaning


def add_model_arguments(
    parser: argparse.ArgumentParser, *, required: bool = True, several: bool = False
) -> None:
    """With `several`, `--model` may be repeated, and `args.model` is a list or None."""
    add = parser.add_argument_group("model").add_argument
    add(
        "--model",
        required=required,
        action="append" if several else _Once,
        metavar="PRESET:NAME",
        help="such as openai:gpt-6.1-sol, or sim:flaky to try it" + "; may be repeated" * several,
    )
    add(
        "--base-url",
        action="append",
        default=[],
        metavar="URL[#KEY_VARIABLE]",
        help="instead of the preset's address; repeat it for a pool of replicas",
    )
    add(
        "--key-variable",
        action="append",
        default=[],
        metavar="NAME",
        help="the environment variable that holds the key; repeat it for a pool of keys",
    )
    add(
        "--http2",
        action=argparse.BooleanOptionalAction,
        help="share connections between streams (default: once hundreds are open)",
    )
    add(
        "--finish-reason",
        action="append",
        default=[],
        type=_word_and_meaning,
        metavar="WORD=MEANING",
        help="what a server's own finish reason means, such as eos_reached=stop; may be repeated",
    )
    add("-v", "--verbose", action="store_true", help="log retries and outages to standard error")


def add_policy_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("retries and limits").add_argument
    add("--max-attempts", type=positive(int), metavar="N", help="default: 6, more while it gains text")
    add("--idle-timeout", type=positive(float), metavar="S", help="default: 120, doubling after each stall")
    add("--first-chunk-timeout", type=positive(float), metavar="S", help="default: 600")
    add("--resume", choices=RESUME_MODES, help="how to go on after a cut (default: auto)")
    add("--rpm", type=positive(float), metavar="N", help="requests a minute (default: find the limit)")
    add("--tpm", type=positive(float), metavar="N", help="tokens a minute")
    add("--hedge", type=positive(float), metavar="S", help="race a second request if no token comes by then")
    add(
        "--fallback",
        action="append",
        default=[],
        metavar="PRESET:NAME[@URL][#KEY_VARIABLE]",
        help="the next model to try; may be repeated. A URL of its own gets only the key that you name",
    )


def add_param_argument(add: Callable[..., object]) -> None:
    add("--param", action="append", default=[], metavar="KEY=VALUE", help="such as temperature=0; repeatable")


def request_params(args: argparse.Namespace) -> dict[str, Any]:
    return ({"max_tokens": args.max_tokens} if args.max_tokens else {}) | parse_params(args.param)


def refuse_client_options(args: argparse.Namespace, why: str, *also: str) -> None:
    """For a command that will call no model itself, and so could only ignore them."""
    given = [f"--{name.replace('_', '-')}" for name in (*also, *_CLIENT_OPTIONS) if getattr(args, name)]
    given += ["--no-http2"] * (args.http2 is False)
    if given:
        raise ConfigError(f"{', '.join(given)} would have no effect: {why}")


def log_to_stderr(level: int) -> None:
    logging.basicConfig(stream=sys.stderr, format="%(asctime)s %(message)s")
    logging.getLogger("streamkit").setLevel(level)


def log_if_verbose(args: argparse.Namespace) -> None:
    if args.verbose:
        log_to_stderr(logging.INFO)


def make_client(args: argparse.Namespace, model: str | None = None, **overrides: Any) -> Client:
    """The client that the options describe, or that of one of several models. It says if it is simulated."""
    log_if_verbose(args)
    model = model or args.model
    settings = members(args) | (_policy(args, model) if "resume" in args else {})
    client = Client(model, **_for_every_model(args) | settings | overrides)
    if client.simulated:
        print("The provider is simulated: its answers are made-up words, not a model's.", file=sys.stderr)
    return client


def _for_every_model(args: argparse.Namespace) -> dict[str, Any]:
    return {"http2": args.http2, "finish_reasons": dict(args.finish_reason)}


def key_in(variable: str, whose: str) -> str:
    if not (key := os.environ.get(variable)):  # the name is not shown, since it may be the key itself
        raise ConfigError(f"{whose} needs a key: set the environment variable that you named for it")
    return key


def members(args: argparse.Namespace) -> dict[str, Any]:
    """`base_url` and `api_key`. Once any address names its key, the others get none."""
    urls, _, variables = zip(*(url.partition("#") for url in args.base_url or [""]), strict=True)
    keys: Any = [key_in(name, "--key-variable") for name in args.key_variable] or None
    if any(variables):
        if keys:
            raise ConfigError("name the keys either with --key-variable or after each URL's #, not both")
        keys = [name and key_in(name, f"--base-url number {n}") for n, name in enumerate(variables, 1)]
    elif keys and len(keys) > 1 and len(urls) > 1:
        raise ConfigError("with several addresses and keys, write each pair as --base-url URL#KEY_VARIABLE")
    return {
        "base_url": list(urls) if len(urls) > 1 else urls[0] or None,
        "api_key": keys[0] if keys and len(keys) == 1 else keys,
    }


def _policy(args: argparse.Namespace, model: str) -> dict[str, Any]:
    seconds = {"idle": args.idle_timeout, "first_chunk": args.first_chunk_timeout}
    return {
        "retry": Retry(stop=stop_after_attempt(args.max_attempts) if args.max_attempts else None),
        "timeouts": Timeouts(**{name: limit for name, limit in seconds.items() if limit}),
        "resume": args.resume or "auto",
        "rpm": args.rpm,
        "tpm": args.tpm,
        "hedge": args.hedge,
        "fallback": [_fallback(spec, args, model) for spec in args.fallback],
    }


def _fallback(spec: str, args: argparse.Namespace, first: str) -> str | Client:
    parts = _FALLBACK.fullmatch(spec)
    if not parts or not (parts["url"] or parts["variable"]):
        return spec
    # The preset's usual key is for the preset's usual host.
    model, url, variable = parts.group("model", "url", "variable")
    key = key_in(variable, f"the fallback {model}") if variable else ""
    if not url and model.partition(":")[0] == first.partition(":")[0]:
        url = members(args)["base_url"]
    return Client(model, base_url=url, api_key=key, resume=args.resume or "auto", **_for_every_model(args))
