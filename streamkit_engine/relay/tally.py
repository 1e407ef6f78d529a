"""What a relay has done. It holds no prompt, answer or key."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from logging import INFO
from typing import Literal

from ..runtime.log import log

Outcome = Literal["ok", "healed", "refused", "failed", "left", "passed"]


@dataclass(slots=True)
class Cut:
    """An attempt that failed in some other way than by a refusal."""

    model: str
    cause: str
    characters: int
    """How much of the answer had been committed."""
    remedy: str = "retried"
    outcome: Outcome = "failed"
    """Of the whole request."""


@dataclass
class Tally:
    """`on_cut` is called for each cut once its request has ended."""

    on_cut: Callable[[Cut], None] | None = None
    running: int = 0
    requests: Counter[str] = field(default_factory=Counter)
    """By outcome."""
    failed_attempts: Counter[str] = field(default_factory=Counter)
    """By cause."""
    cuts: Counter[str] = field(default_factory=Counter)
    """By the outcome of their request."""

    def ended(self, outcome: Outcome, cuts: list[Cut]) -> None:
        self.requests[outcome] += 1
        for cut in cuts:
            cut.outcome = outcome
            self.cuts[outcome] += 1
            log(INFO, "relay.cut", cause=cut.cause, remedy=cut.remedy, outcome=outcome)
            if self.on_cut:
                self.on_cut(cut)
