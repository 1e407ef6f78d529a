"""OpenAI Responses in background mode: the reply goes on without us, and we re-attach to it."""

from contextlib import suppress
from functools import partial
from urllib.parse import quote

import anyio
import msgspec

from ..adapters import Decoder, OpenAIResponsesDecoder
from ..adapters.decoder import MAX_REPLY_BYTES
from ..errors import ProtocolError, ProviderError, StreamError, TooLarge, Truncated
from ..resume.attempt import Attempt, LiveAttempt
from ..resume.joins import JoinKind
from ..resume.memo import Key
from ..resume.route import Plan
from . import exchange
from .curl.transfer import Request
from .routes import ContinuingRoute

_POLL_EVERY = 1.0
_CANCEL_WITHIN = 5.0


class _Progress(msgspec.Struct):
    status: str | None = None


class BackgroundRoute(ContinuingRoute):
    _decoder: Decoder | None = None
    _expired = False
    _events_at_reattach: int | None = None
    may_race = False

    @property
    def _memo_key(self) -> Key[str]:
        return Key(f"response:{self.model}", str)

    @property
    def _path(self) -> str | None:
        response_id = self._memo_key.get(self._sink.memo)
        return f"/{quote(response_id, safe='')}" if response_id else None

    @property
    def is_attached(self) -> bool:
        return self._path is not None

    async def plan(self, attempt: Attempt) -> Plan:
        if self._endpoint.resume == "restart" or self._refused:
            await self.abandon()
        if self._path is None:
            self._expired, self._refused, self._events_at_reattach = False, False, None
            # A new response never continues the text: polled or replayed, it is taken for the whole answer.
            return await super().plan(Attempt(attempt.number, "", attempt.error))
        if self._expired:
            poll = partial(self._poll, self._endpoint.request(None, under=self._path))
            return Plan(JoinKind.REPLAY, poll, self._endpoint.address)
        if self._decoder and self._decoder.cursor is not None:
            join, decoder = JoinKind.REATTACH, self._decoder
            query = f"?stream=true&starting_after={quote(self._decoder.cursor)}"
            decoder.reattach()
        else:  # after a crash the decoder is gone, so read the reply from its start
            join, decoder, query = JoinKind.REPLAY, self._new_decoder(JoinKind.REPLAY), "?stream=true"
        self._events_at_reattach = decoder.events
        request = self._endpoint.request(None, under=self._path + query)
        return Plan(join, partial(self._stream, request, decoder), self._endpoint.address)

    async def _stream(self, request: Request, decoder: Decoder, attempt: LiveAttempt) -> None:
        assert isinstance(decoder, OpenAIResponsesDecoder)
        self._decoder = decoder
        is_noted = self.is_attached

        def note_id() -> None:
            nonlocal is_noted
            if not is_noted and decoder.response_id and not decoder.ended:
                is_noted = True
                self._sink.remember(self._memo_key, decoder.response_id)

        try:
            await exchange.stream(
                self._transport,
                request,
                decoder,
                attempt,
                self._endpoint.credentials,
                resumes=lambda: self._path is not None,
                on_batch=note_id,
            )
        finally:
            if decoder.ended and isinstance(attempt.error, ProtocolError | TooLarge):
                self._refused = True  # we cannot read it, but it runs on until it is cancelled
            elif decoder.ended:  # the response itself has ended: there is nothing to go back to
                self._forget()

    async def _poll(self, request: Request, attempt: LiveAttempt) -> None:
        limit = self._endpoint.size_limits.get("max_reply_bytes", MAX_REPLY_BYTES)
        try:
            while True:
                body = await exchange.fetch(self._transport, request, limit, self._endpoint.credentials)
                if _status(body) not in ("queued", "in_progress"):
                    break
                attempt.push([])
                await anyio.sleep(_POLL_EVERY)
        except StreamError as error:
            return attempt.fail(error)
        decoder = self._new_decoder(JoinKind.REPLAY)
        attempt.push(decoder.feed(body) + decoder.finish())
        if isinstance(attempt.error, ProtocolError | Truncated | TooLarge):
            self._refused = True  # it may still be running
            return None
        return self._forget()

    def recovers(self, plan: Plan, error: BaseException) -> bool:
        if not self._path:
            return super().recovers(plan, error)
        status = error.status if isinstance(error, ProviderError) else None
        if status not in (400, 404) and not self._is_dead_cursor(error):
            return super().recovers(plan, error)
        if self._expired or status == 404:
            self._forget()
        self._expired = True  # a stream can be re-attached for about five minutes only
        return True

    def _is_dead_cursor(self, error: BaseException) -> bool:
        """A re-attach was accepted, and then ended with nothing in it."""
        is_empty = self._decoder is not None and self._decoder.events == self._events_at_reattach
        return isinstance(error, Truncated) and is_empty and not self._expired

    async def abandon(self) -> None:
        if self._path:
            request = self._endpoint.request({}, under=f"{self._path}/cancel")
            self._forget()
            with anyio.move_on_after(_CANCEL_WITHIN, shield=True), suppress(StreamError):
                await exchange.fetch(self._transport, request, MAX_REPLY_BYTES, self._endpoint.credentials)

    def _forget(self) -> None:
        self._sink.remember(self._memo_key, None)


def _status(body: bytes) -> str | None:
    try:
        return msgspec.json.decode(body, type=_Progress).status
    except ValueError:
        return None  # the decoder will say what is wrong with it
