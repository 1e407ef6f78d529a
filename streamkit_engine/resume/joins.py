"""The join between the text that stands and the attempt that follows it.

The rule: a consumer who applies our chunks in order holds exactly one coherent answer.

An attempt's logprobs are held back while its text is, and then replace the old ones from where they start. So
an attempt that fails before it has caught up leaves the old text and the old logprobs as they were.
"""

from enum import Enum, auto

from msgspec.structs import replace

from ..chunks import Chunk, Done, Logprobs, Reasoning, Rewind, Text, ToolCallDelta
from .checkpoints import drop_checkpoint, stored_checkpoint
from .source import Sink

_LONGEST_OVERLAP = 2000
_SHORTEST_OVERLAP = 4  # a shorter match is as likely chance as repetition


class JoinKind(Enum):
    """How an attempt's text relates to the text that stands."""

    RESTART = auto()
    """It is a whole answer."""
    REPLACE = auto()
    """It is a whole answer by another model, so nothing of the old may stand in for it."""
    ECHO = auto()
    """It repeats the prefill, then goes on."""
    REATTACH = auto()
    """It is the rest of the same reply."""
    REPLAY = auto()
    """It is the same reply, from its start."""
    APPEND = auto()
    """It follows the text exactly."""
    PREFILL = auto()
    """It follows the text less its trailing whitespace."""
    UNCHECKED_PREFILL = auto()
    """As `PREFILL`, but it may begin with an echo."""
    THINKING = auto()
    """It follows the reasoning less its trailing whitespace. No text stands but whitespace, which goes."""
    PROMPT = auto()
    """The model was told to carry on, and may repeat any tail of the text."""
    CHECKPOINT = auto()
    """It follows the stream's checkpoint. Its decoder was told what came before, so its `Native` is whole."""

    @property
    def continues(self) -> bool:
        """The text that stands is not generated again."""
        return self not in _AFRESH


_AFRESH = (JoinKind.RESTART, JoinKind.REPLACE)


