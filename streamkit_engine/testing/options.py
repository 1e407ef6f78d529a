"""Everything about a simulator that can be chosen, and the named profiles."""

import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from .conversation import Reply, Request
from .faults import QUIRKS, RETRYABLE, FaultKind, FaultLike, as_fault

MAX_TOKENS = 1_000_000

CHOICES: dict[str, tuple[str | None, ...]] = {
    "prefill": ("continue", "echo", "ignore", "refuse"),
    "reasoning_prefill": ("refuse", "continue", "echo", "ignore", "close"),
    "limit_window": ("bucket", "fixed"),
    "limit_headers": (None, "openai", "anthropic"),
}
_RANGES = {
    "tokens": (0, MAX_TOKENS),
    "reasoning_tokens": (0, MAX_TOKENS),
    "tool_steps": (0, 1_000_000),
    "first_token_delay": (0, 1_000_000),
    "slow_start_delay": (0, 1_000_000),
    "slow_start_rate": (0, 1),
    "fault_rate": (0, 1),
    "invalid_output_rate": (0, 1),
    "port": (0, 65535),
    "max_concurrent_streams": (1, 1_000_000),
}

PROFILES: dict[str, dict[str, Any]] = {
    "fast": {},
    "flaky": {
        "tokens": 80,
        "tokens_per_second": 60,
        "first_token_delay": 0.1,
        "fault_rate": 0.3,
        "max_faults_in_a_row": 3,
    },
    "slow": {"tokens": 200, "tokens_per_second": 10, "first_token_delay": 1.0},
}


@dataclass(frozen=True, kw_only=True)
class Options:
    # What the model says
    seed: int = 0
    tokens: int = 50
    reasoning_tokens: int = 0
    tool_steps: int = 0
    invalid_output_rate: float = 0.0
    reply: Callable[[Request], Reply | str | None] | None = None

    # How fast
    tokens_per_second: float | None = None
    first_token_delay: float = 0.0
    slow_start_rate: float = 0.0
    slow_start_delay: float = 2.0
    max_running: int | None = None
    prefix_cache: bool = False

    # Continuing
    prefill: Literal["continue", "echo", "ignore", "refuse"] = "continue"
    reasoning_prefill: Literal["refuse", "continue", "echo", "ignore", "close"] = "refuse"
    ignore_last_event_id: bool = False
    background_expired: bool = False

    # Faults
    faults: Sequence[FaultLike | None] | Callable[[Request], FaultLike | None] = ()
    fault_rate: float = 0.0
    fault_kinds: Sequence[FaultLike] = RETRYABLE
    max_faults_in_a_row: int | None = None
    quirks: Collection[str] = ()

    # Who is served, and how often
    api_key: str | None = None
    models: Collection[str] | None = None
    request_limit: float | None = None
    token_limit: float | None = None
    limit_window: Literal["bucket", "fixed"] = "bucket"
    limit_retry_after: bool = False
    limit_headers: Literal["openai", "anthropic"] | None = None

    # The server
    port: int = 0
    cert_file: str | os.PathLike[str] | None = None
    key_file: str | os.PathLike[str] | None = None
    http2: bool = False
    max_concurrent_streams: int = 100
    record: bool = True

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise ValueError(f"{name} must be one of {choices}, not {value!r}")
        for name, (low, high) in _RANGES.items():
            if not low <= (value := getattr(self, name)) <= high:
                raise ValueError(f"{name} must be from {low} to {high:,}, not {value!r}")
        for name in (
            "tokens_per_second",
            "request_limit",
            "token_limit",
            "max_faults_in_a_row",
            "max_running",
        ):
            if (value := getattr(self, name)) is not None and not value > 0:
                raise ValueError(f"{name} must be above zero, not {value!r}")
        if self.key_file and not self.cert_file:
            raise ValueError("key_file needs cert_file")
        for name in ("faults", "fault_kinds", "quirks", "models"):
            if isinstance(value := getattr(self, name), str):
                raise ValueError(f"{name} must be a list, such as [{value!r}]")
        self._check_faults()

    def _check_faults(self) -> None:
        for fault in (*(() if callable(self.faults) else self.faults), *self.fault_kinds):
            if fault is not None:
                as_fault(fault)
        if self.fault_rate and not self.fault_kinds:
            raise ValueError("fault_rate needs at least one of fault_kinds")
        for quirk in self.quirks:
            if FaultKind(quirk) not in QUIRKS:
                raise ValueError(f"{quirk} spoils the reply, so it belongs in faults, not in quirks")
