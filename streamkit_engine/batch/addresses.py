"""Whether a stored answer came from the server that the job asks now.

A request names its model but no address, and a name such as `llamacpp:any` means whatever the server has
loaded. Each attempt's address is in the stream's history. A note of all that the job has ever asked spares
reading those while nothing has changed.
"""

from collections.abc import Sequence
from typing import Any

import msgspec

from ..errors import ConfigError
from ..journal import SQLiteJournal
from ..state import Status
from .items import Item, Model, Outcome

_NOTE = "run/addresses"


class _Noted(msgspec.Struct):
    """For one model."""

    asked: set[str] = set()
    last: set[str] = set()
    alike: set[str] = set()
    """Those that the user has said serve the same model."""


class Addresses:
    """`choice` is `--other-answers`."""

    def __init__(self, models: Sequence[Model], choice: str | None) -> None:
        self._models, self._choice = models, choice
        self._noted: dict[str, _Noted] = {}
        self._here: dict[int, set[str]] = {}  # for each model whose answers are in doubt

    async def load(self, journal: SQLiteJournal) -> None:
        self._noted = msgspec.convert(await journal.note(_NOTE) or {}, dict[str, _Noted])
        for number, (name, addresses) in enumerate(self._models):
            if name is None or addresses is None:
                continue
            noted, here = self._noted.get(name), set(addresses)
            if noted and self._choice == "reuse" and not noted.asked <= here:
                noted.alike = noted.asked | here
            if noted and self._choice != "redo" and not here.isdisjoint(noted.alike):
                here |= noted.alike
            if not noted or not noted.asked <= here:  # with no note, the journal may be a program's own
                self._here[number] = here

    def notes(self) -> dict[str, Any]:
        noted = dict(self._noted)
        for name, addresses in self._models:
            if name and addresses:
                old = noted.get(name, _Noted())
                alike = set() if self._choice == "redo" else old.alike
                noted[name] = _Noted(old.asked.union(addresses), set(addresses), alike)
        return {_NOTE: noted}

    def in_doubt(self, item: Item) -> bool:
        return item.model in self._here

    def latest_from_here(self, item: Item, stored: list[tuple[str, Outcome]]) -> tuple[str, Outcome] | None:
        """None if the item is to run afresh. Raises if the user must first say whether it is."""
        if not self.in_doubt(item) or self._choice == "reuse":
            return stored[-1]
        for key, outcome in reversed(stored):
            if not self._others(item, outcome):
                return key, outcome
        if self._choice == "redo":
            return None
        name, addresses = self._models[item.model]
        others = ", ".join(sorted(self._others(item, stored[-1][1])))
        raise ConfigError(
            f"the journal's answers from {name} came from {others}, "
            f"but this run asks {', '.join(addresses or ())}. If that is the same model, pass "
            "--other-answers reuse; to ask again, pass --other-answers redo"
        )

    def _others(self, item: Item, outcome: Outcome) -> set[str]:
        name, history = self._models[item.model].name, outcome.history
        if outcome.state.empty and outcome.status is not Status.DONE:
            return set()
        answered = [each for each in history if each.outcome == "done" or each.first_chunk]
        addresses = {each.endpoint for each in answered if each.model == name and each.endpoint}
        if (
            outcome.status is Status.PENDING and len(history) < outcome.attempts
        ):  # the last run was stopped in it
            addresses |= self._noted.get(name or "", _Noted()).last
        return addresses - self._here[item.model]
