"""Whether events under other indexes are other choices, or the one choice under an index that wanders.

Some servers count the index up with each event, and some put tool calls under an index of their own. At first
that looks just like several choices, so such events are held back until one of these settles it:

    several   an event holds two choices; the first speaks again; two finish; or one speaks after a finish
    one       the index passes any real number of choices, or the reply ends whole
"""

from .events import Choice

_MOST_CHOICES = 128


class OtherChoices:
    """Made when the first event with another index comes."""

    __slots__ = ("_finished", "held", "several")

    def __init__(self, *, first_finished: bool) -> None:
        self.held: list[Choice] = []
        self.several = False
        self._finished = 0 if first_finished else None  # the index that has had a finish reason

    def hold(self, choice: Choice, *, alone: bool) -> None:
        """Take a choice, which was `alone` in its event or not."""
        index = choice.index or 0
        after_finish = self._finished not in (None, index) and (choice.finish_reason or choice.said())
        self.several = bool(not alone or after_finish or (not index and choice.said()))
        if choice.finish_reason:
            self._finished = index
        self.held.append(choice)

    @property
    def counting(self) -> bool:
        return not self.several and (self.held[-1].index or 0) >= _MOST_CHOICES

    def are_one(self, *, closed: bool, reported: bool) -> bool:
        """At the end of a reply that was `closed` by `[DONE]`, or whose usage was `reported`, or neither."""
        if self._finished is None:
            return reported
        # Several choices look just the same if they are cut right after the first has finished.
        others_spoke = any(choice.index and choice.said() for choice in self.held)
        return closed or reported or bool(self._finished) or not others_spoke
