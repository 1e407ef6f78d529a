"""The routes that look at all streams: listing, health, metrics and the dashboard."""

from collections.abc import Iterable, Mapping

import anyio
import msgspec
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
    after: str | None = None
    limit: int = 100

    def __post_init__(self) -> None:
        if not 1 <= self.limit <= _LONGEST_PAGE:
            raise ValueError(f"limit must be from 1 to {_LONGEST_PAGE}")


class MonitorRoutes(Routes):
    async def health(self, request: Request) -> Response:
        with anyio.move_on_after(_HEALTH_WAIT):  # a store would wait out an outage
            await self.service.store.list(limit=1)
            return json_response({"status": "ok"})
        raise HTTPException(503, f"the store did not answer within {_HEALTH_WAIT:g} s")

    async def dashboard(self, request: Request) -> Response:
        await self.guard.require(request, "monitor")
        return dashboard_page()

    async def listing(self, request: Request) -> Response:
        await self.guard.require(request, "monitor")
        try:
            page = msgspec.convert(dict(request.query_params), _Page, strict=False)
        except msgspec.ValidationError as error:
            raise HTTPException(400, f"bad query: {error}") from None
        # Read on until the page is full: a shorter one would need a hidden stream's id as its cursor.
        shown: list[Summary] = []
        after = stored_id(page.after) if page.after else None
        while len(shown) <= page.limit:
            found = await self.service.store.list(status=page.status, after=after, limit=page.limit + 1)
            if after and not found:
                await self.record(after)  # one that has expired must not pass for the end of the list
            shown += [each for each in found if await self.guard.allows(request, "read", each.id)]
            if len(found) <= page.limit:
                break
            after = found[-1].id
        more = len(shown) > page.limit
        del shown[page.limit :]
        return json_response({"streams": shown, "next": shown[-1].id if more else None})

    async def overview(self, request: Request) -> Response:
        await self.guard.require(request, "monitor")
        return json_response({"counts": await self._counts(), "workers": await self.service.workers()})

    async def metrics(self, request: Request) -> Response:
        await self.guard.require(request, "monitor")
        counts, workers = await self._counts(), await self.service.workers()
        families = [
            _family("streams", "Stored streams.", [({"status": key}, n) for key, n in counts.items()]),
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
                "1 if a worker has stopped taking streams, as for a bad key.",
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
