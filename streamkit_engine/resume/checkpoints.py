"""A stream's checkpoint: the place in its text from which the provider can go on with the same reply.

It is kept in the memo, so a journal stores it together with the chunks that came before it. It always
describes the start of the text that stands: a join that lets any other reply in drops it.
"""

import msgspec

from ..adapters import Checkpoint, GeminiDecoder
from .memo import Key
from .source import Sink


class _Kept(msgspec.Struct, frozen=True):
    model: str | None
    checkpoint: Checkpoint


_KEPT = Key("checkpoint", _Kept)


def keep_checkpoint(sink: Sink, model: str | None, checkpoint: Checkpoint | None) -> None:
    """Call it when a decoder's `checkpoint` has changed, once the chunks of that batch have been pushed."""
    if checkpoint:
        sink.remember(_KEPT, _Kept(model, checkpoint))
    else:
        drop_checkpoint(sink)


def drop_checkpoint(sink: Sink) -> None:
    if sink.memo.get(_KEPT.name) is not None:
        sink.remember(_KEPT, None)


def stored_checkpoint(sink: Sink) -> Checkpoint | None:
    kept = _KEPT.get(sink.memo)
    return kept.checkpoint if kept else None


def go_on_from_checkpoint(sink: Sink, model: str | None, text: str, decoder: GeminiDecoder) -> str | None:
    """If `model` left a checkpoint in `text`, the text so far, ready a new `decoder` for the rest.

    Returns the token to send, under `JoinKind.CHECKPOINT`, or None if there is no such checkpoint.
    """
    kept, reasoning = _KEPT.get(sink.memo), sink.state.reasoning
    if kept is None or kept.model != model:
        return None
    if kept.checkpoint.text > len(text) or kept.checkpoint.reasoning > len(reasoning):
        return None
    decoder.go_on(kept.checkpoint, text, reasoning)
    return kept.checkpoint.token
