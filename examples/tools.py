"""A few tools. From the project's folder: streamkit chat --model PRESET:NAME --tools examples.tools:TOOLS"""

from datetime import datetime
from pathlib import Path

from streamkit_engine import tool


@tool(idempotent=True)
def add(a: float, b: float) -> float:
    """Add two numbers."""
    return a + b


@tool(idempotent=True)
def now() -> datetime:
    """The local date and time."""
    return datetime.now().astimezone()


@tool(approval=True)
def save_note(text: str) -> str:
    """Add a line to the user's notes.

    Args:
        text: What to write down.
    """
    with Path("notes.txt").open("a", encoding="utf-8") as notes:
        print(text, file=notes)
    return "saved"


TOOLS = [add, now, save_note]
UNATTENDED = [add, now]
"""For `streamkit run`, where nobody could approve a note."""
