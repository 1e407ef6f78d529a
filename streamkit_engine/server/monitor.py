"""The routes that look at all streams: listing, health, metrics and the dashboard."""

from collections.abc import AsyncGenerator, Iterable, Iterator, Mapping
from contextlib import aclosing, contextmanager
from typing import Any, Literal

import anyio
import msgspec
from msgspec.structs import asdict
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from ..journal.store import Summary
from ..state import Status
from .context import Routes
from .dashboard import dashboard_page
from .ids import stored_id
from .wire import PRIVATE, json_response

_HEALTH_WAIT = 3.0
_LONGEST_PAGE = 1000
_LABEL_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


class _Page(msgspec.Struct, forbid_unknown_fields=True):
    status: Status | None = None
    awaiting_approval: bool = False
    search: str = ""
    order: Literal["oldest", "newest"] = "oldest"
    after: str | None = None
    limit: int = 100

    def __post_init__(self) -> None:
        if not 1 <= self.limit <= _LONGEST_PAGE:
            raise ValueError(f"limit must be from 1 to {_LONGEST_PAGE}")


@contextmanager
def _promptly() -> Iterator[None]:
    """A store would wait out an outage, and whoever watches us would see nothing wrong."""
    with anyio.move_on_after(_HEALTH_WAIT) as limit:
        yield
    if limit.cancelled_caught:
        raise HTTPException(503, f"the store did not answer within {_HEALTH_WAIT:g} s")


class MonitorRoutes(Routes):
    async def health(self, request: Request) -> Response:
        with _promptly():
            await self.service.store.list(limit=1)
        return json_response({"status": "ok"})

    async def dashboard(self, request: Request) -> Response:
        await self.guard.require(request, "monitor")
        return dashboard_page()

    async def listing(self, request: Request) -> Response:
        await self.guard.require(request, "monitor")
        try:
            page = msgspec.convert(dict(request.query_params), _Page, strict=False)
        except msgspec.ValidationError as error:
            raise HTTPException(400, f"bad query: {error}") from None
        awaiting = {id for worker in await self.service.workers() for id in worker.awaiting_approval}
        # Read on until the page is full: a shorter one would need a hidden stream's id as its cursor.
        shown: list[dict[str, Any]] = []
        async with aclosing(self._matches(page)) as matches:
            async for each in matches:
                waits = each.id in awaiting and not each.status.finished
                if (waits or not page.awaiting_approval) and await self.guard.allows(
                    request, "read", each.id
                ):
                    shown.append(asdict(each) | ({"awaiting_approval": True} if waits else {}))
                if len(shown) > page.limit:
                    return json_response({"streams": shown[:-1], "next": shown[-2]["id"]})
        return json_response({"streams": shown, "next": None})

    async def _matches(self, page: _Page) -> AsyncGenerator[Summary, None]:
        status = page.status or (Status.STREAMING if page.awaiting_approval else None)
        after, limit = stored_id(page.after) if page.after else None, page.limit + 1
        while True:
            found = await self.service.store.list(
                status=status,
                after=after,
                limit=limit,
                newest_first=page.order == "newest",
                containing=stored_id(page.search) or None,
            )
            if after and not found:
                await self.record(after)  # one that has expired must not pass for the end of the list
            for each in found:
                yield each
            if len(found) < limit:
                return
            after, limit = found[-1].id, _LONGEST_PAGE

    async def overview(self, request: Request) -> Response:
        await self.guard.require(request, "monitor")
        with _promptly():
            counts, workers = await self._counts(), await self.service.workers()
            trouble = await self.service.trouble()
        # Counts, not ids: whoever may monitor need not be allowed to read.
        reports = [asdict(each) | {"awaiting_approval": len(each.awaiting_approval)} for each in workers]
        return json_response({"counts": counts, "trouble": trouble, "workers": reports})

    async def metrics(self, request: Request) -> Response:
        await self.guard.require(request, "monitor")
        with _promptly():
            counts, workers = await self._counts(), await self.service.workers()
        awaiting = sum(len(each.awaiting_approval) for each in workers)
        families = [
            _family("streams", "Stored streams.", [({"status": key}, n) for key, n in counts.items()]),
            _family("streams_awaiting_approval", "Streams that wait for a yes or no.", [({}, awaiting)]),
            _family("workers", "Live workers.", [({}, len(workers))]),
            _family(
                "worker_running",
                "Streams that a worker is running.",
                [({"worker": each.name}, each.running) for each in workers],
            ),
            _family(
                "worker_concurrency",
                "A worker's cap, if it has one.",
                [({"worker": each.name}, each.concurrency) for each in workers if each.concurrency],
            ),
            _family(
                "worker_halted",
                "1 if a worker can run no stream, as with a bad key.",
                [({"worker": each.name}, int(bool(each.halted))) for each in workers],
            ),
            _family(
                "output_tokens_total",
                "Tokens received since a worker started.",
                [({"worker": each.name}, each.output_tokens) for each in workers],
            ),
            _family(
                "retries_total",
                "Retries since a worker started.",
                [
                    ({"worker": each.name, "cause": cause}, count)
                    for each in workers
                    for cause, count in each.retries.items()
                ],
            ),
        ]
        return Response("".join(families), headers=PRIVATE, media_type="text/plain; version=0.0.4")

    async def _counts(self) -> dict[str, int]:
        counts = await self.service.store.counts()
        return {status.value: counts.get(status, 0) for status in Status}


def _family(name: str, help: str, samples: Iterable[tuple[Mapping[str, str], int]]) -> str:
    name, kind = f"streamkit_{name}", "counter" if name.endswith("_total") else "gauge"
    lines = [f"# HELP {name} {help}\n# TYPE {name} {kind}\n"]
    for labels, value in samples:
        pairs = ",".join(f'{key}="{text.translate(_LABEL_ESCAPES)}"' for key, text in labels.items())
        lines.append(f"{name}{{{pairs}}} {value}\n" if pairs else f"{name} {value}\n")
    return "".join(lines)
