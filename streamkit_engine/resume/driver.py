"""Drive a user's async iterable safely. Each rule here has a counter-example in the tests.

One task creates, iterates and closes it, inside the attempt's one cancel scope: a scope around each
`anext` would misnest as soon as the source holds a scope of its own across a `yield`.
"""

import inspect
from collections.abc import AsyncIterable, AsyncIterator, Callable
from time import monotonic
from typing import Any, get_args, get_type_hints

import anyio
from anyio.lowlevel import cancel_shielded_checkpoint

from ..adapters import Decoded
from ..adapters.closing import close_source
from ..adapters.values import Mender
from ..chunks import Chunk, Text
from ..errors import SourceError
from ..runtime.tasks import peel
from .attempt import LiveAttempt

# msgspec checks nothing on construction, and one `Text(None)` would break the flush of every stream.
_PLAIN_FIELDS = {
    kind: [(name, hint) for name, hint in get_type_hints(kind).items() if hint in (str, int)]
    for kind in get_args(Chunk)
}
_PULLS_AFTER_STOP = 1000


async def drive(factory: Callable[[], Any], attempt: LiveAttempt) -> None:
    """Push all that `factory()` yields into `attempt`."""
    try:
        iterable = factory()
        if inspect.isawaitable(iterable):
            iterable = await iterable
        if not isinstance(iterable, AsyncIterable):
            raise SourceError(
                f"a source factory must return an async iterable of chunks, not {type(iterable).__name__}"
            )
        await _iterate(iterable, attempt)
    except anyio.get_cancelled_exc_class():
        if anyio.current_effective_deadline() <= anyio.current_time():
            raise
        # On asyncio a cancelled future, or a timeout held across a yield, looks like our own cancellation.
        attempt.fail(SourceError("the source was cancelled from within, by a cancelled future or a timeout"))
    except Exception as error:
        attempt.fail(peel(error))


def _flaw(item: object) -> str | None:
    kind = type(item)
    if kind not in _PLAIN_FIELDS:
        return f"a source must yield chunks such as Text(...), not {kind.__name__}"
    for name, hint in _PLAIN_FIELDS[kind]:
        if not isinstance(value := getattr(item, name), hint):
            return f"{kind.__name__}.{name} must be of type {hint.__name__}, not {type(value).__name__}"
    return None


async def _iterate(iterable: AsyncIterable[Any], attempt: LiveAttempt) -> None:
    decoder = iterable.decoder if isinstance(iterable, Decoded) else None
    iterator: AsyncIterator[Any] = iterable.batches() if isinstance(iterable, Decoded) else aiter(iterable)
    slices, me = attempt.sink.slices, id(attempt)
    mender, unwanted = Mender(), 0
    try:
        async for item in iterator:
            delta = item.delta if type(item) is Text else None
            if type(delta) is str and (delta.isascii() or delta.isprintable()) and not mender.held:
                attempt.push([item])
            elif decoder is not None:
                attempt.push_decoded(decoder, item)
            elif flaw := _flaw(item):
                attempt.fail(SourceError(flaw))
            elif mender.held or hasattr(item, "delta"):  # half a surrogate pair could not be stored or sent
                attempt.push(mender.mend([item]))
            else:
                attempt.push([item])

            if attempt.ended:
                # Pull on, so that the cancellation unwinds nested generators from the inside. Leaving
                # the loop and calling aclose() would strand their cancel scopes on this task.
                unwanted += 1
                if unwanted > _PULLS_AFTER_STOP:
                    break
            if slices.holder != me:
                slices.begin(me, monotonic())
            elif monotonic() > slices.ends_at:
                # Shielded, or a scope that the source holds would fire here, in our frame.
                await cancel_shielded_checkpoint()
                slices.begin(me, monotonic())
                if attempt.sink.stopped or anyio.current_time() >= attempt.deadline:
                    attempt.drop()
                elif attempt.scope.cancel_called:
                    attempt.conclude()
    finally:
        if decoder and (attempt.scope.cancel_called or not decoder.complete):
            attempt.salvage(decoder)
        await close_source(iterator)
        if iterator is not iterable:
            await close_source(iterable)
