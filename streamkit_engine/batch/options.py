"""What a job is told, beyond its rows and its models. The command and the Python calls both fill this in."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from ..errors import ConfigError
from ..queue import Budget

MAX_SAMPLES = 10_000
CONCURRENCY = 64


@dataclass(frozen=True, kw_only=True)
class Options:
    output_type: Any = None
    samples: int | None = None
    """If it is given, even as 1, rows have the field `sample`."""
    redo: Sequence[str] = ()
    other_answers: Literal["reuse", "redo"] | None = None
    """What to do with stored answers that came from another address. None is to ask."""
    concurrency: int | None = None
    """For each model."""
    budget: Budget = field(default_factory=Budget)
    prices: Mapping[str | None, Sequence[float]] = field(default_factory=dict)
    """By model. The key None stands for each of the job's own models."""
    max_cost: float | None = None

    def __post_init__(self) -> None:
        if self.samples is not None and not (type(self.samples) is int and 1 <= self.samples <= MAX_SAMPLES):
            raise ConfigError(
                f"--samples must be a whole number from 1 to {MAX_SAMPLES:,}; got {self.samples!r}"
            )
        if self.concurrency is not None and self.concurrency < 1:
            raise ConfigError(f"--concurrency must be at least 1; got {self.concurrency}")
        if self.max_cost is not None and not 0 < self.max_cost < math.inf:
            raise ConfigError(f"--max-cost must be above 0; got {self.max_cost}")
        if self.other_answers not in (None, "reuse", "redo"):
            raise ConfigError(f"--other-answers must be reuse or redo; got {self.other_answers!r}")
        for price in self.prices.values():
            numbers = isinstance(price, Sequence) and all(isinstance(each, int | float) for each in price)
            if not (numbers and len(price) in (2, 3) and all(0 <= each < math.inf for each in price)):
                raise ConfigError(
                    "--price takes the dollars for a million input tokens, for a million output tokens "
                    f"and, if it differs, for a million cached input tokens; got {price!r}"
                )
