"""`streamkit bench`: load an endpoint, and report its latency and throughput."""

import argparse
import itertools
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import anyio
import msgspec
from rich.console import Console

from ...batch.inputs import FORMATS, Rows
from ...bench.chart import chart
from ...bench.load import Level, Load, Prompt, run_level
from ...errors import ConfigError
from ...terminal import inert
from ..options import (
    Number,
    add_model_arguments,
    add_param_argument,
    add_policy_arguments,
    make_client,
    positive,
    request_params,
)
from .report import print_report

_PROMPT = "Request {tag}. Write a few paragraphs about the sea."  # a random tag, so that no cache answers


def _levels(kind: Callable[[str], Number]) -> Callable[[str], list[Number]]:
    def numbers(text: str) -> list[Number]:
        return [positive(kind)(part) for part in text.split(",")]

    return numbers


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    group = parser.add_argument_group("load (several values make a sweep)")
    load = group.add_mutually_exclusive_group().add_argument
    load("--concurrency", type=_levels(int), metavar="N[,N...]", help="streams at once (default: 8)")
    load("--rate", type=_levels(float), metavar="R[,R...]", help="new requests a second, evenly spaced")
    add = group.add_argument
    add("--requests", type=positive(int), metavar="N", help="at each level (default: 5 rounds, or 10 s)")
    add("--input", metavar="FILE", help="prompts to cycle through, as for `run`")
    add("--input-format", choices=FORMATS, help="default: by the file's name and content")
    add("--max-tokens", type=positive(int), default=256, metavar="N", help="default: 256")
    add_param_argument(add)
    add = parser.add_argument_group("output").add_argument
    add("--json", metavar="FILE", help="write the figures as JSON; - for standard output")
    add("--chart", metavar="FILE", help="write a chart as SVG")
    add_policy_arguments(parser)


def main(args: argparse.Namespace) -> int:
    files = [
        os.path.realpath(path) for path in (args.input, args.json, args.chart) if path not in (None, "-")
    ]
    if len(set(files)) < len(files) or args.json == args.chart == "-":
        raise ConfigError("--input, --json and --chart must name different files")
    prompts = _prompts(args)
    llm = make_client(args, batch_reads=False)  # a batched read would blur the times by up to a tick
    loads = [Load(rate=rate) for rate in args.rate or ()] or [Load(n) for n in args.concurrency or [8]]
    for path in args.json, args.chart:
        if path not in (None, "-"):
            _write(path, None)  # find out now, before any money is spent
    console = Console(stderr="-" in (args.json, args.chart), highlight=False)
    levels: list[Level] = []

    async def sweep() -> None:
        async with llm:
            for load in loads:
                with console.status(f"Measuring {load}"):
                    levels.append(await run_level(llm, load, args.requests or load.usual_requests, prompts))
                if levels[-1].stopped:
                    return

    try:
        anyio.run(sweep)
    finally:  # the levels that were paid for are reported even after Ctrl-C
        if levels:
            print_report(console, levels, simulated=llm.simulated)
            _save(args, levels)
    return int(any(level.errors for level in levels))


def _prompts(args: argparse.Namespace) -> Iterator[Prompt]:
    params = request_params(args)
    if not args.input:
        return ((_PROMPT.format(tag=os.urandom(4).hex()), params) for _ in itertools.count())
    rows = Rows(args.input, format=args.input_format, params=params)
    return itertools.cycle([(row.prompt, row.params) for row in rows])


def _save(args: argparse.Namespace, levels: list[Level]) -> None:
    figures = msgspec.json.format(msgspec.json.encode({"version": 1, "model": args.model, "levels": levels}))
    if args.json:
        _write(args.json, figures.decode() + "\n")
    if args.chart:
        _write(args.chart, chart(inert(args.model), levels))


def _write(path: str, text: str | None) -> None:
    if path == "-":
        sys.stdout.write(text or "")
        return
    try:
        with Path(path).open("a" if text is None else "w", encoding="utf-8") as file:
            file.write(text or "")
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}") from None
