"""What a token costs: as the user says, or from the data that comes with `genai-prices`."""

import re
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from functools import lru_cache
from importlib.util import find_spec
from typing import Any, NamedTuple

from ..chunks import Usage
from ..errors import ConfigError

_MILLION = 1e6
_PERIOD = 1800  # seconds; some prices change with the time of day, on the hour or the half hour
# The presets of vendors who charge, and their names in the data. Any other is known only by its address.
_VENDORS = {
    name: name for name in ("openai", "azure", "anthropic", "openrouter", "groq", "deepseek", "mistral")
}
_VENDORS |= {"openai-responses": "openai", "gemini": "google", "xai": "x-ai"}


class Rates(NamedTuple):
    """Dollars for one of each."""

    input: float
    output: float
    cached: float
    cache_write: float
    request: float = 0

    def of(self, usage: Usage) -> float:
        """The cost of one request."""
        read = usage.input_tokens + usage.unreported_input_tokens
        written = usage.output_tokens + usage.unreported_tokens
        return (
            max(read - usage.cached_tokens - usage.cache_write_tokens, 0) * self.input
            + usage.cached_tokens * self.cached
            + usage.cache_write_tokens * self.cache_write
            + written * self.output
            + (self.request if read or written else 0)
        )


Tiers = list[tuple[int, Rates]]
"""The rates for a request with more than so many input tokens, the highest number first."""


class Prices:
    """`given` is in dollars a million tokens, by model. Under None it is for each of `models`."""

    def __init__(self, given: Mapping[str | None, Sequence[float]], models: Sequence[str | None]) -> None:
        self._given: dict[str | None, Tiers] = {}
        for name, (input, output, *cached) in given.items():
            rates = Rates(*(each / _MILLION for each in (input, output, *(cached or [input]), input)))
            self._given[name] = [(-1, rates)]
        self._models = models
        self._has_data = find_spec("genai_prices") is not None
        self.identity = [sorted((name or "", list(price)) for name, price in given.items()), self._has_data]
        """Equal while the costs that it gives are."""
        self._tiers = lru_cache(1024)(self._find)

    def rates(
        self,
        model: str | None,
        endpoint: str | None,
        when: float,
        input_tokens: int,
        params: Mapping[str, Any],
    ) -> Rates | None:
        """None if the price is unknown."""
        tiers = self._tiers(model, endpoint, int(when // _PERIOD), str(params.get("service_tier") or ""))
        for start, rates in tiers:
            if input_tokens > start:
                return rates
        return None

    def _find(self, model: str | None, endpoint: str | None, period: int, service_tier: str) -> Tiers:
        if model in self._given:
            return self._given[model]
        if None in self._given and (model in self._models or None in self._models):
            return self._given[None]
        vendor, _, name = (model or "").partition(":")
        if not (self._has_data and (vendor in _VENDORS or str(endpoint).startswith("https:"))):
            return []
        return _listed(_VENDORS.get(vendor), name, endpoint, period * _PERIOD, service_tier)

    def unknown(self, model: str | None) -> ConfigError:
        install = "" if self._has_data else ", or pip install 'streamkit-engine[prices]'"
        return ConfigError(f"--max-cost needs the price of {model}, which is unknown. Give --price{install}")


def _listed(vendor: str | None, name: str, endpoint: str | None, when: float, service_tier: str) -> Tiers:
    """Its own `calc_price` takes a quarter as long as a whole request, so we apply its rates ourselves."""
    from genai_prices.data import providers
    from genai_prices.types import TieredPrices

    # The address goes first: `openai:` is also how any compatible vendor is reached.
    at_address = [each for each in providers if re.match(each.api_pattern, endpoint or "")]
    provider = next(iter(at_address or [each for each in providers if each.id == vendor]), None)
    info = provider and provider.find_model(name.lower().removeprefix("models/"), all_providers=providers)
    if not info:
        return []
    context: Any = {"service_tier": service_tier} if service_tier else None
    price = info.get_prices(datetime.fromtimestamp(when, UTC), context)
    input, output = price.input_mtok, price.output_mtok
    if input is None or output is None:
        return []
    cached = input if price.cache_read_mtok is None else price.cache_read_mtok
    parts = [input, output, cached, input if price.cache_write_mtok is None else price.cache_write_mtok]
    starts = {-1, *(tier.start for part in parts if isinstance(part, TieredPrices) for tier in part.tiers)}

    def above(start: int, part: Any) -> float:
        if isinstance(part, TieredPrices):
            return float(next((t.price for t in reversed(part.tiers) if t.start <= start), part.base))
        return float(part or 0)

    def rates(start: int) -> Rates:
        return Rates(*(above(start, part) / _MILLION for part in parts))._replace(
            request=above(start, price.requests_kcount) / 1000
        )

    return [(start, rates(start)) for start in sorted(starts, reverse=True)]
