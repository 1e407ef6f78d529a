"""The tally in Prometheus's text format. No label comes from a caller, so their number is bounded."""

from collections.abc import Mapping
from typing import get_args

from ..tally import Outcome, Tally


def metrics(tally: Tally) -> str:
    requests = {outcome: tally.requests[outcome] for outcome in get_args(Outcome)}
    cuts = {"healed": 0, "failed": 0, **tally.cuts}
    return "".join(
        [
            _head("running", "gauge", "Requests under way.") + f"streamkit_proxy_running {tally.running}\n",
            _counter("requests_total", "Requests that have ended.", "outcome", requests),
            _counter("cuts_total", "Cut attempts, by how their request ended.", "outcome", cuts),
            _counter(
                "failed_attempts_total", "Attempts that were cut or refused.", "cause", tally.failed_attempts
            ),
        ]
    )


def _head(name: str, kind: str, help: str) -> str:
    return f"# HELP streamkit_proxy_{name} {help}\n# TYPE streamkit_proxy_{name} {kind}\n"


def _counter(name: str, help: str, label: str, counts: Mapping[str, int]) -> str:
    samples = (f'streamkit_proxy_{name}{{{label}="{value}"}} {count}\n' for value, count in counts.items())
    return _head(name, "counter", help) + "".join(samples)
