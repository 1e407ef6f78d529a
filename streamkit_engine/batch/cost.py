"""What a row cost over all its attempts, and holding a run to `--max-cost`."""

import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from ..chunks import NO_USAGE, Usage
from ..errors import BudgetExceeded
from ..resume.ledger import AttemptRecord
from ..runtime.tasks import Signal
from ..state import Status, estimate_tokens
from .items import Item, Model, Outcome
from .prices import Prices, Rates

_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_GUESSED_ANSWER = 1000  # tokens, until a row has shown better


class Cost(NamedTuple):
    """In dollars."""

    total: float
    wasted: float = 0
    """The part that went on attempts that were cut: their prompts, and the output that was thrown away."""
    saved: float = 0
    """What the output that was kept by continuing would have cost again."""


def dollars(amount: float) -> str:
    if 0 < amount < 0.0001:
        return "under $0.0001"
    return f"${amount:,.4f}" if 0 < amount < 1 else f"${amount:,.2f}"


def token_limits(params: dict[str, object]) -> dict[str, int]:
    return {name: limit for name in _LIMITS if type(limit := params.get(name)) is int}


def requests_of(item: Item, outcome: Outcome) -> list[AttemptRecord]:
    """The row's history, with estimates for what nobody reported: an unreported token is not a free one."""
    records, state = outcome.history, outcome.state
    usage, missing = state.usage, outcome.attempts - len(records)
    if outcome.status is Status.DONE and not records:  # from a release that kept no history
        model = state.done.model if state.done else None
        records, missing = [AttemptRecord(1, time.time(), model, outcome="done", usage=usage)], 0
    if outcome.status is Status.DONE and not (usage.input_tokens or usage.output_tokens):
        calls = estimate_tokens(0, sum(len(str(call.args)) for call in state.tool_calls))
        written = max(state.generated_tokens + calls - usage.saved_tokens, 0)
        guess = Usage(unreported_input_tokens=item.input_tokens, unreported_tokens=written)
        records[-1] = replace(records[-1], usage=guess)
    if missing > 0:  # a crash or an interrupt cut them short
        counted = sum(_output(each.usage) for each in records if each.outcome != "done")
        kept = usage.saved_tokens if outcome.status is Status.DONE else state.text_tokens
        written = max(kept + usage.wasted_tokens - counted, 0)
        guess = Usage(unreported_input_tokens=missing * item.input_tokens, unreported_tokens=written)
        like = records[0] if records else AttemptRecord(0, time.time())
        records.insert(0, replace(like, number=0, outcome="stopped", usage=guess))
    return records


def _output(usage: Usage) -> int:
    return usage.output_tokens + usage.unreported_tokens


class Pricing:
    def __init__(self, prices: Prices, models: Sequence[Model]) -> None:
        self.prices, self._models = prices, models

    def rates(self, item: Item, record: AttemptRecord | None = None) -> Rates | None:
        """For a request that was made, or else for one that would be made now."""
        model, addresses = self._models[item.model]
        if record and record.model and record.endpoint:
            read = record.usage.input_tokens + record.usage.unreported_input_tokens
            return self.prices.rates(record.model, record.endpoint, record.started, read, item.row.params)
        model = (record and record.model) or model
        address = addresses[0] if addresses else None
        return self.prices.rates(model, address, time.time(), item.input_tokens, item.row.params)

    def cost(self, item: Item, records: Sequence[AttemptRecord], usage: Usage = NO_USAGE) -> Cost | None:
        """None if a price is unknown. `usage` is the stream's total."""
        total = wasted = 0.0
        rates = None if records else self.rates(item)
        for record in records:
            rates = self.rates(item, record)
            if rates:
                cost = rates.of(record.usage)
                total += cost
                if record.outcome != "done":
                    wasted += cost - _output(record.usage) * rates.output
            elif record.usage.total_tokens:
                return None
        if rates is None:
            return None
        return Cost(total, wasted + usage.wasted_tokens * rates.output, usage.saved_tokens * rates.output)


class Purse:
    """Holds one run to a sum. A row starts only if what it is likely to cost is still there.

    - `spent` is what the rows that have ended cost in this run.
    - Each row that was admitted and has not ended has its likely cost set aside.
    - Likely is not certain, so the runner also stops the rows that run once they have `overrun`.
    """

    def __init__(self, limit: float, pricing: Pricing) -> None:
        self._limit, self._pricing = limit, pricing
        self._since = time.time()
        self._spent = self._set_aside = 0.0
        self._admitted: dict[int, tuple[float, float]] = {}  # by item: its prompt's cost, and all set aside
        self._seen: dict[int, tuple[int, float]] = {}  # by model: rows done, and their cost beyond prompts
        self._changed = Signal()

    def error(self) -> BudgetExceeded:
        message = f"this run has spent {dollars(self._spent)}, and --max-cost is {dollars(self._limit)}"
        return BudgetExceeded(message, code="job", fatal=True)

    async def admit(self, item: Item) -> bool:
        """Wait until there is enough for the row. Returns False if there never will be."""
        rates = self._pricing.rates(item)
        assert rates
        prompt = item.input_tokens * rates.input
        while True:
            done, beyond = self._seen.get(item.model, (0, 0.0))
            longest = min(token_limits(item.row.params).values(), default=_GUESSED_ANSWER)
            likely = prompt + (max(beyond / done, -prompt) if done else longest * rates.output)
            left = self._limit - self._spent - self._set_aside
            # A guess that is too high must not keep the first row from showing better.
            if likely <= left or (not done and not self._admitted and prompt < left):
                self._admitted[item.number] = prompt, likely
                self._set_aside += likely
                return True
            if not self._admitted:
                return False
            await self._changed.wait()

    def settle(self, item: Item, outcome: Outcome) -> str | None:
        """Returns the name of a model that answered and has no price, such as a fallback."""
        prompt, likely = self._admitted.pop(item.number, (0, 0))
        self._set_aside -= likely
        self._changed.notify()
        records = [each for each in requests_of(item, outcome) if each.started >= self._since]
        cost = self._pricing.cost(item, records)
        if cost is None:
            return next((each.model for each in records if not self._pricing.rates(item, each)), None)
        self._spent += cost.total
        if outcome.status is Status.DONE:
            done, beyond = self._seen.get(item.model, (0, 0.0))
            self._seen[item.model] = done + 1, beyond + cost.total - prompt
        return None

    def overrun(self, running: Iterable[tuple[Item, Usage, int]]) -> bool:
        """Each row that runs comes with its usage so far and the tokens that it has generated."""
        total = self._spent
        for item, usage, generated in running:
            if rates := self._pricing.rates(item):
                unbilled = max(generated - _output(usage), 0) * rates.output
                total += rates.of(usage) + unbilled + self._admitted.get(item.number, (0, 0))[0]
        return total > self._limit
