"""From the command's arguments to a job's rows and options."""

import argparse
import os
import re
from typing import Any

from ...batch.inputs import Rows
from ...batch.inputs.template import read_template
from ...batch.options import Options
from ...errors import ConfigError
from ...providers import Client
from ...queue import Budget
from ...runtime.json import loads
from ..options import key_in, make_client, request_params
from ..tools import load_named

_WITH_ADDRESS = re.compile(r"(?P<model>.+?)@(?P<url>https?://[^#]+)(#(?P<variable>.+))?")


def is_url(store: str | None) -> bool:
    return "://" in (store or "")


def client_for(args: argparse.Namespace, model: str) -> Client:
    """As with `--fallback`, a model with an address of its own gets only the key that is named with it."""
    own = _WITH_ADDRESS.fullmatch(model)
    if not own:
        return make_client(args, model)
    key = key_in(own["variable"], own["model"]) if own["variable"] else ""
    return make_client(args, own["model"], base_url=own["url"], api_key=key)


def make_rows(args: argparse.Namespace) -> Rows:
    return Rows(
        args.input,
        format=args.input_format,
        system=args.system,
        template=read_template(args.template_file) if args.template_file else args.template,
        params=request_params(args),
        limit=args.limit,
        send=args.send,
        carry=args.carry,
        attach=args.attach,
        keep_going=args.keep_going,
    )


def make_options(args: argparse.Namespace) -> Options:
    # An id may hold a comma, and can then be given after `id=`.
    words = [word for each in args.redo for word in ([each] if each.startswith("id=") else each.split(","))]
    return Options(
        output_type=None if args.schema is None else _schema(args.schema),
        samples=args.samples,
        redo=[word.strip() for word in words],
        other_answers=args.other_answers,
        concurrency=args.concurrency,
        budget=Budget(job=args.token_budget, stream=args.stream_token_budget),
        prices=dict(map(_price, args.price)),
        max_cost=args.max_cost,
    )


def _schema(given: str) -> Any:
    if ":" in given and not (os.path.exists(given) or given.lstrip().startswith("{")):
        return load_named("--schema", given)
    try:
        schema = loads(given if given.lstrip().startswith("{") else read_template(given))
    except ConfigError:
        raise
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"--schema {given} is not valid JSON: {error}") from None
    if not isinstance(schema, dict):
        raise ConfigError(f"--schema {given} must hold a JSON object")
    return schema


def _price(given: str) -> tuple[str | None, list[float]]:
    model, _, numbers = given.rpartition("=")
    try:
        return model.strip() or None, [float(number.strip(" $")) for number in numbers.split(",")]
    except ValueError:
        raise ConfigError(f"--price takes dollars a million tokens, such as 0.25,2; got {given!r}") from None
