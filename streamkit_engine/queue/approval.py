"""How the answer to an `Approval` is told to its stream."""

from typing import Any


def approval_key(id: str) -> str:
    """The key for `Stream.tell` that answers the approval `id`."""
    return f"approval:{id}"


def decision(approved: bool, reason: str | None = None) -> dict[str, Any]:
    """The value to tell. The model sees the `reason` for a denial."""
    return {"approved": approved, "reason": reason}
