"""The short way for a token.

Nearly every read holds only more deltas of the text in hand. One call to msgspec proves that, and such a read
goes straight to the caller: no event is cut out of it, and no chunk is made.
"""

from ..adapters.formats.dialect import Event, Piece, Skimmer


class Run:
    """Deltas of one place, framed as the one before them was."""

    __slots__ = ("between", "deltas", "ending", "event", "piece", "size", "skim", "texts")

    def __init__(self, raw: bytes, event: Event, piece: Piece, skim: Skimmer) -> None:
        self.ending = b"\r\n\r\n" if raw.endswith(b"\r\n") else b"\n\n"
        self.between = self.ending + raw[: raw.find(b"{")]
        self.event, self.piece, self.skim = event, piece, skim
        self.texts: list[str] = []
        self.deltas = self.size = 0

    def take(self, data: bytes) -> bool:
        """Whether `data` is whole events of this run. Blank text, being no progress, is the decoder's."""
        if not data.endswith(self.ending):
            return False
        try:
            deltas = self.skim((self.ending + data).replace(self.between, b"\n"))
        except (ValueError, RecursionError):
            return False
        text = "".join(deltas)
        if not text or deltas[-1].isspace():
            return False
        self.texts.append(text)
        self.deltas += len(deltas)
        self.size += len(data)
        return True
