"""Decide, for each item, whether a stored answer stands for it or it must run, and under which key.

- Planning erases nothing. An answer that is set aside stays under its key, and the item runs under that key's
  next generation (`KEY~2`). So until the new answer is begun, any later run still finds the old one.
- The latest generation stands, unless it came from another address; then the latest that did not.
- An answer is set aside if `--redo` chooses it, if it does not fit its schema, or if it came from another
  address and the user has said so.
- An item with nothing under its own key takes an answer to the same request with another token limit, if
  that limit did not cut it and the present one would not have.
"""

import time
from collections.abc import Sequence
from typing import Any

from ..errors import ConfigError
from ..journal import SQLiteJournal
from ..state import Status, StreamState
from .addresses import Addresses
from .cost import token_limits
from .inputs.records import shown
from .items import Item, Outcome, Stage
from .manifest import Manifest
from .options import Options
from .runner import Runner

_LIMITS_NOTE = "run/limits"
_REDO_NOTE = "run/redo"
_LIMITS_KEPT = 8
_REASONS = ("stop", "length", "tool_calls", "refusal", "content_filter", "pause", "max_steps", "empty")
_STAGES = {Status.DONE: Stage.DONE, Status.ERROR: Stage.FAILED, Status.ABORTED: Stage.FAILED}

Generations = list[tuple[str, Status]]
"""The keys that are stored for one item, from the oldest on."""


def is_empty(state: StreamState) -> bool:
    return not (state.text.strip() or state.tool_calls or (state.done and state.done.refusal))


def _generation(key: str, number: int) -> str:
    return key if number == 1 else f"{key}~{number}"


class Redo:
    """`--redo`. A word is a finish reason if it can be, else an id, unless `id=` comes before it."""

    def __init__(self, words: Sequence[str]) -> None:
        self.words = sorted(words)
        self.since = time.time()
        """An answer begun after this is already the new one."""
        self._ids: set[str] = set()
        self._reasons: set[str] = set()
        self._unsettled = set(words).intersection(_REASONS)
        for word in words:
            kind, _, value = word.partition("=")
            if kind == "finish_reason" or word in _REASONS:
                self._reasons.add(value or word)
            else:
                self._ids.add(value if kind == "id" and value else word)
        if unknown := self._reasons.difference(_REASONS):
            raise ConfigError(f"{shown(unknown.pop())} is no finish reason; they are {', '.join(_REASONS)}")
        self._unseen = set(self._ids)

    def may_choose(self, item: Item) -> bool:
        id = str(item.row.id)
        if id in self._unsettled:
            raise ConfigError(
                f"{id} is both a row's id and a finish reason: redo id={id} or finish_reason={id}"
            )
        self._unseen.discard(id)
        return bool(self._reasons) or id in self._ids

    def chooses(self, item: Item, outcome: Outcome) -> bool:
        done = outcome.state.done
        chosen = (
            str(item.row.id) in self._ids
            or (done and done.finish_reason in self._reasons)
            or ("empty" in self._reasons and is_empty(outcome.state))
        )
        return bool(chosen) and not any(record.started >= self.since for record in outcome.history)

    def require_all_seen(self) -> None:
        if self._unseen:
            raise ConfigError(
                f"--redo names {shown(min(self._unseen))}, which is neither a row's id nor a finish reason "
                f"({', '.join(_REASONS)})"
            )


