"""What all routes share."""

from dataclasses import dataclass

from starlette.exceptions import HTTPException

from ..journal.store import Record
from ..workers.service import Service
from .access import Guard


@dataclass(frozen=True)
class Routes:
    service: Service
    guard: Guard
    max_body_bytes: int
    keep_alive: float
    max_pending: int

    async def record(self, id: str) -> Record:
        if (record := await self.service.store.get(id)) is None:
            raise HTTPException(404, f"there is no stream {id!r}")
        return record
