"""A dry run: what a job would send, and about what that would cost."""

from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

import msgspec

from ..chunks import Usage
from ..errors import ConfigError
from ..state import prompt_tokens
from .cost import dollars, token_limits
from .inputs import Rows
from .items import Item, Outcome, Stage, prompt_of
from .manifest import Manifest
from .report import counted
from .runner import Runner

_REQUESTS_SHOWN = 3
_ROWS_MEASURED = 1000


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """What a dry run found. Tokens are estimated from lengths, and cover only the rows that are left."""

    requests: list[dict[str, Any]]
    """The first few that would be sent, each with `id`, `model`, `messages` and `params`."""
    total: int
    """The rows of the output."""
    left: int
    """How many of them are still to run."""
    unusable: int
    """How many cannot be sent, and would be marked as failed."""
    input_tokens: int
    output_tokens: int | None
    """Going by the rows that are done, else the most that the token limit allows. None with neither."""
    at_most: bool
    """Some of `output_tokens` is a token limit, and not a mean of finished rows."""
    cost: float | None
    """In dollars, and without the output if that is unknown. None if a price is unknown."""

    def __str__(self) -> str:
        unusable = f", and {self.unusable:,} cannot be sent" if self.unusable else ""
        lines = [f"{self.left:,} of {counted(self.total, 'row')} left to do{unusable}"]
        if not self.left:
            return lines[0]
        if self.output_tokens is None:
            lines.append(
                f"About {self.input_tokens:,} tokens in. Set a token limit to estimate the output too"
            )
            cost = "about {} for the input alone"
        else:
            bound = "at most" if self.at_most else "about"
            lines.append(f"About {self.input_tokens:,} tokens in, and {bound} {self.output_tokens:,} out")
            cost = "up to about {}" if self.at_most else "about {}"
        unknown = "unknown, since no price is known for the model"
        return "\n".join(
            [*lines, f"Cost: {unknown if self.cost is None else cost.format(dollars(self.cost))}"]
        )


async def _mean_answers(manifest: Manifest, runner: Runner) -> dict[int, float]:
    """Output tokens, by model."""
    rows: Counter[int] = Counter()
    tokens: Counter[int] = Counter()
    async for items in manifest.pages():
        done = [item for item in items if item.stage == Stage.DONE and rows[item.model] < _ROWS_MEASURED]
        entries = await runner.results.entries([item.key for item in done])
        for item in done:
            rows[item.model] += 1
            tokens[item.model] += Outcome.stored(entries[item.key]).state.generated_tokens
    return {model: tokens[model] / count for model, count in rows.items()}


def _rendered(item: Item, runner: Runner) -> dict[str, Any]:
    model = runner.models[item.model].name
    prompt, params = prompt_of(item.row, model), item.params
    if runner.output:
        params = {"response_format": runner.output.response_format} | params
    request = runner.request(item.model, prompt, item.params)
    if isinstance(request, dict):  # this has an agent's tools and system prompt too
        params = request["params"]
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    return {"id": item.row.id, "model": model, "messages": messages, "params": msgspec.to_builtins(params)}


async def _left_to_send(manifest: Manifest, runner: Runner, rows: Rows) -> AsyncIterator[Item]:
    """Finished rows are not checked: their answers stand even if their parameters are now refused."""
    accepted: dict[int, dict[str, Any]] = {}  # by model, the last parameters that passed
    async for items in manifest.pages():
        for item in items:
            if item.stage in (Stage.DONE, Stage.UNUSABLE):
                continue
            try:
                if accepted.get(item.model) != item.row.params:
                    runner.require_sendable(item.model, item.row.params)
                    accepted[item.model] = item.row.params
            except ConfigError as error:
                if not rows.keep_going:
                    raise ConfigError(f"{rows.where(item.row.line)}: {error}") from None
            else:
                yield item


async def estimate(manifest: Manifest, runner: Runner, rows: Rows) -> Estimate:
    means = await _mean_answers(manifest, runner)
    requests: list[dict[str, Any]] = []
    added: dict[int, int] = {}  # by model: the tokens of the schema and the tools that each request has
    left = read = 0
    written = cost_in = cost_out = 0.0
    is_unbounded, is_priced = False, True
    async for item in _left_to_send(manifest, runner, rows):
        left += 1
        if len(requests) < _REQUESTS_SHOWN and (item.sample == 1 or not requests):
            requests.append(_rendered(item, runner))
        if item.model not in added:
            added[item.model] = prompt_tokens(_rendered(item, runner)["params"]) - prompt_tokens(item.params)
        prompt = item.input_tokens + added[item.model]
        limit = min(token_limits(item.row.params).values(), default=None)
        answer = min((each for each in (means.get(item.model), limit) if each is not None), default=None)
        is_unbounded |= answer is None
        read, written = read + prompt, written + (answer or 0)
        if rates := runner.pricing.rates(item):
            cost_in += rates.of(Usage(prompt))
            cost_out += (answer or 0) * rates.output
        is_priced &= rates is not None
    return Estimate(
        requests=requests,
        total=manifest.count,
        left=left,
        unusable=manifest.count - manifest.finished_before - left,
        input_tokens=read,
        output_tokens=None if is_unbounded else round(written),
        at_most=not (is_unbounded or added.keys() <= means.keys()),
        cost=(cost_in if is_unbounded else cost_in + cost_out) if is_priced else None,
    )
