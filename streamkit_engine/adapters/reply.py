"""A source joined to a decoder."""

from collections.abc import AsyncGenerator
from contextlib import AsyncExitStack, aclosing
from typing import Any

from ..chunks import Chunk, Done, Error
from ..errors import SourceError
from .closing import ClosesLikeGenerator, close_source
from .decoder import Decoder
from .failures import connection_failure
from .reading import BYTES, as_bytes, open_pieces


class Decoded(ClosesLikeGenerator):
    """The chunks of one reply. Return it from a source's factory, or iterate over it yourself, once."""

    __slots__ = ("_reader", "_source", "_taken", "decoder")

    def __init__(self, source: Any, decoder: Decoder) -> None:
        self.decoder = decoder
        self._source = source
        self._taken = False
        self._reader: AsyncGenerator[list[Chunk], None] | None = None

    def batches(self) -> AsyncGenerator[list[Chunk], None]:
        """A list for each piece read. It reads on after `Done`, so that the connection can be reused."""
        if self._reader is not None or self._taken:
            raise SourceError("a reply can be read only once: make a new request for each attempt")
        self._reader = self._read()
        return self._reader

    async def _read(self) -> AsyncGenerator[list[Chunk], None]:
        self._taken = True
        decoder = self.decoder
        done = False
        async with AsyncExitStack() as stack:
            pieces = await open_pieces(self._source, stack)
            try:
                async for piece in pieces:
                    if type(piece) is bytes:
                        batch = decoder.feed(piece)
                    elif isinstance(piece, (str, *BYTES)):
                        batch = decoder.feed(as_bytes(piece))
                    else:
                        batch = decoder.feed_event(piece)
                    end = type(batch[-1]) if batch else None
                    done = done or end is Done
                    yield batch
                    if end is Error:
                        return
            except Exception as error:
                if not (done or (decoder.complete and connection_failure(error))):
                    raise
        if last := decoder.finish():
            yield last

    async def __aiter__(self) -> AsyncGenerator[Chunk, None]:
        async with aclosing(self.batches()) as batches:
            async for batch in batches:
                for chunk in batch:
                    if type(chunk) is Error:
                        raise chunk.exception()
                    if type(chunk) is Done:
                        await batches.aclose()  # first, since many loops break at `Done`
                    yield chunk

    async def aclose(self) -> None:
        """Close the source. It is needed only if you stop reading before `Done`."""
        if self._reader is not None:
            await self._reader.aclose()
        if not self._taken:
            self._taken = True
            await close_source(self._source)
