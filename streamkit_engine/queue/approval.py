"""How the answer to an `Approval` is told to its stream."""

from typing import Any

from ..resume.memo import Key


def approval_key(id: str) -> Key[object]:
    """Where the answer to the approval `id` is kept. Anyone may have told it, so it can be any JSON data."""
    return Key(f"approval:{id}", object)


def decision(approved: bool, reason: str | None = None) -> dict[str, Any]:
    """The value to tell. The model sees the `reason` for a denial."""
    return {"approved": approved, "reason": reason}
