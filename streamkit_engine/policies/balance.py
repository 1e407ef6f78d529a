"""Which member of a pool gets a request.

The least loaded does. A member's load is its requests in flight, weighted by how slowly it has been writing,
so a slow one gets less. But a server answers much more cheaply from its cache, so a request stays with a
member that has seen its prefix, unless that one is clearly busier than the best.
"""

from collections.abc import Hashable, Sequence

from .member import Member

_CLEARLY_SLOWER = 1.5  # times the fastest; smaller differences are noise
# Servers with room to spare want the slow one shunned, and full ones want it used. This serves both.
_SHUNNING = 1.3
_SMOOTHING = 0.1
_STALE = 10.0  # seconds without a request, after which a member's speed is measured afresh
# Added to each reply, so that a short one's fixed cost, or its jitter, does not look like slow writing.
_EXTRA_TOKENS, _EXTRA_SECONDS = 10, 0.1
_SAMPLES = 4  # before a member's speed is believed
_BUSIER, _SLACK = 1.25, 2  # a cache is worth this many times the least load, and this many requests more
_PREFIXES = 50_000


class Balance:
    def __init__(self) -> None:
        self._seconds_a_token: dict[int, float] = {}
        self._samples: dict[int, list[float]] = {}
        self._holders: dict[Hashable, int] = {}  # a bit for each member, and the least recent prefix first

    def choose(self, members: Sequence[Member], prefixes: Sequence[Hashable], now: float) -> Member:
        """`members` can all take a request now. `prefixes` stand for the request's, from the longest down."""
        for member in members:
            if now > member.issued_at + _STALE and not member.in_flight:
                self._seconds_a_token.pop(member.index, None)
        fastest = min(self._seconds_a_token.values(), default=1)

        def rank(member: Member) -> tuple[float, int]:
            slowness = self._seconds_a_token.get(member.index, fastest) / fastest
            weight = slowness**_SHUNNING if slowness > _CLEARLY_SLOWER else 1
            return (member.in_flight + 1) * weight, member.issued

        chosen = min(members, key=rank)
        affordable = rank(chosen)[0] * _BUSIER + _SLACK
        for prefix in prefixes:
            bits = self._holders.get(prefix, 0)
            holders = [each for each in members if bits >> each.index & 1 and rank(each)[0] <= affordable]
            if holders:
                chosen = min(holders, key=rank)
                break
        for prefix in prefixes:
            self._holders[prefix] = self._holders.pop(prefix, 0) | 1 << chosen.index
        while len(self._holders) > _PREFIXES:
            self._holders = dict(list(self._holders.items())[_PREFIXES // 2 :])
        return chosen

    def finished(self, member: int, seconds: float, output_tokens: int) -> None:
        sample = (seconds + _EXTRA_SECONDS) / (output_tokens + _EXTRA_TOKENS)
        if member in self._seconds_a_token:
            self._seconds_a_token[member] += (sample - self._seconds_a_token[member]) * _SMOOTHING
            return
        self._samples.setdefault(member, []).append(sample)
        if len(self._samples[member]) == _SAMPLES:
            self._seconds_a_token[member] = sum(self._samples.pop(member)) / _SAMPLES
