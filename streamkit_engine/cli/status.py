"""Show a job's progress and failures, from its journal. The job may be running."""

import argparse
import json
import os
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from typing import Any

import anyio

from ..batch.manifest import MANIFEST_NOTE, page_note
from ..batch.output import default_journal
from ..batch.report import cause
from ..batch.result_row import output_row
from ..batch.runner import Outcome, Results
from ..errors import ConfigError
from ..journal import SQLiteJournal, Store
from ..state import Status
from .options import positive
from .run.command import is_url
from .run.view import failure, row_count

_PAGE = 1000
_UNDONE = (Status.ERROR, Status.ABORTED)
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

    async def add(self, ids: dict[str, object], results: Results) -> None:
        """`ids` has each row's id under its key."""
        statuses = await results.statuses(list(ids))
        failed = await results.entries([key for key in ids if statuses.get(key) in _UNDONE])
        for key, id in ids.items():
            status = statuses.get(key, Status.PENDING)
            if key in failed:
                outcome = Outcome.stored(failed[key])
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
                {"id": id, "attempts": outcome.attempts, "error": output_row(id, *outcome)["error"]}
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
        lines = [f"{opening}{row_count(self.total or seen)}{share}: {', '.join(figures)}"]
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
        if path := (not remote and args.store) or (args.job and _journal_of(args.job)):
            journal = await stack.enter_async_context(SQLiteJournal(path, read_only=True))
            manifest = await journal.note(MANIFEST_NOTE)
        store: Store
        results: Results
        if remote:
            from ..batch.remote import RemoteResults

            results = RemoteResults(args.store)
            store = (await stack.enter_async_context(results.service)).store
        elif manifest and manifest["remote"]:
            raise ConfigError("this job runs on workers: add the --store URL that it was given")
        else:
            assert journal
            store = results = journal
            report.running = await journal.in_use()
        async for ids in _planned(journal, manifest["pages"]) if journal and manifest else _listed(store):
            await report.add(ids, results)
    report.total = manifest["total"] if manifest else report.counts.total()
    return report


def _journal_of(job: str) -> str:
    return default_journal(job) if os.path.exists(default_journal(job)) or not os.path.exists(job) else job


async def _planned(journal: SQLiteJournal, pages: int) -> AsyncIterator[dict[str, object]]:
    for number in range(pages):
        yield dict(await journal.note(page_note(number)))


async def _listed(store: Store) -> AsyncIterator[dict[str, object]]:
    after = None
    while page := await store.list(after=after, limit=_PAGE):
        after = page[-1].id
        yield {each.id: each.id for each in page}
