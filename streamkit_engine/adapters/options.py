"""The options that every decoder takes."""

from collections.abc import Mapping

import msgspec

from ..errors import ConfigError
from .framing import MAX_EVENT_BYTES

MAX_REPLY_BYTES = 256 * 2**20


class Options(msgspec.Struct, frozen=True, kw_only=True):
    """`Decoder` says what each means."""

    finish_reasons: Mapping[str, str] | None = None
    max_tokens: int | None = None
    one_choice: bool = False
    think_tags: bool = True
    max_event_bytes: int = MAX_EVENT_BYTES
    max_reply_bytes: int = MAX_REPLY_BYTES

    def __post_init__(self) -> None:
        if self.max_event_bytes < 1 or self.max_reply_bytes < 1:
            raise ConfigError("max_event_bytes and max_reply_bytes must be at least 1")
        if self.max_tokens is not None and not (isinstance(self.max_tokens, int) and self.max_tokens > 0):
            raise ConfigError(f"max_tokens must be a whole number above 0, or None; got {self.max_tokens!r}")
