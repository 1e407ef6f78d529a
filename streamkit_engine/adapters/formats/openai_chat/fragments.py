"""Tool calls from their fragments. Servers omit, repeat and reuse both ids and indexes."""

import re

from ....chunks import Chunk, ToolCallReady
from ....runtime.json import dumps
from ...calls import Calls, OpenCall
from ...values import unpack
from .events import Fragment, Function

_ESCAPE = re.compile(rb"\\.", re.DOTALL)
_NO_FUNCTION = Function()


class _Call(OpenCall):
    __slots__ = ("_quotes", "_scanned", "custom", "extra_content", "named_again", "wire_id")

    def __init__(self, name: str, fragment: Fragment) -> None:
        super().__init__(fragment.id, name)
        self.wire_id = fragment.id
        self.custom = fragment.custom is not None
        self.extra_content = None
        self.named_again = False
        self._quotes = self._scanned = 0

    def ends_before(self, delta: str) -> bool:
        """Whether `delta` opens a second object, which is all that tells two calls without ids apart."""
        if not (_opens_object(delta) and self.arguments[-16:].rstrip().endswith(b"}")):
            return False
        self._quotes += _ESCAPE.sub(b"", self.arguments[self._scanned :]).count(b'"')
        self._scanned = len(self.arguments)
        return self._quotes % 2 == 0

    def goes_on_with(self, name: str, delta: str) -> bool:
        """Whether a fragment with its id, at another index, is more of it and not a call of its own."""
        if not name:
            return True
        starts_again = self.arguments and (self.custom or _opens_object(delta))
        return name == self.name and bool(delta) and not starts_again

    def ready(self, *, cut: bool = False) -> ToolCallReady:
        if not self.custom:
            return super().ready(cut=cut)
        text = unpack(self.arguments)
        args, raw_args = (None, text) if cut else (text, None)
        return ToolCallReady(self.id, self.name, args, raw_args, kind="custom_tool_call")


def _opens_object(delta: str) -> bool:
    return delta.lstrip().startswith("{")


class Fragments:
    """The calls of one reply. A fragment is matched by its id first, and then by its index."""

    __slots__ = ("_book", "_by_key", "calls")

    def __init__(self) -> None:
        self.calls: list[_Call] = []
        self._book = Calls()
        # The latest call by index, by id, by both, and under None the latest of all.
        self._by_key: dict[object, _Call] = {}

    def read(self, fragment: Fragment, out: list[Chunk]) -> bool:
        """Says whether the fragment was progress."""
        function = fragment.function or fragment.custom or _NO_FUNCTION
        name = function.name or ""
        arguments = function.input or function.arguments or ""
        delta = arguments if isinstance(arguments, str) else dumps(arguments)
        call = self._continued(fragment, name, delta)
        news = call is None
        if call is None:
            if not (name or delta or fragment.id):
                return False
            earlier = self._by_key.get(fragment.index)
            call = _Call(name or (earlier.name if earlier else ""), fragment)
            self.calls.append(call)
            self._book.begin(call, out)
        elif name and name != call.name:
            call.name += name
        self._by_key[None] = self._by_key[fragment.index] = call
        if fragment.id:
            self._by_key[fragment.id] = self._by_key[fragment.index, fragment.id] = call
        if fragment.extra_content:
            call.extra_content = fragment.extra_content
        if not delta:
            return news
        call.named_again = False
        call.add(delta, out)
        return news or not delta.isspace()

    def _continued(self, fragment: Fragment, name: str, delta: str) -> _Call | None:
        """The call that a fragment belongs to, or None if it begins one."""
        index, id = fragment.index, fragment.id
        call = self._by_key.get(index)
        if id and (index, id) in self._by_key:
            call = self._by_key[index, id]
        elif id and id in self._by_key:
            return self._by_key[id] if self._by_key[id].goes_on_with(name, delta) else None
        elif id:
            return None if name else call
        if call is None:
            return None if name or not delta else self._by_key.get(None)
        if name and call.name and name != call.name:
            name_in_pieces = call.wire_id and not id and not call.arguments
            return call if name_in_pieces else None
        if name:
            call.named_again = True
        return None if call.named_again and not call.wire_id and call.ends_before(delta) else call

    def end(self, out: list[Chunk], *, cut: bool) -> dict[str, object]:
        """Give every call's arguments, and return the fields that must go back with each, by its id.

        With `cut`, the reply stopped in the call that was written to last.
        """
        extras: dict[str, object] = {}
        for call in self.calls:
            ready = call.ready(cut=cut and call is self._by_key[None])
            if self._book.end(call, ready, out) and call.extra_content:
                extras[call.id] = {"extra_content": call.extra_content}
        return extras