class Join:
    """Passes an attempt's chunks to the sink, less what the consumer already has.

    Nothing is taken back until the attempt delivers, so partial text survives if it never does.
    """

    def __init__(self, sink: Sink, kind: JoinKind) -> None:
        self.characters = 0
        """How much the attempt has generated, swallowed or not."""
        self._sink = sink
        self._kind = kind
        self._begun = False
        self._old = "" if kind in (JoinKind.REPLACE, JoinKind.THINKING) else sink.state.text
        self._blank = ""  # the end of the reasoning, which the attempt was not told and may write again
        self._whole = kind in (JoinKind.RESTART, JoinKind.REPLACE, JoinKind.ECHO, JoinKind.REPLAY)
        # The new text is swallowed while it equals the old from here on.
        self._matched = (
            0 if self._whole else len(self._old if kind is JoinKind.APPEND else self._old.rstrip())
        )
        self._checkpoint = stored_checkpoint(sink) if kind is JoinKind.CHECKPOINT else None
        if self._checkpoint:
            self._matched = self._checkpoint.text
        self._base = Rewind("")
        # New text is held while it may be a repeat of the old text from one of these offsets.
        self._repeats: list[int] = []
        self._held: list[str] = []
        self._held_length = 0
        self._overlap = 0
        self._text_length = 0  # of the attempt's text
        self._logprobs: list[tuple[Logprobs, int]] = []  # each with that length at the time

    def push(self, chunks: list[Chunk]) -> None:
        if not self._begun:
            self._begin()
        passed: list[Chunk] = []
        for chunk in chunks:
            if type(chunk) is Text or type(chunk) is Reasoning or type(chunk) is ToolCallDelta:
                self.characters += len(chunk.delta)
            if type(chunk) is Text:
                self._text_length += len(chunk.delta)
                self._blank = ""
            if type(chunk) is Rewind:
                self._old, self._matched, self._repeats, self._logprobs = "", 0, [], []
                self._blank = ""
                passed.append(chunk.after(self._base))
            elif self._blank and type(chunk) is Reasoning:
                self._flush(passed)
                self._swallow_blank(chunk.delta)
            elif type(chunk) is Text and (self._repeats or self._matched < len(self._old)):
                self._flush(passed)
                (self._hold if self._repeats else self._swallow)(chunk.delta)
                self._pass_logprobs()
            elif type(chunk) is Logprobs and self._behind:
                self._logprobs.append((chunk, self._text_length))
            else:
                passed.append(chunk)
        self._flush(passed)

    @property
    def _behind(self) -> bool:
        """The attempt's text does not yet end where the consumer's does."""
        return bool(self._repeats) or self._matched < len(self._old)

    def _pass_logprobs(self) -> None:
        if self._logprobs and not self._behind:
            held, self._logprobs = self._logprobs, []
            self._sink.push(
                [replace(chunk, before_end=chunk.before_end + self._text_length - at) for chunk, at in held]
            )

    def close(self, done: Done) -> Done:
        """The attempt has ended well: settle what is still open."""
        self.push([])
        if self._repeats:
            self._release()
        if self._matched < len(self._old):
            self._rewind_to(self._old[: self._matched])
        self._pass_logprobs()
        if self._whole or self._checkpoint:
            return done
        # The provider's own record of the turn lacks its first part.
        return replace(done, native=None, stitched=done.stitched or self._kind is JoinKind.PROMPT)

    def _flush(self, passed: list[Chunk]) -> None:
        if passed:
            self._sink.push(passed[:])
            passed.clear()

    def _begin(self) -> None:
        self._begun = True
        state = self._sink.state
        standing = state.mark()
        kept = Rewind(self._old)
        if self._checkpoint:
            kept = Rewind(self._old, state.reasoning[: self._checkpoint.reasoning])
        elif self._kind is JoinKind.THINKING:
            kept = Rewind("", standing.reasoning)
            self._blank = kept.reasoning[len(kept.reasoning.rstrip()) :]
        else:
            drop_checkpoint(self._sink)  # it is of a reply that this one now takes the place of
            if not self._whole:
                # An attachment may belong to a tool call, and those never carry over.
                attachments = 0 if standing.tool_calls else standing.attachments
                kept = Rewind(self._old, state.finished_reasoning, (), attachments)
        if not self._whole:
            self._base = replace(kept, text=self._old[: self._matched])
        if kept != standing:
            self._sink.push([kept])
        if self._kind in (JoinKind.UNCHECKED_PREFILL, JoinKind.PROMPT):
            self._repeats = [0]
        if self._kind is JoinKind.PROMPT:
            end = self._matched
            tails = range(max(end - _LONGEST_OVERLAP, 1), end - _SHORTEST_OVERLAP + 1)
            self._repeats += [
                at for at in tails if not self._old[at - 1 : at + 1].isalnum() or not self._old[at].isascii()
            ]

    def _swallow(self, delta: str) -> None:
        expected = self._old[self._matched : self._matched + len(delta)]
        same = _shared_start(expected, delta)
        self._matched += same
        if same < len(expected):
            self._rewind_to(self._old[: self._matched])
        if same < len(delta):
            self._sink.push([Text(delta[same:])])

    def _swallow_blank(self, delta: str) -> None:
        same = _shared_start(self._blank, delta)
        self._blank = self._blank[same:]
        if same == len(delta):
            return
        if self._blank:
            standing = self._sink.state.mark()
            self._base = replace(self._base, reasoning=standing.reasoning.removesuffix(self._blank))
            self._sink.push([replace(standing, reasoning=self._base.reasoning)])
            self._blank = ""
        self._sink.push([Reasoning(delta[same:])])

    def _rewind_to(self, text: str) -> None:
        self._old = text
        self._sink.push([replace(self._sink.state.mark(), text=text)])

    def _hold(self, delta: str) -> None:
        undecided = []
        for start in self._repeats:
            at = start + self._held_length
            expected = self._old[at : min(at + len(delta), self._matched)]
            if not delta.startswith(expected):
                continue
            if at + len(delta) >= self._matched:
                self._overlap = self._matched - start
                break  # the rest would be shorter overlaps
            undecided.append(start)
        self._held.append(delta)
        self._held_length += len(delta)
        self._repeats = undecided
        if not undecided:
            self._release()

    def _release(self) -> None:
        text = "".join(self._held)[self._overlap :]
        self._repeats, self._held = [], []
        if self._kind is JoinKind.PROMPT and not self._overlap and not text[:1].isspace():
            self._matched = len(self._old)  # a fresh reply has no leading space, so ours must stay
        self._swallow(text)


def _shared_start(old: str, new: str) -> int:
    """In how many characters the two begin alike."""
    if new.startswith(old) or old.startswith(new):
        return min(len(old), len(new))
    return next(at for at, character in enumerate(old) if character != new[at])