class Planner:
    """`params` are those that every row has unless it sets its own."""

    def __init__(self, manifest: Manifest, runner: Runner, options: Options, params: dict[str, Any]) -> None:
        self._manifest, self._runner = manifest, runner
        self.redo = Redo(options.redo)
        self._addresses = Addresses(runner.models, options.other_answers)
        self._limits = token_limits(params)
        self._other_limits: list[dict[str, int]] = []
        self._is_blank = True

    async def load(self, journal: SQLiteJournal) -> None:
        """Read what earlier runs have noted."""
        await self._addresses.load(journal)
        first = await journal.list(limit=1)
        self._is_blank = not first
        limits = await journal.note(_LIMITS_NOTE)
        if limits is None:  # the first release kept no such note
            ends = [
                await journal.get(each.id)
                for each in [*await journal.list(limit=1, newest_first=True), *first]
            ]
            requests = [end.request for end in ends if end and isinstance(end.request, dict)]
            limits = [token_limits(request.get("params") or {}) for request in requests]
        for each in limits:
            if each != self._limits and each not in self._other_limits:
                self._other_limits.append(each)
        if (redo := await journal.note(_REDO_NOTE)) and redo["words"] == self.redo.words:
            self.redo.since = redo["since"]

    def notes(self, *, ended: bool = False) -> dict[str, Any]:
        """What later runs need to know. The same `--redo` carries on until a run has `ended` every row."""
        return self._addresses.notes() | {
            _LIMITS_NOTE: [self._limits, *self._other_limits][:_LIMITS_KEPT],
            _REDO_NOTE: None if ended else {"words": self.redo.words, "since": self.redo.since},
        }

    async def plan(self, items: list[Item]) -> None:
        redoable = {item.number for item in items if self.redo.may_choose(item)} if self.redo.words else set()
        usable = []
        for item in items:
            if item.row.problem:
                item.stage = Stage.UNUSABLE
            elif not self._is_blank:
                usable.append(item)
        own = await self._generations([item.key for item in usable])
        stored = own | await self._under_other_limits([item for item in usable if item.key not in own])
        doubtful = []
        for item in usable:
            if item.key not in stored:
                continue
            if item.checked or item.number in redoable or self._addresses.in_doubt(item):
                doubtful.append(item)
            else:
                _take(item, *stored[item.key][-1])
        entries = await self._runner.results.entries(
            [key for item in doubtful for key, _ in stored[item.key]]
        )
        for item in doubtful:
            outcomes = [(key, Outcome.stored(entries[key])) for key, _ in stored[item.key]]
            if not self._take_one_of(item, outcomes):
                item.key = _generation(item.key, len(own.get(item.key, ())) + 1)

    def _take_one_of(self, item: Item, outcomes: list[tuple[str, Outcome]]) -> bool:
        standing = self._addresses.latest_from_here(item, outcomes)
        if standing is None:
            return False
        key, outcome = standing
        if outcome.status is Status.DONE and (
            outcome.checked(item, self._runner.output).status is not Status.DONE
            or self.redo.chooses(item, outcome)
        ):
            return False
        _take(item, key, outcome.status)
        return True

    async def _generations(self, keys: list[str]) -> dict[str, Generations]:
        """Keys under which nothing is stored are left out."""
        found: dict[str, Generations] = {}
        number = 1
        while keys:
            wanted = {_generation(key, number): key for key in keys}
            statuses = await self._runner.results.statuses(list(wanted))
            for stored, status in statuses.items():
                found.setdefault(wanted[stored], []).append((stored, status))
            keys, number = [wanted[stored] for stored in statuses], number + 1
        return found

    async def _under_other_limits(self, items: list[Item]) -> dict[str, Generations]:
        found: dict[str, Generations] = {}
        for limits in self._other_limits:
            wanted = {
                key: item
                for item in items
                if item.key not in found and (key := self._key_under(item, limits)) is not None
            }
            latest = {
                stored[-1][0]: wanted[key] for key, stored in (await self._generations([*wanted])).items()
            }
            for key, entry in (await self._runner.results.entries(list(latest))).items():
                if self._would_be_the_same(Outcome.stored(entry), limits):
                    found[latest[key].key] = [(key, entry.status)]
        return found

    def _key_under(self, item: Item, limits: dict[str, int]) -> str | None:
        row = item.row
        if token_limits(row.params) != self._limits:  # it has a limit of its own
            return None
        params = {name: value for name, value in row.params.items() if name not in self._limits}
        asked = self._manifest.fingerprints.of(row, item.model, params | limits)
        if not row.id_given and asked in self._manifest.occurrences:  # that answer is another row's
            return None
        return item.key.replace(item.asked, asked)

    def _would_be_the_same(self, outcome: Outcome, limits: dict[str, int]) -> bool:
        done = outcome.state.done
        if outcome.status is not Status.DONE or not done or done.finish_reason == "length":
            return False
        longest = min([outcome.state.generated_tokens, *limits.values()])
        return all(longest <= limit for limit in self._limits.values())


def _take(item: Item, key: str, status: Status) -> None:
    item.key, item.stage = key, _STAGES.get(status, Stage.BEGUN)
