"""What probes have shown of one endpoint. probe.py makes them."""

import anyio

from ..state import StreamState


class Findings:
    def __init__(self) -> None:
        self.replies: dict[bytes, StreamState] = {}
        """By the probe's body. A probe that was refused has an empty reply."""
        self.lock = anyio.Lock()
        self.next_probe_at = float("-inf")
        """After one that could not reach the endpoint."""

    @property
    def is_unreachable(self) -> bool:
        """A probe has just failed to reach the endpoint, so no other is sent for now."""
        return anyio.current_time() < self.next_probe_at
