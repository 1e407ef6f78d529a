"""Show a job's progress and failures, from its journal. The job may be running."""

import argparse
import json
import os
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack
from typing import Any

import anyio

from ..batch.items import Outcome
from ..batch.job import MANIFEST_NOTE, page_note
from ..batch.outputs.destinations import default_journal
from ..batch.report import cause, counted
from ..batch.result_row import output_row
from ..batch.runner import Results
from ..errors import ConfigError
from ..journal import SQLiteJournal, Store
from ..state import Status
from .options import positive
from .run.arguments import is_url
from .run.view import failure

_PAGE = 1000
_UNDONE = (Status.ERROR, Status.ABORTED)
Listed = Sequence[tuple[Any, object]]
"""Rows as their keys and ids. One that cannot be sent has its `problem` for a key."""
_LABELS = {Status.DONE: "done", Status.ERROR: "failed"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("job", nargs="?", metavar="OUT", help="the job's output file, or its journal")
    add("--store", metavar="PATH|URL", help="the journal or the redis:// URL that the job was given")
    add("--failures", type=positive(int), default=20, metavar="N", help="how many to list (default: 20)")
    add("--json", action="store_true", help="print one JSON object")


def main(args: argparse.Namespace) -> int:
    if not (args.job or args.store):
        raise ConfigError("name the job: its output file, or --store with its journal")
    report = anyio.run(_inspect, args)
    print(json.dumps(report.as_data()) if args.json else report)
    return 0


class _Report:
    def __init__(self, failures_wanted: int) -> None:
        self.running: bool | None = None
        self.total: int | None = None
        self.counts: Counter[Status] = Counter()
        self.failures: list[tuple[object, Outcome]] = []
        self._failures_wanted = failures_wanted

    async def add(self, rows: Listed, stores: Sequence[Results]) -> None:
        """A later store knows better than an earlier one, unless the row is done."""
        keys = [key for key, _ in rows if isinstance(key, str)]
        statuses: dict[str, Status] = {}
        outcomes: dict[str, Outcome] = {}
        for store in stores:
            found = await store.statuses([key for key in keys if statuses.get(key) is not Status.DONE])
            failed = await store.entries([key for key, status in found.items() if status in _UNDONE])
            statuses |= found
            outcomes |= {key: Outcome.stored(entry) for key, entry in failed.items()}
        for key, id in rows:
            is_usable = isinstance(key, str)
            status = statuses.get(key, Status.PENDING) if is_usable else Status.ERROR
            if status in _UNDONE:
                outcome = outcomes[key] if is_usable else Outcome.unusable(key["problem"])
                status = outcome.status
                if status is Status.ERROR and len(self.failures) < self._failures_wanted:
                    self.failures.append((id, outcome))
            # A run that was killed leaves its streams marked as streaming.
            self.counts[Status.PENDING if self.running is False and not status.finished else status] += 1

    def as_data(self) -> dict[str, Any]:
        return {
            "running": self.running,
            "total": self.total,
            "counts": {status.value: self.counts[status] for status in Status},
            "failures": [
                {"id": id, "attempts": outcome.attempts, "error": output_row(id, *outcome[:3])["error"]}
                for id, outcome in self.failures
            ],
        }

    def __str__(self) -> str:
        counts, seen = self.counts, self.counts.total()
        order = dict.fromkeys([*_LABELS, *reversed(Status)])
        figures = [f"{counts[s]:,} {_LABELS.get(s, s)}" for s in order if counts[s] or s in _LABELS]
        finished = sum(count for status, count in counts.items() if status.finished)
        share = f" ({finished * 100 // self.total}% finished)" if self.total else " so far"
        state = "Running" if self.running else "Stopped" if finished != self.total else "Finished"
        opening = "" if self.running is None else f"{state}: "
        lines = [f"{opening}{counted(self.total or seen, 'row')}{share}: {', '.join(figures)}"]
        lines += [failure(id, cause(outcome)) for id, outcome in self.failures]
        if more := counts[Status.ERROR] - len(self.failures):
            lines.append(f"  ... and {more:,} more; see --failures")
        return "\n".join(lines)


async def _inspect(args: argparse.Namespace) -> _Report:
    report = _Report(args.failures)
    if is_url(args.job):
        args.job, args.store = None, args.job
    remote = is_url(args.store)
    async with AsyncExitStack() as stack:
        journal, manifest = None, None
        stores: list[Results] = []
        listing: Store
        if path := (not remote and args.store) or (args.job and _journal_of(args.job)):
            listing = journal = await stack.enter_async_context(SQLiteJournal(path, read_only=True))
            manifest = await journal.note(MANIFEST_NOTE)
            stores.append(journal)
            report.running = None if remote else await journal.in_use()
        if remote:
            from ..batch.remote import RemoteResults

            stores.append(workers := RemoteResults(args.store))
            listing = (await stack.enter_async_context(workers.service)).store
        elif manifest and manifest.get("remote"):  # the first release copied nothing from Redis
            raise ConfigError("this job runs on workers: add the --store URL that it was given")
        async for rows in _planned(journal, manifest["pages"]) if journal and manifest else _listed(listing):
            await report.add(rows, stores)
    report.total = manifest["total"] if manifest else report.counts.total()
    return report


def _journal_of(job: str) -> str:
    return default_journal(job) if os.path.exists(default_journal(job)) or not os.path.exists(job) else job


async def _planned(journal: SQLiteJournal, pages: int) -> AsyncIterator[Listed]:
    for number in range(pages):
        yield await journal.note(page_note(number)) or []


async def _listed(store: Store) -> AsyncIterator[Listed]:
    after = None
    while page := await store.list(after=after, limit=_PAGE):
        after = page[-1].id
        yield [(each.id, each.id) for each in page]
