"""Whether a reply is whole. The decoder says, but the relay leaves more to its caller than a `Client`."""

from collections.abc import Callable

from ..adapters import Decoder
from ..adapters.decoder import MAX_REPLY_BYTES
from ..adapters.endings import USUAL_ENDINGS
from ..adapters.formats.dialect import Dialect
from ..chunks import Chunk, Done, Error, Usage
from ..errors import ProviderError, StreamError, TooLarge, Unfinished, UnknownFinishReason
from ..resume.attempt import LiveAttempt
from ..runtime.json import loads
from .call import Caller


def new_decoder(dialect: Dialect, choices: int) -> Decoder:
    return dialect.format.decoder(one_choice=choices == 1, think_tags=False)


def failure_in(chunks: list[Chunk]) -> StreamError | None:
    """From a decoder's last chunks. A finish reason that a retry would not cure is no failure here."""
    if not isinstance(chunks[-1], Error):
        return None
    error = chunks[-1].exception()
    if isinstance(error, UnknownFinishReason | Unfinished):
        return None
    is_finish_reason = error.code and not error.status and USUAL_ENDINGS.meaning(error.code) == "fail"
    return None if is_finish_reason and not error.retryable else error


def ending(chunks: list[Chunk]) -> list[Chunk]:
    """What the retry loop is told of a reply that is whole."""
    return [*(chunk for chunk in chunks if type(chunk) is Usage), Done()]


def too_large() -> TooLarge:
    return TooLarge(f"the reply is over the limit of {MAX_REPLY_BYTES:,} bytes")


class Collector:
    """One attempt at a reply that is not streamed. It is used as a `Watch` is."""

    __slots__ = ("_attempt", "body", "decoder", "error", "is_whole", "own_words")

    def __init__(self, dialect: Dialect, attempt: LiveAttempt, choices: int) -> None:
        self._attempt = attempt
        self.decoder = new_decoder(dialect, choices)
        self.body = bytearray()
        self.is_whole = False
        self.error: StreamError | None = None
        self.own_words = None

    def shortcut(self, caller: Caller, otherwise: Callable[[bytes], None]) -> Callable[[bytes], None]:
        return otherwise

    def feed(self, data: bytes) -> None:
        self.body += data
        if len(self.body) > MAX_REPLY_BYTES:
            raise too_large()
        if data.strip():  # some providers send blank lines while the model works
            self._attempt.push([])

    def finish(self, *, cleanly: bool) -> None:
        if not cleanly:
            return
        body = bytes(self.body)
        chunks = self.decoder.feed(body) + self.decoder.finish()
        error = failure_in(chunks)
        # JSON shows by itself that it was not cut, so any that reports no failure is the caller's to read.
        if error and (isinstance(error, ProviderError) or not _is_json(body)):
            self.error = error
        else:
            self.is_whole = True
            self._attempt.push(ending(chunks))


def _is_json(body: bytes) -> bool:
    try:
        return isinstance(loads(body), dict | list)
    except (ValueError, RecursionError):
        return False
