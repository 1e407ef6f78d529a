"""Run a file of prompts through a model. Running the same command again carries on."""

import argparse

from ...batch.inputs import FORMATS
from ..options import add_model_arguments, add_param_argument, add_policy_arguments, positive
from ..tools import add_tools_argument


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exit status: 0 all done; 1 some failed; 2 bad usage or input; 130 interrupted."
    parser.add_argument("input", metavar="INPUT", help="JSONL, JSON, CSV, TSV or text; - for standard input")

    add = parser.add_argument_group("output").add_argument
    add("-o", "--output", metavar="OUT", help="in input order (default: standard output, as rows finish)")
    add("--output-format", choices=("jsonl", "csv", "tsv"), help="default: by the extension, else jsonl")
    add("--overwrite", action="store_true", help="replace an OUT that this job did not write")
    add("--store", metavar="PATH|URL", help="the journal (default: OUT.journal), or the workers' redis://")
    add("-q", "--quiet", action="store_true", help="show no progress or summary, only problems")

    add = parser.add_argument_group("input").add_argument
    add("--input-format", choices=FORMATS, help="default: by the extension or the first line")
    add("--system", metavar="TEXT", help="the system prompt of rows that have none")
    add("--template", metavar="TEXT", help="build each prompt from the row's {columns}")
    add("--max-tokens", type=positive(int), metavar="N", help="the limit for each row that sets none")
    add_param_argument(add)
    add("--limit", type=positive(int), metavar="N", help="only the first N rows")

    add_model_arguments(parser, required=False)
    add_policy_arguments(parser)
    add_tools_argument(parser)

    add = parser.add_argument_group("size").add_argument
    add("--concurrency", type=positive(int), metavar="N", help="streams at once (default: 64)")
    add("--token-budget", type=positive(int), metavar="N", help="stop once this run has spent N tokens")
    add("--stream-token-budget", type=positive(int), metavar="N", help="fail a row that spends over N tokens")


def main(args: argparse.Namespace) -> int:
    from .command import run

    return run(args)
