"""Run a file of prompts through a model. Running the same command again carries on."""

import argparse

from ...batch.inputs import FORMATS
from ..options import add_model_arguments, add_param_argument, add_policy_arguments, positive
from ..tools import add_tools_argument


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exit status: 0 all done; 1 some failed; 2 bad usage or input; 130 interrupted."
    parser.add_argument(
        "input",
        metavar="INPUT",
        help="JSONL, JSON, CSV, TSV, text (also as .gz) or Parquet; - for standard input",
    )

    add = parser.add_argument_group("output").add_argument
    add("-o", "--output", metavar="OUT", help="in input order (default: standard output, as rows finish)")
    add(
        "--output-format",
        choices=("jsonl", "csv", "tsv", "parquet", "openai-batch"),
        help="default: by the extension, else jsonl",
    )
    add(
        "--overwrite",
        action="store_true",
        help="replace an OUT that is not this job's, or has more done rows",
    )
    add("--store", metavar="PATH|URL", help="the journal (default: OUT.journal), or the workers' redis://")
    add("-q", "--quiet", action="store_true", help="show no progress or summary, only problems")

    group = parser.add_argument_group("input")
    add = group.add_argument
    add("--input-format", choices=FORMATS, help="default: by the extension or the first line")
    add("--system", metavar="TEXT", help="the system prompt of rows that have none")
    templates = group.add_mutually_exclusive_group().add_argument
    templates("--template", metavar="TEXT", help="build each prompt from the row's {column}, {a.b} or {a[0]}")
    templates("--template-file", metavar="FILE", help="the same, from a file")
    for option, help in {
        "--attach": "send the images or PDFs that it names, as paths or URLs",
        "--send": "send it as a parameter or as the system prompt, as its name says",
        "--carry": "only copy it to the output, whatever its name",
    }.items():
        add(option, action="append", default=[], metavar="COLUMN", help=f"{help}; repeatable")
    add("--max-tokens", type=positive(int), metavar="N", help="the limit for each row that sets none")
    add_param_argument(add)
    add("--limit", type=positive(int), metavar="N", help="only the first N rows")
    add("--keep-going", action="store_true", help="mark rows that cannot be sent as failed, and run the rest")

    add = parser.add_argument_group("answers").add_argument
    add("--schema", metavar="FILE|MODULE:TYPE", help="a JSON Schema or a Python type that answers must fit")
    add("--samples", type=positive(int), metavar="N", help="answers for each row")
    add(
        "--redo",
        action="append",
        default=[],
        metavar="ID|REASON",
        help="ask again for the done rows with these ids or finish reasons, or `empty`; such as 7,9,length",
    )
    add(
        "--other-answers",
        choices=("reuse", "redo"),
        help="what to do with stored answers that came from another address (default: stop and ask)",
    )

    add_model_arguments(parser, required=False, several=True)
    add_policy_arguments(parser)
    add_tools_argument(parser)

    add = parser.add_argument_group("size and cost").add_argument
    add("--dry-run", action="store_true", help="send nothing; show the first requests and estimate the cost")
    add("--concurrency", type=positive(int), metavar="N", help="streams at once for each model (default: 64)")
    add(
        "--price",
        action="append",
        default=[],
        metavar="[MODEL=]IN,OUT[,CACHED]",
        help="dollars a million tokens (default: from genai-prices, if it is installed); repeatable",
    )
    add("--max-cost", type=positive(float), metavar="D", help="stop before this run spends over D dollars")
    add("--token-budget", type=positive(int), metavar="N", help="stop once this run has spent N tokens")
    add("--stream-token-budget", type=positive(int), metavar="N", help="fail a row that spends over N tokens")


def main(args: argparse.Namespace) -> int:
    from .command import run

    return run(args)
