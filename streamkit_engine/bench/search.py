"""Find the highest rate that meets the targets: double or halve it to a bracket, and then narrow that."""

import math
from collections.abc import Mapping

MOST_LEVELS = 14  # each is paid for
_MOST_HALVINGS = 3  # a level at a low rate takes long, and targets that an idle server misses are never met
_CLOSE_ENOUGH = 1.05


def next_rate(start: float, verdicts: Mapping[float, bool]) -> float | None:
    """The rate to try, given which of those tried so far met the targets. None ends the search."""
    met = max((rate for rate, good in verdicts.items() if good), default=None)
    missed = min((rate for rate, good in verdicts.items() if not good), default=None)
    if len(verdicts) >= MOST_LEVELS:
        return None
    if missed is None:
        return start if met is None else met * 2
    if met is None:
        return missed / 2 if len(verdicts) <= _MOST_HALVINGS else None
    return float(f"{math.sqrt(met * missed):.3g}") if missed > met * _CLOSE_ENOUGH else None
