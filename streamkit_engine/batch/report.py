"""What became of a job's rows."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

from ..errors import ConfigError
from ..state import Status
from .runner import Outcome

_CAUSES_SHOWN = 5


def cause(outcome: Outcome) -> str:
    error = outcome.state.error
    return f"{error.kind}: {error.exception()}" if error else outcome.status


class Totals:
    """The rows of the output."""

    def __init__(self) -> None:
        self.counts: Counter[Status] = Counter()
        self.cut = 0
        self.causes: Counter[str] = Counter()
        """The first few reasons for which rows failed."""
        self.first_ids: dict[str, object] = {}

    def add(self, id: object, outcome: Outcome) -> None:
        self.counts[outcome.status] += 1
        if outcome.status is Status.DONE:
            self.cut += bool(outcome.state.done and outcome.state.done.finish_reason == "length")
        elif outcome.status.finished:
            why = cause(outcome)
            if why in self.causes or len(self.causes) < _CAUSES_SHOWN:
                self.causes[why] += 1
                self.first_ids.setdefault(why, id)

    @property
    def failed(self) -> int:
        return self.counts[Status.ERROR] + self.counts[Status.ABORTED]


@dataclass
class Report:
    """How a run ended."""

    totals: Totals = field(default_factory=Totals)
    output: Literal["written", "current", "kept"] | None = None
    """What became of an output file. It is kept as it was if the input was not read to its end."""
    unfinished: bool = False
    """Some rows have not ended."""
    interrupted: bool = False
    cut_short: bool = False
    """It was interrupted before the rows were counted."""
    fatal: BaseException | None = None
    """The error, which every request would meet, that stopped it."""
    bad_input: ConfigError | None = None
    """What is wrong with a row that came through a pipe. The rows before it ran."""
    failure: Exception | None = None
    """Why the journal or the output could not be written."""
