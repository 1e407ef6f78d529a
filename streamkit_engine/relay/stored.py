"""Where the responses that a provider has stored really are, for when a caller names one again.

A reply that was healed reaches its caller under the first attempt's ids, but what the provider has stored
under those is the cut one. And in a pool, only the member that gave a reply knows it.
"""

import re
from collections import OrderedDict
from collections.abc import Mapping

from ..adapters.formats.dialect import objects
from ..adapters.formats.format import Body

_MOST = 50_000
_IN_PATH = re.compile(r"(?<=/responses/)[^/?]+")


class StoredResponses:
    """It holds ids and nothing else, and forgets the oldest."""

    def __init__(self) -> None:
        self._real_ids: OrderedDict[str, str] = OrderedDict()
        self._members: OrderedDict[str, int] = OrderedDict()

    def note(self, renamed: Mapping[str, str]) -> None:
        self._real_ids.update((known, real) for known, real in renamed.items() if known != real)
        while len(self._real_ids) > _MOST:
            self._real_ids.popitem(last=False)

    def note_member(self, response_id: str, member: int) -> None:
        self._members[response_id] = member
        if len(self._members) > _MOST:
            self._members.popitem(last=False)

    def correct(self, body: Body) -> bool:
        """Put the real ids into a request, and say whether there were any to put."""
        places = [(body, "previous_response_id"), *((item, "id") for item in objects(body.get("input")))]
        stale = [(holder, key) for holder, key in places if str(holder.get(key)) in self._real_ids]
        for holder, key in stale:
            holder[key] = self._real_ids[holder[key]]
        return bool(stale)

    def correct_url(self, url: str) -> str:
        return _IN_PATH.sub(lambda found: self._real_ids.get(found[0], found[0]), url, count=1)

    def member_for(self, body: Body) -> int | None:
        return self._members.get(str(body.get("previous_response_id")))

    def member_for_url(self, url: str) -> int | None:
        found = _IN_PATH.search(url)
        return self._members.get(found[0]) if found else None
