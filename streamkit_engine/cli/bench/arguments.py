"""The options of `streamkit bench`, and the sessions that they describe."""

import argparse
import os
import re
import secrets
from collections.abc import Callable
from typing import Any

from ...batch.inputs import FORMATS, Rows
from ...bench.figures import Load, Targets
from ...bench.readers import Readers
from ...bench.session import Procedure, Session
from ...bench.workload import Length, Workload
from ...errors import ConfigError
from ..options import (
    Number,
    add_model_arguments,
    add_param_argument,
    add_policy_arguments,
    key_in,
    make_client,
    positive,
    request_params,
)

_ENDPOINT = re.compile(r"(?P<model>.*?)(@(?P<url>https?://[^#]+))?(#(?P<variable>.+))?", re.DOTALL)
_SECRETS_OF_A_URL = re.compile(r"(?<=://)[^/]*@|\?[^#]*")
_CAN_IGNORE_EOS = ("vllm", "llamacpp", "sim")
_NOT_REPEATED = ("command", "version", "json", "chart", "records", "verbose")


def _levels(kind: Callable[[str], Number]) -> Callable[[str], list[Number]]:
    def numbers(text: str) -> list[Number]:
        return [positive(kind)(part) for part in text.split(",")]

    return numbers


def _length(text: str) -> Length:
    try:
        return Length.parse(text)
    except ConfigError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def share(text: str) -> float:
    if not 0 <= float(text) <= 1:
        raise argparse.ArgumentTypeError(f"must be from 0 to 1, not {text}")
    return float(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    count: dict[str, Any] = {"type": positive(int), "metavar": "N"}
    seconds: dict[str, Any] = {"type": positive(float), "metavar": "S"}
    length: dict[str, Any] = {"type": _length, "metavar": "LENGTH"}
    add_model_arguments(parser)
    parser.add_argument_group("comparing").add_argument(
        "--compare",
        action="append",
        default=[],
        metavar="PRESET:NAME[@URL][#KEY_VARIABLE]",
        help="measure this endpoint too; may be repeated. A URL of its own gets only the key that you name",
    )

    group = parser.add_argument_group("load (several values make a sweep)")
    add, either = group.add_argument, group.add_mutually_exclusive_group().add_argument
    either("--concurrency", type=_levels(int), metavar="N[,N...]", help="streams at once (default: 8)")
    either("--rate", type=_levels(float), metavar="R[,R...]", help="new requests a second")
    add("--arrivals", choices=["even", "poisson"], help="how a rate's requests are spaced (default: even)")
    add("--requests", **count, help="at each level (default: 5 rounds, or 10 seconds' worth)")
    add("--duration", **seconds, help="start requests for this long at each level")
    add("--warmup", **count, help="uncounted requests before each level")
    add("--seed", type=int, metavar="N", help="chooses prompts, lengths and arrivals (default: a new one)")

    group = parser.add_argument_group(
        "requests (a LENGTH is 1000, 500-1500, or a mean and deviation: 1000~200)"
    )
    add, either = group.add_argument, group.add_mutually_exclusive_group().add_argument
    either("--input", metavar="FILE", help="prompts to cycle through, as for `run`")
    either("--input-tokens", **length, help="make up prompts of this length")
    add("--input-format", choices=FORMATS, help="default: by the file's name and content")
    add("--shared-prefix", type=share, metavar="SHARE", help="of each made-up prompt, from 0 to 1")
    either = group.add_mutually_exclusive_group().add_argument
    either("--output-tokens", **length, help="ask for replies of this length")
    either("--max-tokens", **count, help="let replies end by themselves, or at this length (default: 256)")
    add_param_argument(add)

    add = parser.add_argument_group("targets (goodput counts the requests that meet them all)").add_argument
    add("--max-ttft", **seconds, help="seconds to the first token")
    add("--max-tpot", **seconds, help="seconds for each output token after it")
    add("--max-latency", **seconds, help="seconds for the whole reply")
    add(
        "--find-rate",
        action="store_true",
        help="search for the highest rate that meets them, from --rate or 1",
    )
    add(
        "--good-share",
        type=share,
        metavar="SHARE",
        help="of the requests that must meet them (default: 0.95)",
    )
    add("--stall-after", **seconds, help="count a reply as stalled after this silence (default: 5)")

    add = parser.add_argument_group("output (- is standard output)").add_argument
    add("--json", metavar="FILE", help="write the figures, and how to repeat the run, as JSON")
    add("--records", metavar="FILE", help="write a line of JSON for each request")
    add("--chart", metavar="FILE", help="write a chart as SVG")
    add_policy_arguments(parser)


def settle(args: argparse.Namespace) -> None:
    """Refuse options that could only be ignored, and fill in the defaults that depend on others."""
    has_targets = args.max_ttft or args.max_tpot or args.max_latency
    for is_wrong, complaint in [
        (args.shared_prefix is not None and not args.input_tokens, "--shared-prefix needs --input-tokens"),
        (args.input_format and not args.input, "--input-format needs --input"),
        (args.arrivals and not (args.rate or args.find_rate), "--arrivals needs --rate or --find-rate"),
        (args.good_share is not None and not args.find_rate, "--good-share needs --find-rate"),
        (args.good_share == 0, "--good-share must be above 0"),
        (args.find_rate and not has_targets, "--find-rate needs --max-ttft, --max-tpot or --max-latency"),
        (args.find_rate and args.concurrency, "--find-rate chooses the load, so leave out --concurrency"),
        (args.find_rate and len(args.rate or ()) > 1, "--find-rate starts from one --rate"),
        (
            args.find_rate and args.requests,
            "a search must hold each rate for a time: use --duration, not --requests",
        ),
        (args.compare and args.fallback, "--fallback would blur what --compare measures"),
    ]:
        if is_wrong:
            raise ConfigError(complaint)
    if args.output_tokens and "max_tokens" in request_params(args):
        raise ConfigError("--output-tokens sets max_tokens, so leave that out of --param")
    if args.seed is None:
        args.seed = secrets.randbelow(10**9)
    if not args.output_tokens:
        args.max_tokens = args.max_tokens or 256
    if not (args.rate or args.concurrency):
        args.rate, args.concurrency = ([1.0], None) if args.find_rate else (None, [8])


def make_sessions(args: argparse.Namespace) -> list[Session]:
    """One for `--model`, and one for each `--compare`."""
    procedure = Procedure(
        loads=[Load(rate=rate) for rate in args.rate or ()] or [Load(n) for n in args.concurrency],
        requests=args.requests,
        duration=args.duration,
        poisson=args.arrivals == "poisson",
        warmup=args.warmup or 0,
        targets=Targets(args.max_ttft, args.max_tpot, args.max_latency),
        search_for_share=(args.good_share or 0.95) if args.find_rate else None,
        stall_after=args.stall_after or Procedure.stall_after,
    )
    params = request_params(args)
    rows = list(Rows(args.input, format=args.input_format, params=params)) if args.input else []
    sessions = []
    for own, key in [(args, {}), *(_compared(spec, args) for spec in args.compare)]:
        models = own.model, *own.fallback
        can_force = all(model.partition(":")[0] in _CAN_IGNORE_EOS for model in models)
        forcing = {"ignore_eos": True} if args.output_tokens and can_force else {}
        workload = Workload(
            args.seed,
            forcing | params,
            [(row.prompt, forcing | row.params) for row in rows],
            args.input_tokens,
            args.output_tokens,
            args.shared_prefix or 0,
        )
        addresses = ", ".join(_without_secrets(url.partition("#")[0]) for url in own.base_url)
        sessions.append(Session(_readers(own, key), workload, procedure, addresses or None))
    return sessions


def _readers(args: argparse.Namespace, key: dict[str, Any]) -> Readers:
    close = make_client(args, batch_reads=False, **key)
    if close.simulated:  # a second client would start a second simulator
        return Readers(close)
    return Readers(close, make_client(args, limits=close.limits, rpm=None, tpm=None, **key))


def _compared(spec: str, args: argparse.Namespace) -> tuple[argparse.Namespace, dict[str, Any]]:
    """The options for another endpoint, and its key. The rules are those of `--fallback`."""
    parts = _ENDPOINT.fullmatch(spec)
    assert parts  # it matches anything, and the client judges the model's name
    model, url, variable = parts.group("model", "url", "variable")
    own = argparse.Namespace(**vars(args) | {"model": model})
    if url or model.partition(":")[0] != args.model.partition(":")[0]:
        own.base_url, own.key_variable = [url] if url else [], []
    if variable:
        return own, {"api_key": key_in(variable, f"--compare {model}")}
    return own, {"api_key": ""} if url else {}


def command_line(args: argparse.Namespace) -> list[str]:
    """The command that repeats the run. It names keys by their variables, as the options do."""
    words = ["streamkit", "bench"]
    for name, value in vars(args).items():
        if name == "http2" and value is False:
            name, value = "no_http2", True
        if name in _NOT_REPEATED or value is None or value is False:
            continue
        option = f"--{name.replace('_', '-')}"
        if name in ("concurrency", "rate"):
            value = ",".join(map(str, value))
        elif name in ("base_url", "fallback", "compare"):
            value = [_without_secrets(each) for each in value]
        elif name == "finish_reason":
            value = ["=".join(each) for each in value]
        elif name == "input" and value != "-":
            value = os.fsencode(value).decode(errors="replace")
        for each in value if isinstance(value, list) else [value]:
            words.append(option if each is True else f"{option}={each}")
    return words


def _without_secrets(text: str) -> str:
    return _SECRETS_OF_A_URL.sub("", text)
