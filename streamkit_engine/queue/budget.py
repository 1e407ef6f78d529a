"""Token budgets, checked as chunks come: by estimate while a reply streams, then by its reported usage."""

from dataclasses import dataclass

from ..chunks import Chunk, Reasoning, Text, ToolCallDelta, Usage
from ..errors import BudgetExceeded, ConfigError
from ..state import estimate_tokens
from .stream import Stream


@dataclass(frozen=True, slots=True, kw_only=True)
class Budget:
    """Input and output tokens, over all attempts. A stream that would pass either fails."""

    stream: int | None = None
    job: int | None = None
    """For all the streams of a queue. Once it is spent, those that wait fail untried."""

    def __post_init__(self) -> None:
        if any(tokens is not None and tokens < 1 for tokens in (self.stream, self.job)):
            raise ConfigError("a token budget must be at least 1")


@dataclass(slots=True)
class _Account:
    settled: int = 0
    deltas: int = 0
    characters: int = 0

    @property
    def spent(self) -> int:
        return self.settled + estimate_tokens(self.deltas, self.characters)


class Spending:
    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._accounts: dict[Stream, _Account] = {}
        self._spent = 0

    def add(self, stream: Stream, chunks: list[Chunk]) -> BudgetExceeded | None:
        """Count the chunks. Returns the error that should end the stream, if any."""
        if stream.timings.started is None:  # a result from the journal costs nothing
            return None
        account = self._accounts.get(stream) or self._accounts.setdefault(stream, _Account())
        before = account.spent
        for chunk in chunks:
            if isinstance(chunk, Text | Reasoning | ToolCallDelta):
                account.deltas += 1
                account.characters += len(chunk.delta)
            elif type(chunk) is Usage:
                account.settled += chunk.total_tokens
                if chunk.output_tokens or chunk.unreported_tokens:
                    account.deltas = account.characters = 0
        self._spent += account.spent - before
        if stream.status.finished:
            del self._accounts[stream]
        if (limit := self._budget.stream) and account.spent > limit:
            return BudgetExceeded(f"the stream has spent its budget of {limit:,} tokens", code="stream")
        return self.job_error()

    def job_error(self) -> BudgetExceeded | None:
        if not self._budget.job or self._spent < self._budget.job:
            return None
        message = f"the job has spent its budget of {self._budget.job:,} tokens"
        return BudgetExceeded(message, code="job", fatal=True)
