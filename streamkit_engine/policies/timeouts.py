"""How long a stream may wait."""

from dataclasses import dataclass, fields

from ..errors import ConfigError


class _Default(float):
    """Tells the default idle limit from the same number given by the user."""


_DEFAULT_IDLE = _Default(120)


@dataclass(frozen=True, slots=True, kw_only=True)
class Timeouts:
    """Limits in seconds; None turns one off. Keep-alives are not progress."""

    connect: float | None = 10
    """To connect and shake hands. A source of your own sets this in its own HTTP client."""
    first_chunk: float | None = 600
    """From the start of an attempt to its first chunk."""
    idle: float | None = _DEFAULT_IDLE
    """Between chunks. The default, unlike a given value, doubles for a stream each time it fires."""
    total: float | None = None
    """For all attempts and the waits between them. It is not retried."""

    def __post_init__(self) -> None:
        for field in fields(self):
            seconds = getattr(self, field.name)
            if seconds is not None and not seconds > 0:
                raise ConfigError(f"the {field.name} timeout must be above 0 seconds, or None; got {seconds}")

    def idle_after(self, stalls: int) -> float | None:
        """The idle limit for a stream that has run into it `stalls` times."""
        return self.idle * 2.0**stalls if isinstance(self.idle, _Default) else self.idle


NO_TIMEOUTS = Timeouts(connect=None, first_chunk=None, idle=None)
