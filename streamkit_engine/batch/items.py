"""An item is one answer to get: a row, from one model, as one sample. An outcome is what became of it."""

from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import Any, NamedTuple, Self

import msgspec
from msgspec.structs import replace

from ..agents.answers import Output, check_for
from ..chunks import Error
from ..errors import BudgetExceeded
from ..journal import Entry
from ..resume.ledger import AttemptRecord, history
from ..state import Status, StreamState, prompt_tokens
from .inputs import Row
from .inputs.attachments import attached
from .inputs.builder import Prompt
from .result_row import calls_to_run

_MESSAGE_TOKENS = 4
_FILE_TOKENS = 1000  # a guess: it goes by an image's area, or a document's pages


class Model(NamedTuple):
    name: str | None
    """None where only the workers know."""
    addresses: Sequence[str] | None
    """Where its answers may come from, if that tells it from another model of its name."""


class Stage(IntEnum):
    """How far earlier runs got with an item."""

    NEW = 0
    """The journal has never heard of its key."""
    BEGUN = 1
    FAILED = 2
    DONE = 3
    UNUSABLE = 4
    """Its row cannot be sent."""


class Item(msgspec.Struct, array_like=True):
    number: int
    """Its place in the output, from 0."""
    row: Row
    model: int
    """Its model's place among the job's."""
    sample: int
    """From 1."""
    asked: str = ""
    """The fingerprint of its row's request."""
    key: str = ""
    """Its stream's id in the journal."""
    checked: bool = False
    """Its answer must fit a schema."""
    stage: int = Stage.NEW.value

    @property
    def params(self) -> dict[str, Any]:
        """With one seed, every sample would be the same answer."""
        params = self.row.params
        if self.sample > 1 and type(params.get("seed")) is int:
            return params | {"seed": params["seed"] + self.sample - 1}
        return params

    @property
    def input_tokens(self) -> int:
        """By estimate."""
        row = self.row
        framing = _MESSAGE_TOKENS * (1 if isinstance(row.prompt, str) else len(row.prompt))
        return prompt_tokens([row.prompt, row.params]) + framing + _FILE_TOKENS * len(row.files or ())


def prompt_of(row: Row, model: str | None, *, loaded: bool = False) -> Prompt:
    """With its files as their digests or, if `loaded`, as their content. That reads them, which blocks."""
    if not row.files:
        return row.prompt
    urls = [file.loaded() if loaded else file.named() for file in row.files]
    return attached(row.prompt, row.files, urls, responses_format=str(model).startswith("openai-responses:"))


class Outcome(NamedTuple):
    status: Status
    attempts: int
    state: StreamState
    memo: Mapping[str, Any] | None = None

    @classmethod
    def of(cls, status: Status, attempts: int, state: StreamState, memo: Mapping[str, Any] | None) -> Self:
        """A row that has not ended is pending, and so is one that the job's end stopped before it began."""
        if status is Status.DONE:
            return cls(status, attempts, state, memo)
        if status is Status.ERROR and not attempts and state.error:
            error = state.error.exception()
            if error.fatal or (isinstance(error, BudgetExceeded) and error.code == "job"):
                status = Status.PENDING
        elif status is Status.ABORTED and not attempts:
            status = Status.PENDING
        return cls(status if status.finished else Status.PENDING, attempts, state, memo)

    @classmethod
    def stored(cls, entry: Entry | None) -> Self:
        if entry is None:
            return cls(Status.PENDING, 0, StreamState())
        state = StreamState(entry.chunks)
        state.text_deltas = entry.text_deltas or state.text_deltas
        return cls.of(entry.status, entry.attempts, state, entry.memo)

    @classmethod
    def unusable(cls, problem: str) -> Self:
        return cls(Status.ERROR, 0, StreamState([Error(problem, "ConfigError")]))

    @property
    def history(self) -> list[AttemptRecord]:
        return history(self.memo, self.attempts) if self.memo else []  # type: ignore[arg-type]

    def checked(self, item: Item, output: Output | None) -> "Outcome":
        """An answer that was stored unchecked, or checked by another type, is done only if it fits."""
        state = self.state
        if not (item.checked and self.status is Status.DONE and state.done) or calls_to_run(state):
            return self
        check = check_for(item.row.params, output)
        assert check
        try:
            answer = check.read(state.text)
        except ValueError as error:
            state.done, state.error = None, Error(str(error), "InvalidOutput")
            return self._replace(status=Status.ERROR)
        done = replace(state.done, output=answer.value)
        state.apply([done] if answer.text == state.text else [replace(state.mark(), text=answer.text), done])
        return self
