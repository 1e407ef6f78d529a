"""A response in background mode: it runs by the clock, whether or not anyone is listening."""

import re
from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

from .formats.openai_responses import OpenAIResponses
from .playback import Script

_NUMBER = re.compile(rb'"sequence_number":(\d+)')


@dataclass
class BackgroundRun:
    format: OpenAIResponses
    script: Script
    cancelled_at: float | None = None

    def generated(self, now: float) -> int:
        script = self.script
        elapsed = (self.cancelled_at or now) - script.first_due
        if elapsed < 0:
            return 0
        return min(script.deltas, int(elapsed / script.interval) + 1) if script.interval else script.deltas

    def snapshot(self, now: float) -> dict[str, Any]:
        generation = self.script.generation
        if self.cancelled_at:
            return self.format.unfinished(generation, "cancelled")
        if self.generated(now) < self.script.deltas:
            return self.format.unfinished(generation, "in_progress")
        return self.format.whole(generation)

    def replay(self, starting_after: int) -> Script:
        """The events after that number, each due when it first was."""
        script, format = self.script, copy(self.format)
        steps = format.steps(script.generation)
        opening = _after(next(steps), starting_after)
        skipped = 0
        while not (first := _after(next(steps), starting_after)) and skipped < script.deltas:
            skipped += 1
        rest: Iterator[bytes] = chain([opening, first], steps)
        first_due = script.first_due + skipped * script.interval
        return replace(script, format=format, steps=rest, deltas=script.deltas - skipped, first_due=first_due)


def _after(events: bytes, number: int) -> bytes:
    return b"".join(
        event + b"\n\n"
        for event in events.split(b"\n\n")
        if (match := _NUMBER.search(event)) and int(match[1]) > number
    )
